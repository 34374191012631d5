import json

import pytest

from jobs.reader.formats import text
from prompt_utils.errors import SettingsError
from tests.reader.inputs import RED, causes, colours, jsonl, pairs, png, prompts, rows_of, source_of, write

ROWS = [{"prompt_id": 9, "prompt": "2024-01-01"}, {"prompt_id": "007", "prompt": "一只猫"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SHAPES = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "gaps.jsonl": "\n" + LINES.replace("\n", "\r\n{}\n \n"),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"id": "set", "info": {"v": 1}, "rows": ROWS, "count": 1.25e30}),
    "list.yaml": "- {prompt_id: 9, prompt: 2024-01-01}\n- prompt_id: 007  # Not 7.\n  prompt: 一只猫\n",
    "map.yml": "9: 2024-01-01\n007: '一只猫'\n",
    "wrapped.yaml": "base: &b {n: 1}\nrows:\n" + "".join(f"- {{<<: *b, {json.dumps(r)[1:]}\n" for r in ROWS),
    "keyed.json": json.dumps({row["prompt_id"]: {"id": "x", "prompt": row["prompt"]} for row in ROWS}),
    "map.json": json.dumps({row["prompt_id"]: row["prompt"] for row in ROWS}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_json_shape_gives_the_same_rows(tmp_path, name):
    assert pairs(write(tmp_path / name, SHAPES[name])) == [("9", "2024-01-01"), ("007", "一只猫")]


@pytest.mark.parametrize("block", range(1, 8))
def test_a_document_may_be_cut_into_blocks_anywhere(tmp_path, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK_CHARS", block)
    document = '{"n": -12.5e+10, "rows": [\r\n"\\ud83d\\ude00 é",\r\n{"prompt": "b", "x": [true, null]}]}'
    rows = rows_of(write(tmp_path / "p.json", document))
    assert [(row.prompt, row.place) for row in rows] == [("😀 é", "p.json line 2"), ("b", "p.json line 3")]


@pytest.mark.parametrize("block", [1, 9, 23, 1000])
def test_keys_and_lines_are_the_same_however_they_are_spelled_or_cut(tmp_path, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK_CHARS", block)
    rows = rows_of(write(tmp_path / "p.json", '{"a": "w",\n"\\u0062\\"" :"x",\n"c":\n"y", "é": "z"}'))
    assert [(row.id, row.prompt, row.place[-1]) for row in rows] == [
        ("a", "w", "1"),
        ('b"', "x", "2"),
        ("c", "y", "4"),
        ("é", "z", "4"),
    ]


def test_source_is_the_line_as_written(tmp_path):
    lines = ['{"prompt":"a", "id": 1.10, "big": 1e400}', '{"prompt": "b", "id": 12345678901234567890123}']
    rows = rows_of(write(tmp_path / "p.jsonl", "\n".join(lines)))
    assert [row.source for row in rows] == lines
    assert [row.id for row in rows] == ["1.10", "12345678901234567890123"]


def test_a_bad_line_keeps_its_place_and_spares_the_rest(tmp_path):
    lines = {
        b'{"prompt": "cut': "malformed line",
        b'{"prompt": "a fox"}': None,
        b'{"prompt": "a"} {"prompt": "b"}': "malformed line",
        b'{"prompt": " "}': "empty prompt",
        b'{"prompt": null}': "empty prompt",
        b'{"prompt": NaN}': "empty prompt",
        b'{"other": 1}': "empty prompt",
        b'{"prompt": {"a": 1}}': "malformed prompt",
        b'{"prompt": ["a", "b"]}': "malformed prompt",
        b"12": "malformed row",
        b'{"prompt": "\\ud83d"}': "invalid text",
        b'{"prompt": "a", "id": "\\ud83d"}': "invalid text",
        b'{"prompt": "caf\xe9"}': "wrong encoding",
        b'{"prompt": "a", "note": "caf\xe9"}': None,
        b'{"prompt": "a", "n": ' + b"9" * 5000 + b"}": "malformed line",
        b'{"prompt": "a", "x": ' + b"[" * 100 + b"]" * 100 + b"}": "nested too deeply",
        b'{"prompt": "a", "x": ' + b"[" * 99 + b"]" * 99 + b"}": None,
        b"[" * 100_000: "nested too deeply",
        b'{"prompt": "' + b"a" * 4_000_001 + b'"}': "prompt too long",
    }
    rows = rows_of(write(tmp_path / "p.jsonl", b"\n".join(lines)))
    assert causes(rows) == list(lines.values())
    assert [row.place for row in rows] == [f"p.jsonl line {n + 1}" for n in range(len(lines))]


@pytest.mark.parametrize("name", ["p.jsonl", "p.csv", "p.txt"])
def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 100_000)
    with pytest.raises(SettingsError, match=f"{name} has a line of over 100,000"):
        rows_of(jsonl(tmp_path / name, "prompt", "a" * 500_000, "a fox"))


@pytest.mark.parametrize(
    "document", ['[\n"a",\n{"prompt": b}]', '[\n"a",\n"b"', '[\n"a"]\n["b"]', '[\n"a"\n"b"]']
)
def test_a_damaged_document_is_refused_with_its_line(tmp_path, document):
    with pytest.raises(SettingsError, match="line 3 is not valid JSON"):
        rows_of(write(tmp_path / "p.json", document))


def test_an_object_with_several_lists_asks_which(tmp_path):
    path = write(tmp_path / "p.json", json.dumps({"images": [{"id": 1}], "annotations": [{"caption": "a"}]}))
    with pytest.raises(SettingsError, match=r"data\.split: images, annotations"):
        source_of(path)
    assert prompts(path, split="annotations") == ["a"]


def test_an_object_is_one_row_only_when_that_is_clear(tmp_path):
    assert prompts(write(tmp_path / "one.json", '{"prompt": "a fox", "tags": ["x"]}')) == ["a fox"]
    path = write(tmp_path / "words.json", '{"fox": "a fox", "text": "a page"}')
    with pytest.raises(SettingsError, match="'text' could be a column or an id"):
        source_of(path)
    assert pairs(path, prompt_column="prompt") == [("fox", "a fox"), ("text", "a page")]


def test_a_repeated_key_loses_no_row(tmp_path):
    assert pairs(write(tmp_path / "p.json", '{"1": "a", "1": "b"}')) == [("1", "a"), ("1", "b")]


def test_a_keyed_row_finds_its_picture(tmp_path):
    write(tmp_path / "cats/a.png", png(RED))
    by_column = write(tmp_path / "column.json", '{"12": {"id": "cats/a.png", "prompt": "add a hat"}}')
    (row,) = rows_of(by_column, images=True, image_column=["id"])
    assert (row.id, colours(row.images)) == ("12", [RED])
    (row,) = rows_of(write(tmp_path / "key.json", '{"cats/a.png": "加一顶帽子"}'), images=True)
    assert (row.id, row.prompt, colours(row.images)) == ("cats/a.png", "加一顶帽子", [RED])


@pytest.mark.parametrize("strings", ["a", "abc", "abcefghij"])
def test_keyed_strings_run_beside_an_object(tmp_path, strings):
    document = {**dict.fromkeys(strings, "a fox"), "d": {"prompt": "a cat", "seed": 3}}
    path = write(tmp_path / "p.json", json.dumps(document))
    assert prompts(path) == ["a fox"] * len(strings) + ["a cat"]


@pytest.mark.parametrize(
    ("key", "items"), [("questions", ["a"]), ("data", [{"question": "a"}]), ("data", ["a", "a"])]
)
@pytest.mark.parametrize("name", ["text", "instruction"])
def test_a_lone_list_is_the_rows_whatever_describes_it(tmp_path, key, items, name):
    document = {"license": {"text": "MIT"}, "task": {name: "Answer"}, key: items}
    path = write(tmp_path / "p.json", json.dumps(document))
    assert prompts(path) == ["a"] * len(items)
    assert source_of(path).columns["list"] == key


def test_a_list_beside_keyed_rows_is_not_taken_for_the_rows(tmp_path):
    document = {"tags": ["wild"], "a": {"prompt": "a fox"}, "b": {"prompt": "an owl"}}
    path = write(tmp_path / "p.json", json.dumps(document))
    with pytest.raises(SettingsError, match="the list 'tags' or the objects"):
        source_of(path)
    assert prompts(path, split="tags") == ["wild"]


def test_yaml_keeps_words_as_they_are_written_and_names_their_lines(tmp_path):
    rows = rows_of(
        write(tmp_path / "p.yaml", "- no\n\n- 12:30\n- |\n  two\n  lines\n- {prompt: a, n: 1.50, x: ~}")
    )
    assert [(row.prompt, row.place[-1]) for row in rows] == [
        ("no", "1"),
        ("12:30", "3"),
        ("two\nlines\n", "4"),
        ("a", "7"),
    ]
    assert rows[3].source == '{"prompt": "a", "n": 1.50, "x": null}'


@pytest.mark.parametrize("document", ["- [a\n- b", "&a [*a]"])
def test_broken_yaml_is_refused(tmp_path, document):
    with pytest.raises(SettingsError, match="not valid YAML"):
        source_of(write(tmp_path / "p.yaml", document))


def test_aliases_cannot_make_yaml_endless(tmp_path):
    levels = "".join(f"- &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20))
    with pytest.raises(SettingsError, match="too large"):
        source_of(write(tmp_path / "p.yaml", f"- &a0 {'x' * 1000}\n{levels}"))
