"""Chooses the table for one file, by its name and its first lines."""

import os
import re
from itertools import islice
from pathlib import Path

from jobs.reader.columns import is_known, is_prompt_name, named_columns
from jobs.reader.formats.delimited import Delimited
from jobs.reader.formats.json_document import JsonDocument
from jobs.reader.formats.json_lines import JsonLines, parse_json
from jobs.reader.formats.samples import Shard
from jobs.reader.formats.strays import MARGIN_ROWS
from jobs.reader.formats.table import Table
from jobs.reader.formats.text import ENCODING_ADVICE, TextLines, read_lines, read_text
from jobs.reader.images import is_picture_name
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".tar": "webdataset",
}
FORMAT_NAMES = (*dict.fromkeys(FORMATS.values()), "files")
SNIFFED_LINES = 20


def format_of(name: str) -> str | None:
    return FORMATS.get(os.path.splitext(name.lower().removesuffix(".gz"))[1])


def open_file(path: Path, data: DataSettings, takes_images: bool) -> Table:
    kind = data.format or format_of(path.name)
    if kind is None:
        raise SettingsError(
            f"The name {path.name} does not tell a format that can be read. Save it as one of "
            f"{', '.join(FORMATS)}, or set data.format to one of {', '.join(FORMAT_NAMES)}."
        )
    if kind in ("xlsx", "parquet", "arrow", "webdataset"):
        if path.suffix.lower() == ".gz":
            raise SettingsError(f"{path.name} cannot be read while it is compressed. Run gunzip on it first.")
        return _open_binary(path, kind, data, takes_images)

    start = next(read_text(path, data.encoding), "")[:100]
    if start.count("\0") > 4 or start.startswith(("PK\3\4", "\x1f\udc8b")):
        raise SettingsError(
            f"{path.name} is not {data.encoding} text: it is a binary file, UTF-32, or UTF-16 with no "
            f"byte-order mark. {ENCODING_ADVICE}."
        )
    if data.format is None and kind == "text":
        kind = _what_txt_holds(path, data)
    elif data.format is None and kind in ("json", "jsonl"):
        kind = _what_json_holds(path, data, kind, start)
    if kind in ("csv", "tsv"):
        return Delimited(path, data, "," if kind == "csv" else "\t")
    if kind == "json":
        return JsonDocument(path, data)
    return (JsonLines if kind == "jsonl" else TextLines)(path, data.encoding)


def _open_binary(path: Path, kind: str, data: DataSettings, takes_images: bool) -> Table:
    if kind == "webdataset":
        return Shard(path, data.encoding)
    if kind == "xlsx":
        from jobs.reader.formats.workbook import Workbook

        return Workbook(path, data)
    from jobs.reader.formats.arrow import ArrowStream, Parquet

    return Parquet(path, takes_images) if kind == "parquet" else ArrowStream(path)


def first_lines(path: Path, encoding: str, count: int) -> list[str]:
    return list(islice(filter(None, map(str.strip, read_lines(path, encoding))), count))


def _is_object(line: str) -> bool:
    return line.startswith("{") and parse_json(line, "", Path()).error is None


def _what_txt_holds(path: Path, data: DataSettings) -> str:
    """A table that is only named .txt must not run with its ids and answers inside the prompts."""
    lines = first_lines(path, data.encoding, SNIFFED_LINES)
    if 2 * sum("\t" in line for line in lines) > len(lines):
        return "tsv"
    if 2 * sum(map(_is_object, lines)) > len(lines):
        return "jsonl"
    if re.match(r'\[\s*("[^"]*"\s*,|\{\s*")', "".join(lines)):
        return "json"
    rows = [re.split("[,;|]", line.replace('"', "")) for line in lines]
    named = set(named_columns(data)) - {"prompt", "0"}
    return "csv" if named or data.header_line or (rows and _is_table(rows)) else "text"


def _is_table(rows: list[list[str]]) -> bool:
    """Whether it starts with a header, or has a column of pictures."""
    if any(any(map(is_prompt_name, row)) and all(map(str.isidentifier, row)) for row in rows[:MARGIN_ROWS]):
        return True
    first = rows[0]
    known = sum(map(is_known, first))
    if known > 1 or (known and len(first) > 1 and all(map(str.isidentifier, first))):
        return True
    return all(len(row) > 1 and any(map(is_picture_name, row)) for row in rows)


def _what_json_holds(path: Path, data: DataSettings, named: str, start: str) -> str:
    """Each of .json and .jsonl is often given to the other."""
    if start.lstrip().startswith("["):
        lines = first_lines(path, data.encoding, 2) if named == "jsonl" else []
        return "jsonl" if len(lines) == 2 and lines[0].endswith("]") else "json"
    if named == "jsonl":
        return "json" if re.match(r'\s*\{\s*[\r\n]\s*"', start) else "jsonl"
    # Only the start is looked at, since a whole document may be on one line.
    first, newline, rest = next(read_text(path, data.encoding), "").lstrip().partition("\n")
    return "jsonl" if newline and rest.strip() and _is_object(first.strip()) else "json"
