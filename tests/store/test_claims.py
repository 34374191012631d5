import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.store import open_store, parts, progress_of
from jobs.store.base import unique_name
from jobs.store.chunks import Grid, plan_tiers
from jobs.store.claims import Claim, listed_claims
from jobs.store.log import Log
from jobs.store.run import DamagedPart, RunReplaced
from tests.store.support import batch, join, new_run, texts


@pytest.fixture
def run(store):
    return new_run(store, rows=2)


def take(run, worker=None):
    return Claim.take(run, run.grid.named("000000"), worker or join(run))


def stalled(run):
    """A worker that has no lease any more, though it is still there."""
    return join(run)._replace(token="stalled")


def test_a_live_workers_claim_is_respected_until_released(run):
    claim = take(run)
    assert claim.save(batch(0, text="kept"))
    assert take(run) is None
    assert progress_of(run).done == 1
    claim.release()
    heir = take(run)
    assert (heir.keys_to_do(), heir.deaths) == ([(1, 0)], 0)
    heir.publish(batch(1, text="added"))
    assert texts(run) == ["kept", "added"]
    assert (run.logged_chunks(), listed_claims(run)) == ([], [])


def test_a_takeover_inherits_the_log_and_fences_the_old_holder(run):
    late = take(run, stalled(run))
    late.save(batch(0, text="kept"))
    heir = take(run)
    assert not late.save(batch(1, text="late"))
    assert late.publish() is None
    heir.publish(batch(1, text="heir"))
    assert texts(run) == ["kept", "heir"]


@pytest.mark.parametrize(
    ("holders", "deaths", "solo_deaths"),
    [
        (["", ""], 2, 0),
        (["", "save"], 1, 0),
        (["loading", "loading loaded", "release"], 1, 0),
        (["", "", "trial"], 2, 1),
        (["", "", "trial", "save trial"], 0, 2),
        (["trial save"], 1, 0),
    ],
)
def test_a_death_counts_against_what_its_holder_was_doing(run, holders, deaths, solo_deaths):
    for steps in holders:
        claim = take(run, stalled(run)._replace(token=unique_name()))
        for step in steps.split():
            if step in ("save", "release"):
                claim.save(batch(0, text="kept")) if step == "save" else claim.release()
            else:
                claim.note(step, (1, 0) if step == "trial" else None)
    heir = take(run)
    assert (heir.deaths, len(heir.solo_deaths.get((1, 0), []))) == (deaths, solo_deaths)


def test_a_number_that_is_free_again_after_a_publication_claims_nothing(run, monkeypatch):
    create = Log.create

    def overtaken(*arguments):
        monkeypatch.setattr(Log, "create", create)
        take(run).publish(batch(0, 1, text="first"))
        return create(*arguments)

    monkeypatch.setattr(Log, "create", overtaken)
    assert take(run) is None
    assert run.logged_chunks() == []


def test_a_late_worker_cannot_change_a_published_row(run):
    take(run).publish(pa.concat_batches([batch(0, text="good"), batch(1, error="failed")]))
    late = take(run, stalled(run))
    take(run).publish(batch(0, 1, text="mended"))
    late.publish(batch(0, 1, text="late"))
    assert texts(run) == ["good", "mended"]


def test_a_late_publisher_hides_none_of_its_heirs_saved_rows(run):
    late = take(run, stalled(run))
    heir = take(run)
    heir.save(batch(1, text="heir"))
    late.publish(pa.concat_batches([batch(0, text="late"), batch(1, error="failed")]))
    assert texts(run) == ["late", "heir"]
    assert not progress_of(run).complete


def test_a_job_cannot_publish_into_the_run_that_replaced_its_own(run):
    claim = take(run)
    run.directory.delete(["run.json"])
    new = new_run(run.directory, rows=2)
    with pytest.raises(RunReplaced):
        claim.publish(batch(0, 1, text="old"))
    assert texts(new) == []


def test_another_runs_file_is_never_counted_read_or_kept(run, tmp_path):
    other = new_run(open_store(tmp_path / "other"), rows=2)
    take(other).publish(batch(0, 1, text="other"))
    run.directory.put(run.part_key("000000"), other.directory.get(other.part_key("000000")))
    assert progress_of(run).done == 0
    with pytest.raises(DamagedPart):
        texts(run)
    take(run).publish(batch(0, 1, text="ours"))
    assert texts(run) == ["ours", "ours"]


def test_an_entry_that_a_power_cut_tore_holds_nothing(run):
    claim = take(run, stalled(run))
    claim.save(batch(0, text="kept"))
    claim.save(batch(1, text="torn"))
    whole = run.logs.get("000000/000002")
    for torn in (b"", whole[:20], whole[:-8], whole.replace(b"torn", bytes(4))):
        run.logs.put("000000/000002", torn)
        assert texts(run) == ["kept"]
    assert take(run).keys_to_do() == [(1, 0)]


def test_saved_and_published_records_are_synced(tmp_path, monkeypatch):
    claim, synced = take(new_run(open_store(tmp_path), rows=2)), []
    monkeypatch.setattr(os, "fsync", synced.append)
    claim.save(batch(0, 1, text="kept"))
    assert len(synced) == 2
    claim.publish()
    assert len(synced) == 4


def test_a_repair_keeps_the_row_groups_that_are_sound(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "ROW_GROUP_BYTES", 100_000)
    run = new_run(open_store(tmp_path), rows=9)
    take(run).publish(batch(*range(9), image={"bytes": random.Random(0).randbytes(30_000)}))
    file = tmp_path / run.part_key("000000")
    assert pq.read_metadata(file).num_row_groups == 3
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert take(run).keys_to_do() == [(3, 0), (4, 0), (5, 0)]


def test_records_are_read_without_holding_their_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "ROW_GROUP_BYTES", 250_000)
    run = new_run(open_store(tmp_path), rows=50)
    take(run).publish(batch(*range(50), image={"bytes": bytes(100_000)}))
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in run.records()]
    assert len(held) == 50 and max(held) < 1_500_000


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_each_sample_once_and_keep_their_places_as_a_run_grows(seed):
    chance = random.Random(seed)
    largest = chance.randint(1, 40)
    tiers = plan_tiers(chance.randint(1, 9), largest, chance.randint(1, 12), blocks=4)
    rows, samples = chance.randint(1, 90), chance.randint(1, 30)
    grid, grown = Grid(tiers, rows, samples), Grid(tiers, rows + 50, samples + 9)
    owners = {(row, sample): chunk for chunk in grid for row in chunk.rows for sample in chunk.samples}
    assert len(owners) == sum(chunk.size for chunk in grid) == rows * samples
    assert all(chunk == grid.chunk_of(*key) == grid.named(chunk.name) for key, chunk in owners.items())
    assert all(chunk.name == grown.chunk_of(*key).name for key, chunk in owners.items())
    assert max(chunk.size for chunk in grown) <= largest
