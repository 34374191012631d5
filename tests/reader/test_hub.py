"""Hub datasets, through the real clients. They read their settings on import, so each test is a process."""

import io
import json
import os
import random
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reader.hub import DatasetHub
from tests.reader.inputs import BLUE, RED, png, write
from tests.running.job import TEXT

pytestmark = pytest.mark.slow

READ = """
import json, sys
from prompt_utils.errors import SettingsError
from tests.reader.inputs import colours, indexed, source_of

def read(rows=(0, 99), **settings):
    try:
        source, indexes = indexed(source_of(**settings))
    except SettingsError as error:
        return {"refused": str(error)}
    found = [row for index in indexes for row in source.read(index, range(*rows), 0)]
    return {
        "revision": source.revision,
        "rows": [row.error or [row.prompt, *map(list, colours(row.images))] for row in found],
        "sources": [json.loads(row.source) for row in found],
        "files": [row.file for row in found],
    }

print(json.dumps([read(**settings) for settings in json.loads(sys.argv[1])]))
"""


@pytest.fixture
def hub(tmp_path):
    with DatasetHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()

        def read(*settings, offline=False):
            environment = (
                os.environ | hub.environment(tmp_path / "home") | {"HF_HUB_OFFLINE": str(int(offline))}
            )
            command = [sys.executable, "-c", READ, json.dumps([{"path": "owner/set"} | s for s in settings])]
            return json.loads(subprocess.check_output(command, env=environment))

        hub.read = read
        yield hub
        hub.shutdown()


def parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def pictured(text, colour, padding=b""):
    return {"question": text, "image": {"bytes": png(colour) + padding, "path": "x.png"}}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def test_parquet_is_read_by_range_and_only_the_chosen_split(hub):
    chance = random.Random(0)
    test = parquet([pictured(f"q{n}", RED, chance.randbytes(20_000)) for n in range(1000)], row_group_size=20)
    commit = hub.push({"data/train-0.parquet": parquet([pictured("t", BLUE)]), "data/test-0.parquet": test})
    unsplit, wrong, last, text = hub.read(
        {},
        {"split": "dev"},
        {"split": "test", "images": True, "rows": [999, 1000]},
        {"split": "test", "rows": [0, 1]},
    )
    assert "data.split: train, test" in unsplit["refused"] and "train, test" in wrong["refused"]
    assert (last["revision"], last["rows"], last["files"]) == (
        commit,
        [["q999", list(RED)]],
        ["data/test-0.parquet"],
    )
    assert text["sources"] == [{"question": "q0", "image": {"bytes": None, "path": "x.png"}}]
    assert "data/train-0.parquet" not in hub.sent and hub.sent["data/test-0.parquet"] < len(test) / 3


def test_a_revision_pins_the_rows_and_then_needs_no_hub(hub):
    old = hub.push({"train.jsonl": lines({"prompt": "train"}), "test.jsonl": lines({"prompt": "old"})})
    new = hub.push({"train.jsonl": lines({"prompt": "train"}), "test.jsonl": lines({"prompt": "new"})})
    asked = [{"split": "test", "revision": old}, {"split": "test"}]
    found = hub.read(*asked)
    assert [(each["revision"], each["rows"]) for each in found] == [(old, [["old"]]), (new, [["new"]])]
    assert "train.jsonl" not in hub.sent
    hub.requests.clear()
    assert hub.read(asked[0]) == found[:1] and hub.read(*asked, offline=True) == found
    assert hub.requests == []


def test_a_subset_and_a_slice_are_honoured(hub):
    card = (
        "---\nconfigs:\n"
        + "".join(f"- {{config_name: {n}, data_files: {n}.parquet}}\n" for n in "ab")
        + "---\n"
    )
    files = {f"{name}.parquet": parquet([{"prompt": f"{name}{n}"} for n in range(3)]) for name in "ab"}
    hub.push(files | {"README.md": card.encode()})
    neither, whole, sliced, unknown = hub.read(
        {}, {"subset": "a"}, {"subset": "b", "split": "train[1:]"}, {"path": "owner/other"}
    )
    assert "['a', 'b']" in neither["refused"] and "readable hub dataset" in unknown["refused"]
    assert (whole["rows"], sliced["rows"]) == ([["a0"], ["a1"], ["a2"]], [["b1"], ["b2"]])


def test_an_image_folder_gives_its_own_pictures(hub):
    hub.push({"train/a.png": png(RED), "train/metadata.jsonl": lines({"file_name": "a.png", "text": "red"})})
    assert hub.read({"images": True})[0]["rows"] == [["red", list(RED)]]


def test_files_are_named_with_hf_urls(hub):
    old = hub.push({"v1/a.jsonl": lines("old")})
    hub.push({"v1/a.jsonl": lines("a"), "v1/b.jsonl": lines("b"), "v1/notes.md": b"x"})
    names = ["set/v1/a.jsonl", "set/v1/*.jsonl", "set/v1", f"set@{old}/v1/a.jsonl", "set/v1/c.jsonl"]
    *found, missing = hub.read(*({"path": f"hf://datasets/owner/{name}"} for name in names))
    assert [each["rows"] for each in found] == [[["a"]], [["a"], ["b"]], [["a"], ["b"]], [["old"]]]
    assert "does not exist" in missing["refused"]


def test_a_dataset_cannot_name_pictures_outside_itself(hub, tmp_path):
    private = write(tmp_path / "private/x.png", png(BLUE))
    names = ["pictures/r.png", "../private/x.png", str(private), f"file://{private}", "~/x.png"]
    rows = [{"prompt": "What?", "image": name} for name in names]
    hub.push(
        {
            "train.parquet": parquet(rows),
            "pictures/r.png": png(RED),
            "README.md": b"---\nconfigs:\n- {config_name: a, data_files: train.parquet}\n---\n",
        }
    )
    confined, allowed = hub.read(
        {"images": True}, {"images": True, "image_root": str(private.parent), "rows": [1, 5]}
    )
    assert confined["rows"][0] == ["What?", list(RED)]
    assert all(row.startswith("image outside the dataset") for row in confined["rows"][1:])
    assert allowed["rows"][:3] == [["What?", list(BLUE)]] * 3 and "outside" in allowed["rows"][3]


def test_a_run_stays_with_its_commit_until_another_is_named(hub, job, tmp_path):
    def run(*overrides):
        process = job.start(*TEXT, *overrides, **hub.environment(tmp_path / "home"))
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return [row["prompt"] for row in sorted(job.rows(), key=lambda row: row["row"])]

    job.input = "owner/set"
    old = hub.push({"train.parquet": parquet([{"prompt": text} for text in "ab"])})
    assert run("data.limit=1") == ["a"]
    hub.push({"train.parquet": parquet([{"prompt": text} for text in "aX"])})
    hub.requests.clear()
    assert run() == ["a", "b"]
    assert all(old in request and "/api/" not in request for request in hub.requests)
    newest = hub.push({"train.parquet": parquet([{"prompt": text} for text in "abc"])})
    assert run(f"data.revision={newest}") == run() == ["a", "b", "c"]
