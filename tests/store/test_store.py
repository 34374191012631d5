import io
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jobs.store import Run, parts
from jobs.store.images import encode_image
from jobs.store.journal import Journal, read_journal
from jobs.store.presence import Presence
from jobs.store.schema import SCHEMA, Record, to_batch
from jobs.workers.claims import try_claim
from prompt_utils.errors import SettingsError

STORED_RUNS = Path(__file__).parents[1] / "data" / "runs"


def batch(*rows, **fields):
    blank = dict.fromkeys(Record._fields) | {"sample": 0, "warnings": []}
    return to_batch([Record(**blank | {"row": row} | fields) for row in rows])


def texts(run):
    return [record["text"] for record in run.records(["text"])]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "data").mkdir()
    manifest = replace(Run.open(STORED_RUNS / "v1").manifest, input_rows=2, rows=2, samples=1, chunk_size=2)
    return Run(tmp_path, manifest)


def join(run, **changes):
    presence = replace(Presence.new(lease_seconds=3600), **changes)
    presence.renew(run.directory)
    return presence


def test_records_have_the_schemas_columns():
    assert list(Record._fields) == SCHEMA.names


@pytest.mark.parametrize("padding", [b"", bytes(4096)], ids=["cut", "zero-filled"])
def test_a_journal_torn_anywhere_gives_its_whole_frames(tmp_path, padding):
    journal, ends = Journal(tmp_path / "whole"), []
    for row in range(3):
        journal.append(batch(row, text="words " * 20, failed_in="12345678"))
        ends.append((tmp_path / "whole").stat().st_size)
    content = (tmp_path / "whole").read_bytes()
    for cut in [0, *ends, *random.Random(0).sample(range(len(content)), 200)]:
        (tmp_path / "torn").write_bytes(content[:cut] + padding)
        rows = [frame["row"][0].as_py() for frame in read_journal(tmp_path / "torn")]
        assert rows == [row for row, end in enumerate(ends) if end <= cut]


def test_row_groups_are_capped_by_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "ROW_GROUP_BYTES", 100_000)
    rows = random.Random(0).sample(range(10), 10)
    parts.write_part(tmp_path / "part", [batch(row, image={"bytes": bytes(30_000)}) for row in rows])
    file = pq.ParquetFile(tmp_path / "part")
    assert [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)] == [3, 3, 3, 1]
    assert file.read()["row"].to_pylist() == list(range(10))


def test_records_are_read_without_holding_their_chunk(run, monkeypatch):
    monkeypatch.setattr(parts, "ROW_GROUP_BYTES", 250_000)
    run = Run(run.directory, replace(run.manifest, rows=50, chunk_size=50))
    parts.write_part(run.part(0), [batch(row, image={"bytes": bytes(100_000)}) for row in range(50)])
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in run.records()]
    assert len(held) == 50 and max(held) < 1_500_000


@pytest.mark.parametrize("image_format", ["png", "webp"])
def test_png_and_webp_lose_nothing(image_format):
    image = Image.frombytes("RGB", (16, 16), random.Random(0).randbytes(768))
    assert Image.open(io.BytesIO(encode_image(image, image_format))).tobytes() == image.tobytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1"])
@pytest.mark.parametrize("info", [{}, {"icc_profile": b"profile"}])
def test_a_png_keeps_its_mode_and_colours(mode, info):
    image = Image.frombytes("RGB", (7, 3), random.Random(0).randbytes(63)).convert(mode)
    image.info = info
    stored = Image.open(io.BytesIO(encode_image(image, "png")))
    assert (stored.mode, stored.info) == (mode, info)
    assert stored.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_a_live_workers_claim_is_respected_until_released(run):
    claim = try_claim(run, 0, join(run))
    claim.append(batch(0, text="kept"))
    assert try_claim(run, 0, join(run)) is None
    claim.release(blameless=True)
    heir = try_claim(run, 0, join(run))
    heir.append(batch(1, text="added"))
    heir.commit()
    assert texts(run) == ["kept", "added"]
    assert not run.claimed_chunks()


def test_a_late_repair_cannot_replace_a_committed_chunk(run):
    first = try_claim(run, 0, join(run))
    first.append(batch(0, text="good"))
    first.append(batch(1, error="failed"))
    first.commit()
    late = try_claim(run, 0, join(run, machine="elsewhere", lease_seconds=-1))
    heir = try_claim(run, 0, join(run))
    heir.append(batch(0, 1, text="mended"))
    heir.commit()
    late.append(batch(0, 1, text="late"))
    with pytest.raises(FileNotFoundError):
        late.commit()
    assert texts(run) == ["good", "mended"]


def test_a_version_1_run_opens_whole():
    run = Run.open(STORED_RUNS / "v1")
    progress = run.progress()
    assert (progress.wanted, progress.done, dict(progress.failures), progress.missing) == (
        7,
        5,
        {"refused": 1},
        1,
    )
    records = list(run.records())
    assert [record["id"] for record in records] == ["007", "b", "c", "d", "e", "f"]
    assert records[5]["recaption"].startswith("a sixth, seen by")  # It is in a journal.
    assert Image.open(io.BytesIO(records[0]["image"]["bytes"])).size == (8, 8)


def test_a_newer_format_is_refused(tmp_path):
    manifest = shutil.copytree(STORED_RUNS / "v1", tmp_path / "run") / "run.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(SettingsError, match="Upgrade genbatch"):
        Run.open(manifest.parent)
