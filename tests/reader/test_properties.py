"""What a program wrote is read as written or asked about, and no row depends on those after it."""

import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jobs.reader.columns import is_known
from prompt_utils.errors import SettingsError
from tests.reader.inputs import prompts, rows_of, write

EXAMPLES = 60
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=EXAMPLES)
NAMES = ["prompt", "Prompt", "id", "text", "caption", "question", "seed", "Idea", "Kind", "My idea", "2024"]
LIKE_HEADERS = [*NAMES, "id,prompt", "id;prompt", "Prompts", "sep=;"]
LIKE_STRAYS = ["# note", "#tag", "Total", "Total: 5", "2 rows", "Made in May"]
AWKWARD = [
    '"Exit"',
    '"open',
    'shut"',
    'a 5" nail',
    "a, b",
    "a;b",
    "a\tb",
    "a|b",
    "a\nb",
    "a\r\nb",
    " a ",
    "猫",
]
cells = st.sampled_from(
    ["", "a fox", "an owl", "NA", "0", "1", "007", "1.50", *LIKE_HEADERS, *LIKE_STRAYS, *AWKWARD]
)


@st.composite
def tables(draw):
    names = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique_by=str.lower))
    row = st.lists(cells, min_size=len(names), max_size=len(names))
    return names, draw(st.lists(row, min_size=1, max_size=6))


def with_csv_writer(names, rows, delimiter, quoting=csv.QUOTE_MINIMAL):
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([names, *rows])
    return text.getvalue()


WRITERS = {
    "csv.writer": with_csv_writer,
    "all quoted": lambda *table: with_csv_writer(*table, csv.QUOTE_ALL),
    "pandas": lambda names, rows, mark: pd.DataFrame(rows, columns=names).to_csv(sep=mark, index=False),
    "pandas with its index": lambda names, rows, mark: pd.DataFrame(rows, columns=names).to_csv(sep=mark),
}
DELIMITERS = {",": "p.csv", ";": "p.csv", "\t": "p.tsv"}
AS_WRITTEN = {"header_line": 1, "comments": "keep", "later_headers": "keep", "footer_rows": 0}


def read_or_ask(path, **settings):
    try:
        return rows_of(path, draws=True, **settings)
    except SettingsError as question:
        assert "data." in str(question) or "has no rows" in str(question)
        return None


@pytest.mark.parametrize("writer", WRITERS)
@seeded
@given(table=tables(), delimiter=st.sampled_from(list(DELIMITERS)), names_column=st.booleans())
def test_any_written_table_comes_back_exactly_or_gets_a_question(
    tmp_path_factory, writer, table, delimiter, names_column
):
    names, rows = table
    path = write(
        tmp_path_factory.getbasetemp() / DELIMITERS[delimiter], WRITERS[writer](names, rows, delimiter)
    )
    expected = [dict(zip(names, row, strict=True)) for row in rows if any(row) or "index" in writer]

    def check(found, columns):
        assert [{name: json.loads(row.source)[name] for name in names} for row in found] == expected
        assert any([row.prompt for row in found] == [cells[name] for cells in expected] for name in columns)
        assert all(row.error is None or not row.prompt for row in found)

    if found := read_or_ask(path, prompt_column=names[-1] if names_column else None):
        check(found, names[-1:] if names_column else filter(is_known, names))
    if expected:
        check(rows_of(path, prompt_column=names[-1], **AS_WRITTEN), names[-1:])


@pytest.mark.parametrize("writer", WRITERS)
@seeded
@given(table=tables(), delimiter=st.sampled_from(list(DELIMITERS)))
def test_a_table_named_txt_does_not_run_as_lines(tmp_path_factory, writer, table, delimiter):
    names, rows = table
    assume(any(map(is_known, names)) or "index" in writer)  # Otherwise it may be a list, byte for byte.
    path = write(tmp_path_factory.getbasetemp() / "p.txt", WRITERS[writer](names, rows, delimiter))
    if found := read_or_ask(path):
        expected = [row for row in rows if any(row) or "index" in writer]
        assert [[json.loads(row.source).get(name) for name in names] for row in found] == expected


TITLES = [["Spring set"], ["Results, 2024"], ["Prompts"], ["Questions"], ["Spring set", "Made in May"]]


@pytest.mark.parametrize("writer", WRITERS)
@seeded
@given(
    table=tables(),
    delimiter=st.sampled_from(list(DELIMITERS)),
    titles=st.sampled_from(TITLES),
    is_padded=st.booleans(),
    has_gap=st.booleans(),
)
def test_a_table_below_a_title_comes_back_exactly_or_gets_a_question(
    tmp_path_factory, writer, table, delimiter, titles, is_padded, has_gap
):
    names, rows = table
    padding = [""] * (len(names) - ("index" not in writer)) * is_padded
    # Straight above a lone column, "Prompts" is its header, and a phrase below that is its first prompt.
    assume(has_gap or names != ["My idea"] or "index" in writer or not is_known(titles[0]))
    top = [[title, *padding] for title in titles] + [padding and ["", *padding]] * has_gap
    text = with_csv_writer(top[0], top[1:], delimiter) + WRITERS[writer](names, rows, delimiter)
    if found := read_or_ask(write(tmp_path_factory.getbasetemp() / DELIMITERS[delimiter], text)):
        expected = [row for row in rows if any(row) or "index" in writer]
        assert [[json.loads(row.source).get(name) for name in names] for row in found] == expected


@pytest.mark.parametrize("delimiter", DELIMITERS)
@pytest.mark.parametrize("title", ["Spring set", "Prompts", "Questions"])
def test_a_title_above_one_column_and_its_index_is_no_doubt(tmp_path, delimiter, title):
    text = f"{title}\n\n" + WRITERS["pandas with its index"](["text"], [["a fox"], ["an owl"]], delimiter)
    assert prompts(write(tmp_path / DELIMITERS[delimiter], text)) == ["a fox", "an owl"]


typed_lines = st.lists(cells, min_size=1, max_size=3) | st.sampled_from([[], ["prompt"], ["id", "prompt"]])
json_rows = st.dictionaries(
    st.sampled_from(["prompt", "text", "caption", "id", "question_id", "key", "system", "context"]), cells
)
GROWING = {
    "p.csv": (
        ["prompt\n", "Prompts\na fox\n", "id,prompt\n", "text;seed\n", "Set\n\nid,prompt,x\n"],
        typed_lines.map(",".join),
    ),
    "p.tsv": (
        ["prompt\n", "Questions\nWhy not?\n", "prompt\tseed\n", "id\tcaption\n"],
        typed_lines.map("\t".join),
    ),
    "p.txt": (
        ["a fox\n", "prompt\n", '{"prompt": "a"}\n'],
        typed_lines.map("\t".join) | json_rows.map(json.dumps),
    ),
    "p.jsonl": ([""], json_rows.map(json.dumps) | cells.map(json.dumps)),
}
ANSWERS = {"comments": "skip", "later_headers": "skip", "ragged": "keep", "footer_rows": 0}


@pytest.mark.parametrize("name", GROWING)
@seeded
@given(data=st.data(), answers=st.sampled_from([{}, ANSWERS, {"prompt_column": "0"}]))
def test_appending_rows_never_changes_an_earlier_row(tmp_path_factory, name, data, answers):
    tops, line = GROWING[name]
    text, path, before = data.draw(st.sampled_from(tops)), tmp_path_factory.getbasetemp() / name, []
    for added in data.draw(st.lists(line, min_size=2, max_size=6)):
        text += f"{added}\n"
        if rows := read_or_ask(write(path, text), **answers):
            after = [(row.id, row.prompt, row.source, row.messages, bool(row.error)) for row in rows]
            assert after[: len(before)] == before
            before = after
