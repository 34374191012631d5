import csv
import gzip
import io
import json
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jobs.reader import digest
from prompt_utils.errors import SettingsError
from tests.reader.inputs import jsonl, prompts, rows_of, source_of, write

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
AWKWARD = ["NA", "null", "007", "1e3", "prompt", "猫", "😀", *"\"',;|\t\n\r \\{}[]=#\x85\u2028\ufeff"]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), min_size=1, max_size=6).map("".join)


def separated(texts, delimiter, ids=True):
    rows = [("id", "prompt"), *enumerate(texts)]
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(row[not ids :] for row in rows)
    return buffer.getvalue()


def parquet(texts):
    pq.write_table(pa.table({"prompt": texts}), buffer := io.BytesIO(), row_group_size=3)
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
    "p.xlsx": xlsx,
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
    assert prompts(path, format="text" if name == "p.txt" else None) == texts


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


@pytest.mark.parametrize("name", WRITERS)
def test_spans_are_pulled_only_when_needed(tmp_path, name):
    source = source_of(write(tmp_path / name, WRITERS[name]([f"fox {n}" for n in range(12)])))
    spans = iter([range(1, 3), range(7, 8), range(10, 99)])
    rows = source.read(spans)
    assert [next(rows).prompt for _ in range(3)] == ["fox 1", "fox 2", "fox 7"]
    assert list(spans) == [range(10, 99)]
    assert [row.index for row in source.read([range(10, 99)])] == [10, 11]


def test_passing_over_parquet_rows_reads_none_of_them(tmp_path):
    path = write(tmp_path / "p.parquet", parquet([f"fox {n}" for n in range(9)]))
    middle = pq.read_metadata(path).row_group(1).column(0)
    with path.open("r+b") as file:
        file.seek(middle.dictionary_page_offset)
        file.write(b"\xff" * middle.total_compressed_size)
    source = source_of(path)
    assert (source.count(), [row.prompt for row in source.read([range(7, 9)])]) == (9, ["fox 7", "fox 8"])
    with pytest.raises(SettingsError, match="Cannot read"):
        list(source.read([range(9)]))


@pytest.mark.parametrize("name", ["p.jsonl", "array.json", "keyed.json", "p.csv", "p.txt"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    def peak(count):
        source = source_of(write(tmp_path / name, WRITERS[name](["a fox " * 150] * count)))
        tracemalloc.start()
        try:
            assert sum(1 for _ in source.read([range(source.count())])) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 1.3 * peak(300)


def test_a_huge_file_is_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "WHOLE_BYTES", 100_000)
    filler = ["a fox " * 100] * 500
    versions = [["a", *filler, "a"], ["b", *filler, "a"], ["a", *filler, "b"], ["a", *filler, "a", "a"]]
    assert len({source_of(jsonl(tmp_path / "p.jsonl", *rows)).digest() for rows in versions}) == 4
