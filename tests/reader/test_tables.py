import datetime
import gzip
import json
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prompt_utils.errors import SettingsError
from tests.reader.inputs import causes, outcomes, pairs, peak_bytes, prompts, rows_of, source_of, write

CLEAN = 'id,prompt\n007,NA\n8,null\n9,"a café, with ""tea""\nand cake"\n'
EXPECTED = [("007", "NA"), ("8", "null"), ("9", 'a café, with "tea"\nand cake')]
TABS = CLEAN.replace(",", "\t").replace("é\t", "é,")
EXPORTS = {
    "clean.csv": CLEAN,
    "SHOUTED.CSV": CLEAN,
    "semicolons.csv": TABS.replace("\t", ";"),
    "hint.csv": "sep=;\n" + TABS.replace("\t", ";"),
    "tabs.csv": TABS,
    "quoted.tsv": TABS,
    "spaced.csv": TABS.replace("\t", ", ").replace(", null", ",null"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "little-endian.csv": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "big-endian.csv": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "unicode-text.txt": TABS.encode("utf-16"),
    "commas.txt": CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n").replace("\r\nand", "\nand"),
    "cr.csv": CLEAN.replace("\n", "\r").replace("\rand", "\nand"),
    "empty-rows.csv": "\n" + CLEAN.replace("NA\n", 'NA\n,\n\n  \n"",""\n') + ",\n",
    "title.csv": "Spring set,\nMade in May\n,\n" + CLEAN,
    "plural-title.csv": "Prompts,\n,\n" + CLEAN,
    "all-quoted.csv": '"id","prompt"\n"007","NA"\n"8","null"\n"9",' + CLEAN.partition("9,")[2],
    "centred-title.csv": ",Spring set\n" + CLEAN,
    "bare-title.csv": "Spring set\n\n" + CLEAN,
    "dated-title.csv": "Spring set,,,May\nid,prompt,a,b\n" + CLEAN.partition("\n")[2],
    "comments-above.csv": "# Spring set\n# Second draft\n" + CLEAN,
    "trailing-commas.csv": CLEAN.replace("NA\n", "NA,,\n").replace("prompt\n", "prompt,\n"),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_spreadsheet_export_reads_like_the_clean_file(tmp_path, name):
    assert pairs(write(tmp_path / name, EXPORTS[name])) == EXPECTED


def test_source_holds_every_cell_as_json(tmp_path):
    rows = rows_of(write(tmp_path / "p.csv", 'prompt,"100% ""%s""",\n"é\n\\",%d,x\na fox,,\n'))
    assert [json.loads(row.source) for row in rows] == [
        {"prompt": "é\n\\", '100% "%s"': "%d", "2": "x"},
        {"prompt": "a fox", '100% "%s"': ""},
    ]


def test_text_in_a_legacy_encoding_is_not_guessed_at(tmp_path):
    path = write(tmp_path / "old.csv", CLEAN.encode("cp1252"))
    rows = rows_of(path)
    assert causes(rows) == [None, None, "wrong encoding"]
    assert "data.encoding" in rows[2].error
    assert pairs(path, encoding="windows-1252") == EXPECTED


def test_utf16_without_a_mark_is_refused_until_it_is_named(tmp_path):
    path = write(tmp_path / "bare.csv", CLEAN.encode("utf-16-le"))
    with pytest.raises(SettingsError, match="UTF-16 with no byte-order mark"):
        source_of(path)
    assert pairs(path, encoding="utf-16le") == EXPECTED


def test_a_tsv_is_read_with_the_quoting_that_it_was_written_with(tmp_path):
    assert prompts(write(tmp_path / "p.tsv", 'Prompt\tKind\n"say ""hi"""\tsign\n')) == ['say "hi"']
    bare = ['"O P E N" in neon', 'a 5" nail', 'a sign that says "Exit"']
    assert prompts(write(tmp_path / "p.tsv", "Prompt\tKind\n" + "\tsign\n".join([*bare, ""]))) == bare


def test_a_lone_column_keeps_its_commas(tmp_path):
    path = write(tmp_path / "p.csv", 'My list\n\nprompt\na fox, red; small\n"an owl, grey"\n')
    assert prompts(path) == ["a fox, red; small", "an owl, grey"]


@pytest.mark.parametrize(
    "top",
    [
        "prompt",
        "Prompts\n\nprompt",
        "Spring set\nMade in May\n\ncaption",
        "Prompts",
        "# May\nprompt",
    ],
)
def test_a_lone_column_is_told_from_its_title_and_from_its_prompts(tmp_path, top):
    path = write(tmp_path / "p.csv", f"{top}\na fox\nlogo, text, flat\nan owl\n")
    assert prompts(path) == ["a fox", "logo, text, flat", "an owl"]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("Prompts\nprompt\na fox\n", None),
        ("My list\nprompt\na fox\n", "0"),
        ("Input,,Output\nid,prompt,answer\n1,a fox,yes\n", None),
    ],
)
def test_a_second_header_does_not_run_as_a_prompt(tmp_path, text, column):
    path = write(tmp_path / "p.csv", text)
    with pytest.raises(SettingsError, match="header_line=2"):
        source_of(path, prompt_column=column)
    assert prompts(path, prompt_column=column, header_line=2) == ["a fox"]


@pytest.mark.parametrize(
    "text",
    [
        "prompt\na fox\nan owl\n",
        "prompt,answer\na fox,yes\nan owl,no\n",
        "My list\t\n\t\nid\tprompt\n1\ta fox\n2\tan owl\n",
        ",prompt\n0,a fox\n1,an owl\n",
        "id|prompt\n1|a fox\n2|an owl\n",
        '["a fox",\n "an owl"]\n',
        '{"prompt": "a fox"}\n{"prompt": "cut\n{"prompt": "an owl"}\n',
    ],
)
def test_a_table_named_txt_gives_only_its_prompts(tmp_path, text):
    rows = rows_of(write(tmp_path / "p.txt", text))
    assert [row.prompt for row in rows if not row.error] == ["a fox", "an owl"]


@pytest.mark.parametrize(
    "text",
    [
        "caption\na fox\n",
        "My list\n\ntext\na fox\n",
        ",Idea\n0,a fox\n",
        'Idea\n"a fox"\n',
        "My set\nIdea;My kind\na fox;x\n",
    ],
)
def test_a_txt_that_may_have_a_header_is_asked_about(tmp_path, text):
    path = write(tmp_path / "p.txt", text)
    with pytest.raises(SettingsError, match=r"data\.format=csv.*data\.format=text"):
        source_of(path)
    assert prompts(path, format="text") == list(filter(None, text.splitlines()))
    assert prompts(path, format="csv", prompt_column="Idea" if "Idea" in text else None) == ["a fox"]


@pytest.mark.parametrize(
    "lines",
    [
        ["fox", "owl", "bee"],
        ["a fox, red", "an owl, grey"],
        ["logo, text, flat", "a fox"],
        ["a red fox in the snow", '"Exit", said the sign', '"Exit"'],
    ],
)
def test_a_list_that_only_resembles_a_table_is_not_asked_about(tmp_path, lines):
    assert prompts(write(tmp_path / "p.txt", "\n".join(lines))) == lines


def test_a_txt_of_pictures_and_answers_does_not_run_as_prompts(tmp_path):
    with pytest.raises(SettingsError, match="prompt_column=1"):
        source_of(write(tmp_path / "p.txt", "a.jpg,Is it red?,yes\nb.jpg,Is it big?,no\n"))


@pytest.mark.parametrize("images", [False, True])
@pytest.mark.parametrize("name", ["p.parquet", "p.arrow"])
def test_wholly_empty_arrow_rows_take_no_number(tmp_path, name, images):
    picture = {"bytes": b"pixels", "path": None}
    table = pa.table(
        {
            "prompt": ["a fox", None, "an owl", None, " ", "", "a bee"],
            "image": [picture, None, picture, picture, None, None, picture],
        }
    )
    if name == "p.parquet":
        pq.write_table(table, tmp_path / name, row_group_size=2)
    else:
        with pa.ipc.new_stream(tmp_path / name, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    rows = rows_of(tmp_path / name, images=images)
    assert [(row.id, row.prompt) for row in rows] == [
        ("0", "a fox"),
        ("1", "an owl"),
        ("2", ""),
        ("3", "a bee"),
    ]
    assert (rows[2].place, causes(rows)[2]) == (f"{name} row 3", "empty prompt")


def test_a_table_without_a_header_is_read_by_number_or_not_at_all(tmp_path):
    path = write(tmp_path / "qa.txt", "a.jpg\tIs it a page?\ttext\nb.jpg\tIs it red?\tNo\n")
    with pytest.raises(SettingsError, match=r"1: 'Is it a page\?'(.|\n)*data.prompt_column=1"):
        source_of(path)
    assert pairs(path, prompt_column="1", id_column=["0"]) == [
        ("a.jpg", "Is it a page?"),
        ("b.jpg", "Is it red?"),
    ]
    assert prompts(path, template="Q: {1}")[0] == "Q: Is it a page?"
    assert prompts(path, format="text")[1] == "b.jpg\tIs it red?\tNo"


def test_a_number_picks_a_column_below_a_header_too(tmp_path):
    assert prompts(write(tmp_path / "known.csv", "n,prompt\n1,a fox\n"), prompt_column="1") == ["a fox"]
    unknown = write(tmp_path / "unknown.csv", "Made,May\nn,scene\n1,a fox\n")
    assert prompts(unknown, prompt_column="1", header_line=2) == ["a fox"]


def test_two_columns_of_one_name_are_not_chosen_between(tmp_path):
    path = write(tmp_path / "p.csv", "prompt,prompt\nold,new\n")
    with pytest.raises(SettingsError, match="two columns named 'prompt'"):
        source_of(path)
    assert prompts(path, prompt_column="1") == ["new"]


def test_a_text_line_is_the_prompt_whatever_it_holds(tmp_path):
    path = write(tmp_path / "p.txt", '"Hi" she said \r\n\r\n#1\tfan\r\nup\u2028down\x0c\r\nlast')
    assert prompts(path) == ['"Hi" she said ', "#1\tfan", "up\u2028down\x0c", "last"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["A4"].number_format = "000"
    book.save(path)
    return path


def test_a_workbook_gives_cells_as_they_are_shown(tmp_path):
    table = [
        ["Spring set"],
        [],
        ["ID", "Prompt", "note"],
        [7, "NA"],
        [],
        [8.0, datetime.date(2024, 1, 1), 1.5],
    ]
    path = workbook(tmp_path / "p.xlsx", notes=[["Read me first"]], spring=table)
    assert pairs(path) == [("007", "NA"), ("8", "2024-01-01")]
    row = rows_of(path)[1]
    assert (row.place, json.loads(row.source)["note"]) == ("p.xlsx row 6", "1.5")


def test_a_workbook_with_two_prompt_sheets_asks_which(tmp_path):
    path = workbook(tmp_path / "p.xlsx", old=[["prompt"], ["a fox"]], new=[["prompt"], ["an owl"]])
    with pytest.raises(SettingsError, match=r"data\.split: old, new"):
        source_of(path)
    assert prompts(path, split="new") == ["an owl"]


@pytest.mark.parametrize(
    "suffix", ["csv", "jsonl", "json", "txt", "xlsx", "parquet", "arrow", "tar", "csv.gz", "yaml", "xls"]
)
@pytest.mark.parametrize("content", [b"", b"\x89\0\0\0\0\0\xff" * 200], ids=["empty", "binary"])
def test_an_unreadable_file_is_refused_by_name(tmp_path, suffix, content):
    with pytest.raises(SettingsError, match=f"broken.{suffix}"):
        source_of(write(tmp_path / f"broken.{suffix}", content))


def test_a_cut_archive_is_refused_rather_than_read_in_part(tmp_path):
    whole = gzip.compress("".join(f"fox {n}\n" for n in range(50_000)).encode())
    with pytest.raises(SettingsError, match="Cannot read"):
        rows_of(write(tmp_path / "p.txt.gz", whole[:-100]))


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_failed_formula_never_reaches_the_model(tmp_path, suffix):
    cells = [["prompt", "style"], ["#N/A", "ink"], ["a fox", "#REF!"], ["#YOLO!", "#N/A sign"]]
    path = write(tmp_path / f"p.{suffix}", "\n".join(map(",".join, cells)))
    if suffix == "xlsx":
        workbook(path, sheet=cells)
    error = "spreadsheet error"
    assert outcomes(path) == [error, "a fox", "#YOLO!"]
    assert outcomes(path, template="{prompt} {style}") == [error, error, "#YOLO! #N/A sign"]
    assert outcomes(path, negative_prompt_column="style") == [error, error, "#YOLO!"]
    assert outcomes(path, prompt="an owl") == ["an owl"] * 3
    assert prompts(write(tmp_path / "p.jsonl", '"#N/A"')) == ["#N/A"]


def test_a_workbook_raises_the_doubts_that_its_export_would(tmp_path):
    rows = [["id", "prompt"], [1, "# a fox"], ["id", "prompt"], [2, "an owl"], ["Total", 2]]
    path = workbook(tmp_path / "p.xlsx", sheet=rows)
    with pytest.raises(SettingsError, match=r"(?s)row 3: id, prompt.*row 5: Total, 2"):
        rows_of(path)
    assert prompts(path, later_headers="skip", footer_rows=1) == ["# a fox", "an owl"]


def test_a_huge_cell_is_refused_before_it_is_parsed(tmp_path):
    small = workbook(tmp_path / "small.xlsx", sheet=[["prompt"], ["a fox"]])
    with ZipFile(small) as old, ZipFile(tmp_path / "p.xlsx", "w", ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"a fox", b"a" * 20_000_000))
    listed = write(tmp_path / "p.csv", 'prompt,image\nSay.,"[' + "1," * 1_000_000 + '1]"\n')

    def read_both():
        with pytest.raises(SettingsError, match="cell of over 4,000,000 bytes"):
            source_of(tmp_path / "p.xlsx")
        assert causes(rows_of(listed, images=True)) == ["list too long"]

    assert peak_bytes(read_both) < 50_000_000
