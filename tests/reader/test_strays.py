"""What lies among the rows and is not one fails in its place, so that no other row's number moves."""

import json

import openpyxl
import pytest

from prompt_utils.errors import SettingsError
from tests.reader.inputs import causes, jsonl, pairs, prompts, rows_of, source_of, write

COMMENT, CUT, FOOTER, HEADER = "comment line", "unquoted line break", "malformed line", "repeated header"
LAYOUTS = {
    "id,prompt": "1,{}",
    "prompt,score": "{},1",
    "id,prompt,score": "1,{},1",
}


def outcomes(path, **settings):
    """Each row's prompt, or else why it failed."""
    rows = rows_of(path, **settings)
    return [cause or row.prompt for row, cause in zip(rows, causes(rows), strict=True)]


def table(tmp_path, header, *parts):
    """Strings are prompts, and a list holds lines as they are."""
    lines = [[LAYOUTS[header].format(part)] if isinstance(part, str) else part for part in parts]
    return write(tmp_path / "p.csv", "".join(f"{line}\n" for group in [[header], *lines] for line in group))


@pytest.mark.parametrize("header", LAYOUTS)
@pytest.mark.parametrize("comment", ["# birds", "## birds, mostly", "#"])
def test_a_comment_fails_alone(tmp_path, header, comment):
    path = table(tmp_path, header, "a fox", [comment], "#sunset over hills", "# Title")
    assert outcomes(path) == ["a fox", COMMENT, "#sunset over hills", "# Title"]
    assert rows_of(path)[1].place == "p.csv line 3"


def test_a_row_that_is_commented_out_does_not_run(tmp_path):
    path = write(tmp_path / "p.csv", "id,prompt\n#1,a fox\n# 2,an owl\n#birds\n#3,a bee\n")
    assert outcomes(path) == ["a fox", COMMENT, COMMENT, "a bee"]


def test_a_hashtag_needs_no_other_cells(tmp_path):
    path = table(tmp_path, "prompt,score", "a fox", ["#sunset"], "an owl", ["#dawn"])
    assert outcomes(path) == ["a fox", "#sunset", "an owl", "#dawn"]


@pytest.mark.parametrize("header", LAYOUTS)
@pytest.mark.parametrize("pieces", [2, 3])
def test_no_piece_of_a_prompt_with_an_unquoted_line_break_runs(tmp_path, header, pieces):
    path = table(tmp_path, header, "a fox", "an owl", "\n".join(["a piece"] * pieces), "a bee", "an elk")
    assert outcomes(path) == ["a fox", "an owl", *[CUT] * pieces, "a bee", "an elk"]


@pytest.mark.parametrize(
    "text",
    [
        "prompt,negative\na fox\nan owl,blurry\n",
        "prompt,negative\n" + "a fox,blurry\n" * 40 + "a fox\na fox,dark\n" * 8 + "a fox\n",
        "id,prompt,note\n1,a fox,x\n2,an owl\n3,a bee,y\n4,an elk,z\n",
        "prompt\n# birds\nan owl\nTotal\nNote: in red\n\nTotal eclipse\n",
        "prompt,score\nTotal,1\na fox,2\n\nan owl,3\nNote: in red,4\n",
        "id,prompt\n# 1,a fox\n# 2,an owl\n",
        "answer,prompt\nyes,a fox\n# Title,an owl\n",
        "id,text,image,from,to\n1,a fox,,text,image\n2,an owl,,image,text\n",
    ],
)
def test_rows_that_only_resemble_strays_run(tmp_path, text):
    assert len(prompts(write(tmp_path / "p.csv", text))) == len([*filter(None, text.splitlines())]) - 1


@pytest.mark.parametrize("header", LAYOUTS)
@pytest.mark.parametrize(
    "footer",
    [["Total,2"], ["", "Grand total,2"], ["", "Scores are 1 to 5, roughly"], ["TOTAL,2", "Note: from May,"]],
)
def test_a_total_or_a_note_below_the_table_fails(tmp_path, header, footer):
    path = table(tmp_path, header, "a fox", "an owl", footer)
    assert outcomes(path) == ["a fox", "an owl", *(FOOTER for line in footer if line)]


@pytest.mark.parametrize("footer", ["Total: 2", "2 prompts", "Exported on 3 May, by Ana"])
def test_below_a_lone_column_a_footer_is_labelled_and_set_apart(tmp_path, footer):
    path = write(tmp_path / "p.csv", f"prompt\na fox\nan owl\n\n{footer}\n")
    assert outcomes(path) == ["a fox", "an owl", FOOTER]


@pytest.mark.parametrize("later", ["prompt,id", "\ufeffPrompt,ID", '\ufeff"prompt","id"'])
def test_a_later_header_gives_the_order_of_the_rows_below_it(tmp_path, later):
    path = write(tmp_path / "p.csv", f"id,prompt\n7,a fox\n{later}\n# Title,8\nid,prompt\n9,a bee\n")
    assert outcomes(path) == ["a fox", HEADER, "# Title", "a bee"]
    assert [row.id for row in rows_of(path) if not row.error] == ["7", "8", "9"]
    assert [row.prompt for row in source_of(path).read([range(2, 3)])] == ["# Title"]


def test_a_later_header_may_have_other_columns(tmp_path):
    text = "id,kind,prompt\n1,x,a fox\nprompt,id\nan owl,2\nsize,prompt,id\n#big,a bee,3\n"
    assert outcomes(write(tmp_path / "p.csv", text)) == ["a fox", HEADER, "an owl", HEADER, "malformed line"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_failed_formula_never_reaches_the_model(tmp_path, suffix):
    cells = [["prompt", "style"], ["#N/A", "ink"], ["a fox", "#REF!"], ["#YOLO!", "#N/A sign"]]
    path = write(tmp_path / f"p.{suffix}", "\n".join(map(",".join, cells)))
    if suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(path)
    error = "spreadsheet error"
    assert outcomes(path) == [error, "a fox", "#YOLO!"]
    assert outcomes(path, template="{prompt} {style}") == [error, error, "#YOLO! #N/A sign"]
    assert outcomes(path, negative_prompt_column="style") == [error, error, "#YOLO!"]
    assert outcomes(path, prompt="an owl") == ["an owl"] * 3
    assert prompts(jsonl(tmp_path / "p.jsonl", "#N/A")) == ["#N/A"]


@pytest.mark.parametrize("column", ["prompt", "caption"])
def test_metadata_among_keyed_rows_fails(tmp_path, column):
    document = {"version": "1.0", "a": {column: "a fox"}, "b": {column: "an owl"}, "author": "Ana"}
    path = write(tmp_path / "p.json", json.dumps(document))
    assert outcomes(path) == ["metadata", "a fox", "an owl", "metadata"]


def test_keyed_strings_run_beside_an_odd_object(tmp_path):
    document = {**{str(n): "a fox" for n in range(9)}, "last": {"prompt": "an owl", "seed": 1}}
    assert pairs(write(tmp_path / "p.json", json.dumps(document)))[-2:] == [
        ("8", "a fox"),
        ("last", "an owl"),
    ]


def test_a_list_beside_keyed_rows_is_not_taken_for_the_rows(tmp_path):
    document = {"tags": ["wild"], "a": {"prompt": "a fox"}, "b": {"prompt": "an owl"}}
    path = write(tmp_path / "p.json", json.dumps(document))
    with pytest.raises(SettingsError, match="the list 'tags' or the objects"):
        source_of(path)
    assert prompts(path, split="tags") == ["wild"]
