"""Inputs in a real S3 server."""

import json

import pytest

from jobs.reader.rows import InputChanged
from jobs.store.locations import open_store
from prompt_utils.errors import SettingsError
from tests.reader.inputs import BLUE, RED, causes, indexed, png, prompts, rows_of, seen, source_of, tar, write
from tests.reader.test_index import FOXES, WRITERS
from tests.running.job import LOOK

pytestmark = pytest.mark.s3


@pytest.fixture
def store(bucket):
    return open_store(bucket)


def put(store, files):
    for name, content in files.items():
        store.put(name, content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_read_from_a_bucket_and_a_rewrite_is_noticed(store, name):
    put(store, {name: WRITERS[name](FOXES)})
    assert prompts(store / name) == FOXES
    source, (index,) = indexed(source_of(store / name))
    put(store, {name: WRITERS[name](FOXES[::-1])})
    with pytest.raises(InputChanged, match=name):
        next(source.read(index, range(1), 0))
    assert source_of(store / name).files[0].stamp != index.stamp


def test_folders_globs_and_braces_name_objects(store):
    put(
        store,
        {f"{name}.tar": tar({"k.txt": name.encode()}) for name in ("00", "01", "more/02")} | {"x.md": "x"},
    )
    assert prompts(store) == prompts(store / "**/*.tar") == ["00", "01", "more/02"]
    assert prompts(store / "*.tar") == prompts(store / "{00..01}.tar") == ["00", "01"]
    assert source_of(store).passed_over == ["x.md"]
    for name, message in [("{00..02}.tar", "02.tar matches no"), ("gone.csv", "does not exist")]:
        with pytest.raises(SettingsError, match=message):
            source_of(store / name)


def test_a_folder_of_pictures_is_read_with_its_captions(store):
    put(store, {"a.png": png(RED), "a.txt": "red", "b/c.png": png(BLUE), "b/c.txt": "blue"})
    assert seen(rows_of(store, images=True)) == [("a.png", "red", [RED]), ("b/c.png", "blue", [BLUE])]


def test_a_bucket_dataset_names_only_its_own_pictures_unless_allowed(store, tmp_path):
    local = write(tmp_path / "x.png", png(BLUE))
    names = [
        "in/r.png",
        f"{store}/set/in/r.png",
        "../private/x.png",
        f"{store}/set-2/x.png",
        str(local),
        "gone.png",
    ]
    table = "".join(json.dumps({"prompt": "What?", "image": name}) + "\n" for name in names)
    put(store, {"set/p.jsonl": table, "set/in/r.png": png(RED), "set-2/x.png": png(BLUE)})
    rows = rows_of(store / "set/p.jsonl", images=True)
    assert causes(rows) == [None, None, *["image outside the dataset"] * 3, None]
    assert [colours for _, _, colours in seen(rows[:2])] == [[RED], [RED]]
    assert rows[5].images[0].problem() == f"missing image: {store}/set/gone.png"
    for root, row in [(str(store), 3), (str(tmp_path), 4)]:
        assert seen(rows_of(store / "set/p.jsonl", images=True, image_root=root)[row : row + 1])[0][2] == [
            BLUE
        ]
    assert seen(rows_of(write(tmp_path / "p.jsonl", table), images=True)[3:4])[0][2] == [BLUE]


def test_a_job_reads_shards_in_a_bucket_and_grows_with_them(store, job):
    job.input = f"{store}/*.tar"
    put(store, {"1.tar": tar({"a.png": png(RED), "b.png": png(BLUE)})})
    assert job.run(*LOOK).code == 0
    put(store, {"0.tar": tar({"a.png": png(BLUE)})})
    assert job.run(*LOOK).code == 0
    found = sorted((row["row"], row["id"], row["input_file"]) for row in job.rows())
    assert found == [(0, "a", "1.tar"), (1, "b", "1.tar"), (2, "a", "0.tar")]
    assert len(job.requested()) == 3
    put(store, {"1.tar": tar({"a.png": png(BLUE), "b.png": png(BLUE)})})
    ended = job.run(*LOOK)
    assert (ended.code, "row 0" in ended.output) == (2, True)


def test_a_job_takes_its_pictures_from_a_bucket(store, job):
    put(store, {"a.png": png(RED)})
    job.input.write_text('{"image": "a.png"}')
    assert job.run(*LOOK, f"data.image_root={store}").code == 0
