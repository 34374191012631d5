"""Inputs in a real S3 server."""

import json
import os
from unittest import mock

import pytest

from jobs.reader.rows import InputChanged
from jobs.store.base import unique_name
from jobs.store.locations import open_store
from prompt_utils.errors import SettingsError
from tests.reader.inputs import BLUE, RED, causes, indexed, png, prompts, rows_of, seen, source_of, tar, write
from tests.reader.test_index import FOXES, WRITERS
from tests.s3 import BUCKET, minio

pytestmark = pytest.mark.s3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as environment, mock.patch.dict(os.environ, environment):
        yield


@pytest.fixture
def bucket(server):
    return open_store(f"s3://{BUCKET}/{unique_name()}")


def put(store, files):
    for name, content in files.items():
        store.put(name, content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_read_from_a_bucket_and_a_rewrite_is_noticed(bucket, name):
    put(bucket, {name: WRITERS[name](FOXES)})
    assert prompts(bucket / name) == FOXES
    source, (index,) = indexed(source_of(bucket / name))
    put(bucket, {name: WRITERS[name](FOXES[::-1])})
    with pytest.raises(InputChanged, match=name):
        next(source.read(index, range(1), 0))
    assert source_of(bucket / name).files[0].stamp != index.stamp


def test_folders_globs_and_braces_name_objects(bucket):
    put(
        bucket,
        {f"{name}.tar": tar({"k.txt": name.encode()}) for name in ("00", "01", "more/02")} | {"x.md": "x"},
    )
    assert prompts(bucket) == prompts(bucket / "**/*.tar") == ["00", "01", "more/02"]
    assert prompts(bucket / "*.tar") == prompts(bucket / "{00..01}.tar") == ["00", "01"]
    assert source_of(bucket).passed_over == ["x.md"]
    for name, message in [("{00..02}.tar", "02.tar matches no"), ("gone.csv", "does not exist")]:
        with pytest.raises(SettingsError, match=message):
            source_of(bucket / name)


def test_a_folder_of_pictures_is_read_with_its_captions(bucket):
    put(bucket, {"a.png": png(RED), "a.txt": "red", "b/c.png": png(BLUE), "b/c.txt": "blue"})
    assert seen(rows_of(bucket, images=True)) == [("a.png", "red", [RED]), ("b/c.png", "blue", [BLUE])]


def test_a_bucket_dataset_names_only_its_own_pictures_unless_allowed(bucket, tmp_path):
    local = write(tmp_path / "x.png", png(BLUE))
    names = [
        "in/r.png",
        f"{bucket}/set/in/r.png",
        "../private/x.png",
        f"{bucket}/set-2/x.png",
        str(local),
        "gone.png",
    ]
    table = "".join(json.dumps({"prompt": "What?", "image": name}) + "\n" for name in names)
    put(bucket, {"set/p.jsonl": table, "set/in/r.png": png(RED), "set-2/x.png": png(BLUE)})
    rows = rows_of(bucket / "set/p.jsonl", images=True)
    assert causes(rows) == [None, None, *["image outside the dataset"] * 3, None]
    assert [colours for _, _, colours in seen(rows[:2])] == [[RED], [RED]]
    assert rows[5].images[0].problem() == f"missing image: {bucket}/set/gone.png"
    for root, row in [(str(bucket), 3), (str(tmp_path), 4)]:
        assert seen(rows_of(bucket / "set/p.jsonl", images=True, image_root=root)[row : row + 1])[0][2] == [
            BLUE
        ]
    assert seen(rows_of(write(tmp_path / "p.jsonl", table), images=True)[3:4])[0][2] == [BLUE]
