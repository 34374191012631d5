"""Chooses the format of one file, by its name and its first lines."""

import csv
import difflib
import os
import re
from importlib import import_module
from itertools import islice

from jobs.reader.cells import ENCODING_ADVICE, storable
from jobs.reader.columns import is_known, is_prompt_name, named_columns
from jobs.reader.doubts import opens_like_comment
from jobs.reader.files import File
from jobs.reader.formats.header import MARGIN_ROWS
from jobs.reader.formats.json_rows import parse_json
from jobs.reader.formats.table import Table, unreadable_as_settings_error
from jobs.reader.formats.text import is_gzipped, open_text, read_line
from jobs.reader.images import is_picture_name
from jobs.reader.settings import DELIMITERS, DataSettings
from prompt_utils.errors import SettingsError

# Each format's suffixes, and its table. A format's library is imported only when it is needed.
_FORMATS = {
    "jsonl": ((".jsonl", ".ndjson"), "lines.JsonLines"),
    "json": ((".json",), "json_document.JsonDocument"),
    "yaml": ((".yaml", ".yml"), "yaml_document.YamlDocument"),
    "csv": ((".csv",), "delimited.Csv"),
    "tsv": ((".tsv",), "delimited.Tsv"),
    "text": ((".txt",), "lines.PromptLines"),
    "xlsx": ((".xlsx", ".xlsm"), "workbook.Workbook"),
    "parquet": ((".parquet",), "arrow.Parquet"),
    "arrow": ((".arrow",), "arrow.ArrowStream"),
    "webdataset": ((".tar",), "tar.Shard"),
}
SUFFIXES = {suffix: kind for kind, (suffixes, _) in _FORMATS.items() for suffix in suffixes}
FORMAT_NAMES = (*_FORMATS, "files")
BINARY_FORMATS = ("xlsx", "parquet", "arrow", "webdataset")
SNIFFED_LINES = 20
SNIFFED_CHARS = 1 << 16
# A CSV writer's marks: an index with no name, quoted cells side by side, or a quote doubled inside a cell.
_WRITTEN_ROW = re.compile(r'("")?[,;|]|"[^"]*"[,;|]["\d]|(.*?[,;|])??"[^"]++""')
_NAME = re.compile(r"([\w.-]+( [\w.-]+){,2})?", re.ASCII)  # Of a column: up to three words.


def _suffix(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz"))[1]


def format_of(name: str) -> str | None:
    return SUFFIXES.get(_suffix(name))


def likely_suffix(name: str) -> str | None:
    """The known suffix that this name's may be a slip for."""
    suffix = _suffix(name)
    swapped = [known for known in SUFFIXES if sorted(known) == sorted(suffix)]
    return next(iter(swapped or difflib.get_close_matches(suffix, SUFFIXES, 1, 0.8)), None)


def table_class(kind: str) -> type[Table]:
    module, _, name = _FORMATS[kind][1].partition(".")
    return getattr(import_module(f"jobs.reader.formats.{module}"), name)


def choose_format(file: File, data: DataSettings) -> str:
    kind = "webdataset" if data.format == "files" else data.format or format_of(file.name)
    if kind is None:
        likely = likely_suffix(file.name)
        raise SettingsError(
            f"The name {file.name} does not tell a format that can be read. "
            + (f"If it is a {likely} file, set data.format={SUFFIXES[likely]}. " if likely else "")
            + f"The formats are: {', '.join(FORMAT_NAMES)}."
        )
    if kind in BINARY_FORMATS:
        if is_gzipped(file.name):
            raise SettingsError(f"{file.name} cannot be read while it is compressed. Run gunzip on it first.")
        return kind
    with unreadable_as_settings_error(file.location), open_text(file, data.encoding) as text:
        start = text.read(SNIFFED_CHARS)
    if start.count("\0", 0, 100) > 4 or start.startswith(("PK\3\4", "\x1f\udc8b")):
        raise SettingsError(
            f"{file.name} is not {data.encoding} text: it is a binary file, UTF-32, or UTF-16 with no "
            f"byte-order mark. {ENCODING_ADVICE}."
        )
    if data.format is None and kind == "text":
        return _what_txt_holds(file, data)
    if data.format is None and kind in ("json", "jsonl"):
        return _what_json_holds(file, data, kind, start)
    return kind


def first_lines(file: File, encoding: str, count: int) -> list[str]:
    with unreadable_as_settings_error(file.location), open_text(file, encoding) as text:
        return list(islice(filter(str.strip, iter(lambda: read_line(text, file.name), "")), count))


def _is_object(line: str) -> bool:
    return line.lstrip().startswith("{") and parse_json(line.strip(), "", "").error is None


def _what_txt_holds(file: File, data: DataSettings) -> str:
    """A table that is only named .txt must not run with its ids and answers inside the prompts."""
    lines = [line for line in first_lines(file, data.encoding, SNIFFED_LINES) if not opens_like_comment(line)]
    if not lines:
        return "text"
    is_mostly_json = 2 * sum(map(_is_object, lines)) > len(lines)
    if is_mostly_json != _is_object(lines[0]):
        raise SettingsError(
            f"Some lines of {file.name} are JSON objects, and some are not. Set data.format=jsonl, or "
            "data.format=text if each whole line is a prompt."
        )
    if is_mostly_json:
        return "jsonl"
    if re.match(r'\s*\[\s*("[^"]*"\s*,|\{\s*")', "".join(lines)):
        return "json"
    is_tabbed = 2 * sum("\t" in line.strip() for line in lines) > len(lines)
    table = "tsv" if is_tabbed else "csv"
    rows = [re.split("[,;|\t]", line.strip().replace('"', "")) for line in lines]
    if data.header_line is not None or set(named_columns(data)) - {"prompt", "0"}:
        return table
    # The first line decides, so that the lines of a list never turn into a title when it grows.
    if _is_header(rows[0]) or (is_tabbed and "\t" in lines[0]) or all(map(_has_picture, rows)):
        return table
    has_cells = is_tabbed or "\t" in lines[0].strip() or _has_picture(rows[0])
    if has_cells or _may_be_table([line[:1000] for line in lines]):
        raise SettingsError(
            f"{file.name} could be a table or a list of prompts. It begins:\n"
            + "".join(f"  {storable(line.strip()[:100])}\n" for line in lines[:MARGIN_ROWS])
            + f"Set data.format={table} if it has a header, or data.format=text if each line is a prompt."
        )
    return "text"


def _is_header(row: list[str]) -> bool:
    known, are_words = sum(map(is_known, row)), all(map(str.isidentifier, filter(None, row)))
    return known > 1 or (known == 1 and are_words and (len(row) > 1 or is_prompt_name(row[0])))


def _has_picture(row: list[str]) -> bool:
    return len(row) > 1 and any(map(is_picture_name, row))


def _may_be_table(lines: list[str]) -> bool:
    """Whether a CSV writer has left its marks, or a line near the top could name the columns below it."""
    if any(map(_WRITTEN_ROW.match, lines)):
        return True
    for mark in DELIMITERS.values():
        rows = list(csv.reader(lines, delimiter=mark))
        for position, row in enumerate(rows[: MARGIN_ROWS + 1]):
            is_even = {len(below) for below in rows[position + 1 :]} == {len(row)}
            is_cut = len(row) > 1 or (position == 0 and any(line[0] == '"' for line in lines[1:]))
            if all(map(_NAME.fullmatch, row)) and (any(map(is_known, row)) or (is_even and is_cut)):
                return True
    return False


def _what_json_holds(file: File, data: DataSettings, named: str, start: str) -> str:
    """Each of .json and .jsonl is often given to the other."""
    if start.lstrip().startswith("["):
        lines = first_lines(file, data.encoding, 2) if named == "jsonl" else []
        return "jsonl" if len(lines) == 2 and lines[0].rstrip().endswith("]") else "json"
    if named == "jsonl":
        return "json" if re.match(r'\s*\{\s*[\r\n]\s*"', start) else "jsonl"
    # Only the start is looked at, since a whole document may be on one line.
    first, newline, rest = start.lstrip().partition("\n")
    return "jsonl" if newline and rest.strip() and _is_object(first.strip()) else "json"
