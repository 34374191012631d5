"""CSV and TSV. Every cell stays text, and a stray quote costs one row."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from jobs.reader.formats.grid import TOP_ROWS, GridTable, recognise_header
from jobs.reader.formats.strays import BadRow, Entry, GridRow, Quoted
from jobs.reader.formats.text import TOO_LONG, read_lines
from jobs.reader.limits import MAX_LINE_CHARS, MAX_RECORD_LINES
from jobs.reader.settings import DataSettings

DELIMITERS = ",;\t|"
WHOLE_LINE = "\ud800"  # A delimiter that decoding never yields.
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')

_TSV_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t\r\n]*+)'
_QUOTED_TSV_ROW = re.compile(rf"{_TSV_CELL}(?:\t{_TSV_CELL})*+[\r\n]*")

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False  # A space follows each delimiter, as people type it.


class Delimited(GridTable):
    def __init__(self, path: Path, data: DataSettings, usual: str) -> None:
        self.encoding = data.encoding
        start = list(islice(read_lines(path, self.encoding), (data.header_line or 0) + 10 * TOP_ROWS))
        dialect = Dialect(_choose_delimiter(start, data, usual))
        tabs = dialect.delimiter == "\t"
        if tabs:
            dialect = replace(dialect, quoted=_is_validly_quoted(read_lines(path, self.encoding)))
        elif _is_spaced(_top(start, dialect, data), data):
            dialect = replace(dialect, spaced=True)
        super().__init__(path, data, _top(start, dialect, data))
        # With nothing to separate, a comma belongs to the prompt.
        self.dialect = Dialect(WHOLE_LINE) if len(self.header) == 1 and not tabs else dialect

    def rows(self) -> Iterator[Entry]:
        return _split_rows(read_lines(self.path, self.encoding), self.dialect)


def _split_rows(lines: Iterator[str], dialect: Dialect) -> Iterator[Entry]:
    feed, delimiter = _Feed(lines), dialect.delimiter
    reader = csv.reader(feed, delimiter=delimiter, skipinitialspace=dialect.spaced, strict=True)
    blank = f"{delimiter} \t\r\n\xa0\u3000"
    opening = re.compile(rf'(^|{re.escape(delimiter)}) *"')
    for number, line in feed.starts():
        if len(line) > MAX_LINE_CHARS:
            yield number, BadRow(line, TOO_LONG)
        elif not dialect.spaced and (not dialect.quoted or '"' not in line):
            if line.strip(blank):
                yield number, line.rstrip("\r\n").split(delimiter)
        else:
            try:
                feed.begin(line)
                cells = next(reader)
            except csv.Error:
                feed.give_back()
                yield number, BadRow(line, "malformed line: a quote is left open, or text follows its end")
            else:
                if "".join(cells).strip():
                    yield number, Quoted(cells) if opening.search(line) else cells


class _Feed:
    """Hands `csv` the lines of one row, and takes back those that an unclosed quote swallowed."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._returned: list[str] = []  # The next one last.
        self._number = self._size = 0
        self._first: str | None = None
        self._continued: list[str] = []

    def starts(self) -> Iterator[tuple[int, str]]:
        for line in self._lines:
            self._number += 1
            yield self._number, line
            while self._returned:
                self._number += 1
                yield self._number, self._returned.pop()

    def begin(self, line: str) -> None:
        self._first, self._continued, self._size = line, [], len(line)

    def give_back(self) -> None:
        self._returned += reversed(self._continued)
        self._number -= len(self._continued)

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if (line := self._first) is not None:
            self._first = None
            return line
        if len(self._continued) >= MAX_RECORD_LINES or self._size > MAX_LINE_CHARS:
            raise csv.Error
        line = self._returned.pop() if self._returned else next(self._lines)
        self._continued.append(line)
        self._number += 1
        self._size += len(line)
        return line


def _is_validly_quoted(lines: Iterator[str]) -> bool:
    """Whether every quote in a TSV is one that a CSV writer would have put there."""
    for line in lines:
        if '"' in line:
            row, quotes = [line], line.count('"')
            while quotes % 2 and len(row) <= MAX_RECORD_LINES and (more := next(lines, "")):
                row.append(more)
                quotes += more.count('"')
            if not _QUOTED_TSV_ROW.fullmatch("".join(row)):
                return False
    return True


def _is_spaced(top: list[GridRow], data: DataSettings) -> bool:
    _, cells = recognise_header(top, data) or (0, [])
    return len(cells) > 1 and all(cell == f" {cell.strip()}" for cell in cells[1:])


def _top(start: list[str], dialect: Dialect, data: DataSettings) -> list[GridRow]:
    if start and EXCEL_HINT.fullmatch(start[0]):
        start = ["\n", *start[1:]]
    rows = ((line, cells) for line, cells in _split_rows(iter(start), dialect) if isinstance(cells, list))
    return list(islice(rows, (data.header_line or 0) + TOP_ROWS))


def _choose_delimiter(start: list[str], data: DataSettings, usual: str) -> str:
    """The one that shows a header, or else cuts every row alike. The file name's usual one wins ties."""
    if start and (hint := EXCEL_HINT.fullmatch(start[0])):
        return hint[1]

    def merit(delimiter: str) -> tuple[bool, int, bool]:
        top = _top(start, Dialect(delimiter), data)
        header = recognise_header(top, data)
        widths = {len(cells) for _, cells in top}
        if header:
            return True, len(header[1]), False
        return False, 0, delimiter == usual == "\t" or (len(widths) == 1 and widths != {1})

    # Those that do not occur all leave the lines whole, so the first stands for them all.
    candidates = dict.fromkeys(usual + DELIMITERS)
    absent = [delimiter for delimiter in candidates if not any(delimiter in line for line in start)]
    return max((delimiter for delimiter in candidates if delimiter not in absent[1:]), key=merit)
