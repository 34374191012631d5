"""One pass indexes a file, and any of its rows can then be reached and trusted."""

import csv
import gzip
import io
import json
import os
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jobs.reader.formats import text as blocks
from jobs.reader.rows import InputChanged
from jobs.store.disk import DiskStore
from prompt_utils.errors import SettingsError
from tests.reader.inputs import indexed, peak_bytes, prompts, rows_of, source_of, tar, write

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)
AWKWARD = ["NA", "null", "007", "1e3", "prompt", "猫", "😀", *"\"',;|\t\n\r \\{}[]=#\x85\u2028\ufeff"]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), min_size=1, max_size=6).map("".join)


def separated(texts, delimiter, ids=True):
    rows = [("id", "prompt"), *enumerate(texts)]
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(row[not ids :] for row in rows)
    return buffer.getvalue()


def parquet(texts):
    pq.write_table(pa.table({"prompt": texts}), buffer := io.BytesIO(), row_group_size=3)
    return buffer.getvalue()


def arrow(texts):
    table = pa.table({"prompt": texts})
    with pa.ipc.new_stream(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return buffer.getvalue()


def xlsx(texts):
    book = openpyxl.Workbook()
    for line, text in enumerate(["prompt", *texts], 1):
        book.active.cell(line, 1, text).data_type = "s"
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def lines(texts):
    return "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in texts)


WRITERS = {
    "p.jsonl": lines,
    "p.jsonl.gz": lambda texts: gzip.compress(lines(texts).encode()),
    "array.json": lambda texts: json.dumps([{"prompt": text} for text in texts], indent=1),
    "keyed.json": lambda texts: json.dumps(dict(enumerate(texts)), ensure_ascii=False),
    "p.csv": lambda texts: separated(texts, ","),
    "lone.csv": lambda texts: separated(texts, ",", ids=False),
    "excel.csv": lambda texts: separated(texts, ";").encode("utf-16"),
    "p.tsv": lambda texts: separated(texts, "\t"),
    "p.parquet": parquet,
    "p.arrow": arrow,
    "p.xlsx": xlsx,
    "p.tar": lambda texts: tar(
        {f"{n}.json": json.dumps({"prompt": t}).encode() for n, t in enumerate(texts)}
    ),
    "p.txt": lambda texts: "\n".join(texts).encode("utf-8-sig"),
}
# What the format itself cannot hold.
FORBIDDEN = {"p.txt": set("\r\n\0"), "p.xlsx": set(map(chr, [*range(9), *range(11, 32), 0xFFFE, 0xFFFF]))}


@pytest.mark.parametrize("name", WRITERS)
@seeded
@given(texts=st.lists(texts, min_size=1, max_size=6))
def test_any_strings_come_back_unchanged(tmp_path_factory, name, texts):
    texts = [text for text in texts if text.strip() and FORBIDDEN.get(name, set()).isdisjoint(text)]
    assume(texts)
    path = write(tmp_path_factory.getbasetemp() / name, WRITERS[name](texts))
    format = "text" if name == "p.txt" else None
    assert prompts(path, format=format, comments="keep", later_headers="keep") == texts


@pytest.mark.parametrize("name", ["p.jsonl", "array.json", "keyed.json", "p.csv", "p.tsv", "p.txt"])
@seeded
@given(at=st.integers(0, 80), cut=st.integers(0, 3), junk=st.binary(max_size=3) | texts.map(str.encode))
def test_damage_gives_rows_or_a_refusal_and_never_a_crash(tmp_path_factory, name, at, cut, junk):
    content = WRITERS[name](["a fox", 'an "owl", grey', "猫\tand dog"])
    content = content.encode() if isinstance(content, str) else content
    path = write(tmp_path_factory.getbasetemp() / name, content[:at] + junk + content[at + cut :])
    try:
        assert rows_of(path)
    except SettingsError as error:
        assert name in str(error)


FOXES = [f"狐 {n:03}" for n in range(300)]
TEXT_FORMATS = ["p.jsonl", "array.json", "keyed.json", "p.csv", "excel.csv", "p.tsv", "p.txt"]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 101)


@pytest.mark.parametrize("name", WRITERS)
def test_any_rows_can_be_read_in_any_order(tmp_path, small_blocks, name):
    source, (index,) = indexed(source_of(write(tmp_path / name, WRITERS[name](FOXES))))
    chance = random.Random(0)
    for start in chance.choices(range(300), k=20):
        stop = start + chance.randrange(80)
        rows = list(source.read(index, range(start, stop), 1000))
        assert [(row.index, row.prompt) for row in rows] == list(enumerate(FOXES[start:stop], 1000))
        assert {row.file for row in rows} <= {name}


@pytest.mark.parametrize("encoding", ["gb18030", "shift_jis", "iso-2022-jp", "utf-16be"])
def test_blocks_are_found_again_in_any_encoding(tmp_path, small_blocks, encoding):
    for name in ("p.csv", "keyed.json"):
        assert (
            prompts(write(tmp_path / name, WRITERS[name](FOXES).encode(encoding)), encoding=encoding) == FOXES
        )


def test_a_dictionary_column_is_read_from_any_batch(tmp_path):
    table = pa.table({"prompt": pa.array(FOXES).dictionary_encode()})
    with pa.ipc.new_stream(tmp_path / "p.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    assert prompts(tmp_path / "p.arrow") == FOXES


@pytest.fixture
def bytes_read(monkeypatch):
    counts, opened = [], DiskStore.open

    class Counted(io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            return counts[-1]

    def open_counted(store, key):
        stream, stat = opened(store, key)
        stream.close()
        return io.BufferedReader(Counted(stream.name)), stat

    monkeypatch.setattr(DiskStore, "open", open_counted)
    return counts


def noise(count):
    chance = random.Random(0)
    return [chance.randbytes(1000).hex() for _ in range(count)]


@pytest.mark.parametrize("name", [*TEXT_FORMATS, "p.parquet", "p.arrow", "p.tar"])
def test_the_last_rows_are_reached_without_reading_the_others(tmp_path, monkeypatch, bytes_read, name):
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 20_000)
    texts = noise(600)
    path = write(tmp_path / name, WRITERS[name](texts))
    source, (index,) = indexed(source_of(path))
    bytes_read.clear()
    assert [row.prompt for row in source.read(index, range(598, 600), 0)] == texts[-2:]
    assert 0 < sum(bytes_read) < path.stat().st_size / (1.5 if name == "p.parquet" else 8)  # It has a footer.


@pytest.mark.parametrize("name", ["p.jsonl.gz", "p.jsonl", "p.parquet"])
def test_small_chunks_in_order_read_a_file_once(tmp_path, monkeypatch, bytes_read, name):
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 100_000)
    path = write(tmp_path / name, WRITERS[name](noise(300)))
    source, (index,) = indexed(source_of(path))
    bytes_read.clear()
    for start in range(300):
        for _ in range(2):  # As when two chunks share a row's samples.
            assert len(list(source.read(index, range(start, start + 1), start))) == 1
    assert sum(bytes_read) < 2 * path.stat().st_size


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("change", ["edited", "cut", "removed"])
def test_no_row_comes_from_other_bytes_than_were_indexed(tmp_path, small_blocks, name, change):
    path = write(tmp_path / name, WRITERS[name](FOXES))
    source, (index,) = indexed(source_of(path))
    if change == "removed":
        path.unlink()
    else:
        write(path, WRITERS[name]([*FOXES[:-1], "狐 999"] if change == "edited" else FOXES[:100]))
        os.utime(path, (1, 1))
    with pytest.raises(InputChanged, match=name):
        next(source.read(index, range(299, 300), 0))


@pytest.mark.parametrize("name", ["p.jsonl", "p.jsonl.gz", "p.csv", "p.txt"])
def test_appended_lines_do_no_harm(tmp_path, small_blocks, name):
    source, (index,) = indexed(source_of(write(tmp_path / name, WRITERS[name](FOXES[:200]))))
    path = write(tmp_path / name, WRITERS[name](FOXES))
    assert [row.prompt for row in source.read(index, range(300), 0)] == FOXES[:200]
    assert source_of(path).files[0].stamp != index.stamp


@pytest.mark.parametrize("name", WRITERS)
def test_a_digest_follows_the_rows_and_not_the_place(tmp_path, name):
    def index(folder, content):
        return indexed(source_of(write(tmp_path / folder / name, content)))[1][0]

    content = WRITERS[name](FOXES[:5])
    first, copy, other = (
        index("a", content),
        index("b", content),
        index("c", WRITERS[name]([*FOXES[:4], "an owl"])),
    )
    assert (first.name, first.digest) == (copy.name, copy.digest)
    assert first.stamp != copy.stamp and first.digest != other.digest and first.size > 0


@pytest.mark.parametrize("name", ["p.jsonl", "array.json", "keyed.json", "p.csv", "p.txt"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 50_000)

    def peak(count):
        source = source_of(write(tmp_path / name, WRITERS[name](["a fox " * 150] * count)))

        def index_and_read():
            assert sum(1 for _ in source.read(source.index(source.files[0], None), range(count), 0)) == count

        return peak_bytes(index_and_read)

    assert peak(2400) < 1.3 * peak(400)
