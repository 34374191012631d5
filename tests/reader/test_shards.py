import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.reader.rows import InputChanged
from prompt_utils.errors import SettingsError
from tests.reader.inputs import BLUE, GREEN, RED, indexed, png, prompts, rows_of, seen, source_of, tar, write


def shard(*keys):
    return tar(
        {key + suffix: data for key in keys for suffix, data in [(".png", png(RED)), (".txt", key.encode())]}
    )


def test_webdataset_shards_are_read_end_to_end(tmp_path):
    write(tmp_path / "0.tar", tar({"x/01.png": png(RED), "x/01.txt": b"red", "x/01.json": b'{"n": 1}'}))
    write(tmp_path / "1.tar", tar({"02.txt": b"both", "02.a.png": png(BLUE), "02.b.png": png(RED)}))
    rows = rows_of(tmp_path, images=True)
    assert seen(rows) == [("x/01", "red", [RED]), ("02", "both", [BLUE, RED])]
    assert json.loads(rows[0].source)["n"] == 1


def test_no_text_of_a_sample_hides_another(tmp_path):
    path = write(
        tmp_path / "0.tar", tar({"1.txt": b"a fox", "1.de.txt": b"ein Fuchs", "2.en.txt": b"an owl"})
    )
    assert prompts(path) == ["a fox", "an owl"]
    assert rows_of(path, prompt_column="de.txt")[0].prompt == "ein Fuchs"


def test_dotted_names_ask_whether_the_tar_is_a_packed_folder(tmp_path):
    files = {"pond v1.2": RED, "pond v1.3": GREEN, "barn": BLUE}
    members = {}
    for name, colour in files.items():
        members |= {f"{name}.png": png(colour), f"{name}.txt": name.encode()}
    path = write(tmp_path / "photos.tar", tar(members))
    with pytest.raises(SettingsError, match=r"(?s)pond v1\.2\.png.*data\.format=files"):
        rows_of(path, images=True)
    assert seen(rows_of(path, images=True, format="files")) == [
        (f"{n}.png", n, [files[n]]) for n in sorted(files)
    ]
    assert [row.id for row in rows_of(path, "Say.", images=True, format="webdataset")] == ["pond v1", "barn"]


def test_a_caption_that_lies_apart_from_its_picture_asks_too(tmp_path):
    path = write(
        tmp_path / "p.tar", tar({"a.png": png(RED), "b.txt": b"b", "a.txt": b"a", "b.png": png(BLUE)})
    )
    with pytest.raises(SettingsError, match="lie apart"):
        rows_of(path, images=True)
    assert seen(rows_of(tmp_path, images=True, format="files")) == [
        ("a.png", "a", [RED]),
        ("b.png", "b", [BLUE]),
    ]


@pytest.mark.parametrize("kept", [4096, 4096 + 100, 4096 + 512 + 10], ids=["at", "in a header", "in a file"])
def test_a_cut_tar_is_refused_by_name(tmp_path, kept):
    write(tmp_path / "0.tar", shard("a"))
    write(tmp_path / "1.tar", shard(*"bcde")[:kept])
    with pytest.raises(SettingsError, match=r"1\.tar"):
        rows_of(tmp_path)


def test_a_damaged_header_does_not_end_a_tar_quietly(tmp_path):
    whole = shard(*"abcd")
    with pytest.raises(SettingsError, match="damaged at byte 4,096"):
        rows_of(write(tmp_path / "0.tar", whole[:4096] + b"X" + whole[4097:]))


def test_tars_that_were_joined_are_read_whole(tmp_path):
    assert prompts(write(tmp_path / "0.tar", shard("a", "b") + shard("a", "c"))) == list("abac")


def test_rows_whose_keys_collide_name_their_files(tmp_path):
    for download in ("may", "june"):
        write(tmp_path / download / "00000.tar", shard("000"))
    assert [(row.id, row.file) for row in rows_of(tmp_path)] == [
        ("000", "june/00000.tar"),
        ("000", "may/00000.tar"),
    ]


def test_braces_name_shards_and_every_one_must_exist(tmp_path):
    for number in (8, 9, 10, 11):
        write(tmp_path / f"{number:05}.tar", shard(str(number)))
    assert prompts(tmp_path / "{00008..00010}.tar") == ["8", "9", "10"]
    assert prompts(tmp_path / "000{08,11}.*") == ["8", "11"]
    with pytest.raises(SettingsError, match=r"00012\.tar matches no file"):
        source_of(tmp_path / "{00008..00012}.tar")
    with pytest.raises(SettingsError, match="over 1,000,000 names"):
        source_of(tmp_path / "{0..99999999999}.tar")


@pytest.mark.parametrize("format", [None, "webdataset"])
def test_img2datasets_reports_are_passed_over(tmp_path, format):
    write(tmp_path / "00000.tar", shard("a"))
    write(tmp_path / "00000_stats.json", '{"count": 1}')
    pq.write_table(pa.table({"caption": ["a", "failed"]}), tmp_path / "00000.parquet")
    assert prompts(tmp_path, format=format) == ["a"]
    assert source_of(tmp_path, format=format).passed_over == ["00000.parquet", "00000_stats.json"]


@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_a_preview_does_not_stand_in_for_the_shards_beside_it(tmp_path, format):
    write(tmp_path / "preview.jpg", png(BLUE))
    if format == "parquet":
        pq.write_table(
            pa.table({"id": list("ab"), "text": list("ab"), "image": [png(RED)] * 2}), tmp_path / "0.parquet"
        )
    else:
        write(tmp_path / "0.tar", shard("a", "b"))
    with pytest.raises(SettingsError, match=f"data.format={format} .* data.format=files"):
        source_of(tmp_path, "Say.", images=True)
    assert seen(rows_of(tmp_path, "Say.", True, format=format)) == [(key, "Say.", [RED]) for key in "ab"]
    assert seen(rows_of(tmp_path, "Say.", True, format="files")) == [("preview.jpg", "Say.", [BLUE])]
    assert source_of(tmp_path, images=True).passed_over == ["preview.jpg"]


def test_a_picture_is_not_loaded_from_a_shard_that_has_changed(tmp_path):
    source, (index,) = indexed(source_of(write(tmp_path / "0.tar", shard("a")), images=True))
    (row,) = source.read(index, range(1), 0)
    assert (source.names_pictures, row.images[0].stamp()) == (False, None)
    write(tmp_path / "0.tar", shard(*"bcdefg"))
    with pytest.raises(InputChanged, match=r"0\.tar"):
        row.images[0].load()
