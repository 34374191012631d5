"""A file that can be read in two ways stops the job, which shows the lines and names the setting."""

import csv
import io
import json
import re

import pytest

from jobs.reader.formats import text as blocks
from prompt_utils.errors import SettingsError
from tests.reader.inputs import outcomes, prompts, rows_of, write

EMPTY, BAD, HEADER = "empty prompt", "malformed line", "repeated header"
# A file, a line that the question shows, and what each answer gives.
QUESTIONS = {
    "unquoted commas": (
        "p.csv",
        "no,prompt,translation,remark\n0,a robot\n1,a harbour, in gouache\n2,a fox, a hen, and a ladder\n",
        "line 3: 1,a harbour, in gouache",
        {
            "ragged=keep": ["a robot", "a harbour", "a fox"],
            "ragged=rest": ["a robot", "a harbour, in gouache", "a fox, a hen, and a ladder"],
        },
    ),
    "a surplus cell": (
        "p.csv",
        "id, prompt\n1, a fox\n2, an owl, grey\n",
        "line 3: 2, an owl, grey",
        {"ragged=keep": ["a fox", BAD], "ragged=rest": ["a fox", "an owl, grey"]},
    ),
    "an unquoted line break": (
        "p.csv",
        "id,prompt\n1,a fox\n2,A castle.\nHighly detailed\n3,a hawk\n",
        "line 4: Highly detailed",
        {"ragged=keep": ["a fox", "A castle.", EMPTY, "a hawk"]},
    ),
    "a line break in the first column": (
        "p.tsv",
        "prompt\tseed\nA castle\nat dusk\t7\n",
        "line 2: A castle",
        {"ragged=keep": ["A castle", "at dusk"]},
    ),
    "comments in a list": (
        "p.txt",
        "# Harbour set\n\na tug\n#sunset\n  // later\n",
        "line 1: # Harbour set",
        {
            "comments=skip": ["a tug", "#sunset"],
            "comments=keep": ["# Harbour set", "a tug", "#sunset", "  // later"],
        },
    ),
    "comments in a table": (
        "p.csv",
        "prompt,seed\na fox,1\n## birds\n# an owl,2\n",
        "line 3: ## birds",
        {"comments=skip": ["a fox"], "comments=keep": ["a fox", "## birds", "# an owl"]},
    ),
    "comments in JSONL": (
        "p.jsonl",
        '// birds\n"an owl"\n',
        "line 1: // birds",
        {"comments=skip": ["an owl"], "comments=keep": [BAD, "an owl"]},
    ),
    "nothing but comments": ("p.txt", "# Title\n", "line 1: # Title", {"comments=keep": ["# Title"]}),
    "notes among keyed rows": (
        "p.json",
        json.dumps({"version": "1.0", "a": {"prompt": "a fox"}, "b": "an owl"}),
        '"version": "1.0"',
        {"comments=skip": ["a fox", "an owl"], "comments=keep": ["1.0", "a fox", "an owl"]},
    ),
    "exports joined end to end": (
        "p.csv",
        "\ufeffid,prompt\n1,a fox\n\ufeffid,prompt\n2,an owl\n",
        "line 3: \ufeffid,prompt",
        {"later_headers=skip": ["a fox", "an owl"], "later_headers=keep": ["a fox", "prompt", "an owl"]},
    ),
    "lone columns joined": (
        "p.csv",
        "prompt\na fox\nprompt\nan owl\n",
        "line 3: prompt",
        {"later_headers=skip": ["a fox", "an owl"], "later_headers=keep": ["a fox", "prompt", "an owl"]},
    ),
    "a later header in another order": (
        "p.csv",
        'id,prompt\n7,a fox\n\ufeff"Prompt","ID"\nan owl,8\na hen,9\nid,prompt\n10,a bee\n',
        "line 6: id,prompt",
        {"later_headers=skip": ["a fox", HEADER, "an owl", "a hen", "a bee"]},
    ),
    "a closing total": (
        "p.csv",
        "id,prompt\n1,a fox\n2,an owl\nTotal,2\n",
        "line 4: Total,2",
        {"footer_rows=1": ["a fox", "an owl"], "footer_rows=0": ["a fox", "an owl", "2"]},
    ),
    "notes below the table": (
        "p.csv",
        "prompt,kind\na fox,x\n,\nMade in May,\nby Ana\n",
        "line 4: Made in May",
        {"footer_rows=2": ["a fox"]},
    ),
    "a count below a lone column": (
        "p.csv",
        "prompt\na fox\nan owl\n\n2 prompts\n",
        "line 5: 2 prompts",
        {"footer_rows=1": ["a fox", "an owl"]},
    ),
    "a quote left open": (
        "p.csv",
        'id,prompt\n1,"left open\n2,a fox\n3,"an owl"\n4,"Exit" sign\n',
        'line 2: 1,"left open',
        {
            "quotes=csv": [BAD, "a fox", "an owl", BAD],
            "quotes=literal": ['"left open', "a fox", '"an owl"', '"Exit" sign'],
        },
    ),
    "both kinds of quote in a TSV": (
        "p.tsv",
        'Prompt\tKind\n"Exit"\tsign\na 5" nail\ttool\n',
        'line 3: a 5" nail',
        {"quotes=csv": ["Exit", 'a 5" nail'], "quotes=literal": ['"Exit"', 'a 5" nail']},
    ),
    "a header that we do not know": (
        "p.csv",
        ",Idea,Kind\n0,a logo,text\n1,a fox,photo\n",
        "1: 'Idea', 2: 'Kind'",
        {"prompt_column=Idea": ["a logo", "a fox"], "prompt_column=Kind": ["text", "photo"]},
    ),
    "a first row that looks like a header": (
        "p.csv",
        "caption\ntext\n\nprompt\na fox\n",
        "line 4 holds 0: 'prompt'",
        {"header_line=1": ["text", "prompt", "a fox"], "header_line=4": ["a fox"]},
    ),
    "a header below lines that could be rows": (
        "p.csv",
        "Prompts\nan owl\n\nid,prompt\n1,a fox\n",
        "line 1 holds 0: 'Prompts'",
        {"header_line=1": ["an owl", "id,prompt", "1,a fox"], "header_line=4": ["a fox"]},
    ),
    "a title that could be a column": (
        "p.csv",
        "Caption,\nIdea,Kind\na fox,photo\n",
        "line 2 holds 0: 'Idea'",
        {"header_line=1": ["Idea", "a fox"]},
    ),
    "a header or a title above one": (
        "p.csv",
        'My list\n""\nprompt\na fox\n',
        "line 1 holds 0: 'My list'",
        {"header_line=3": ["a fox"]},
    ),
    "a cell that looks like a header": (
        "p.csv",
        ",Idea\n0,id;prompt\n1,a;b\n",
        "line 2 holds 0: '0,id', 1: 'prompt'",
        {"header_line=2": ["b"]},
    ),
    "JSON among the lines of a list": (
        "p.txt",
        'a fox\n{"prompt": "an owl"}\n{"prompt": "a bee"}\n',
        "JSON objects",
        {"format=jsonl": [BAD, "an owl", "a bee"]},
    ),
}


def answered(answer):
    name, _, value = answer.partition("=")
    return {name: int(value) if value.isdecimal() else value}


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize("case", QUESTIONS)
def test_a_doubt_is_asked_about_and_one_setting_settles_it(tmp_path, monkeypatch, case, block):
    monkeypatch.setattr(blocks, "BLOCK_CHARS", block)
    name, content, shown, answers = QUESTIONS[case]
    path = write(tmp_path / name, content)
    with pytest.raises(SettingsError, match=re.escape(shown)) as asked:
        rows_of(path)
    for answer, expected in answers.items():
        assert f"data.{answer.partition('=')[0]}" in str(asked.value)
        assert outcomes(path, **answered(answer)) == expected


def test_every_kind_is_asked_at_once_with_only_its_first_lines(tmp_path):
    path = write(tmp_path / "p.csv", "id,prompt\n" + "1,a fox\n# note\n2,an owl, grey\n" * 50 + "Total,100\n")
    with pytest.raises(SettingsError) as asked:
        rows_of(path)
    message = str(asked.value)
    assert set(re.findall(r"data\.(\w+)=", message)) == {"comments", "ragged", "footer_rows"}
    assert message.count("# note") == 3


@pytest.mark.parametrize(
    ("content", "answer", "expected"),
    [
        (",Idea\n0,a fox\n1,an owl\n", "header_line=1", ["a fox", "an owl"]),
        ("0,1\ncat,a fox\n", "header_line=1", ["a fox"]),
        ("7,text,x\n8,an owl,y\n", "header_line=0", ["text", "an owl"]),
        ("a,b;c\nd,e;f\n", "delimiter=semicolon", ["c", "f"]),
    ],
)
def test_a_column_given_by_number_does_not_hide_a_doubt(tmp_path, content, answer, expected):
    path = write(tmp_path / "p.csv", content)
    with pytest.raises(SettingsError, match=f"data.{answer}"):
        rows_of(path, prompt_column="1")
    assert prompts(path, prompt_column="1", **answered(answer)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "id,prompt,text\n1,a fox,x\n2,text,prompt\n3,an owl,y\n",
        "id,text,image,from,to\n1,a fox,,text,image\n2,an owl,,image,text\n",
        "id,prompt,note\n1,a fox\n2,an owl,\n3,a bee,,,\n",
        "prompt,score\n#sunset,1\n#1 fan,2\n",
        'prompt,answer\n"# Return the sum","    return a+b"\n',
        "id,prompt\n1,# Title\n",
        "prompt\nTotal\nNote: in red\n\nTotal eclipse\n",
        "prompt,score\nTotal,1\na fox,2\n\nan owl,3\nNote: in red,4\n",
        "prompt,negative_prompt\na fox,blurry\nNote: in red,\n",
        "prompt,negative_prompt\na fox,blurry\n\nan owl,dark\n\na bee,\n",
        "prompt,2023,2024\na fox,1,2\n",
        'id,prompt\n1,a 5" nail\n2,"a, b"\n',
        ",prompt\n0,text\n1,a fox\n",
        'prompt\n","\n",a fox"\n',
    ],
)
def test_rows_that_only_resemble_a_doubt_are_not_asked_about(tmp_path, text):
    expected = [row.get("prompt") or row["text"] for row in csv.DictReader(io.StringIO(text))]
    assert prompts(write(tmp_path / "p.csv", text)) == expected
