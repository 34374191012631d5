"""CSV and TSV. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import TextIO

from jobs.reader.columns import is_known
from jobs.reader.doubts import QUOTES, Doubts
from jobs.reader.formats.grid import Entry, Grid
from jobs.reader.formats.header import (
    TOP_ROWS,
    Line,
    filled_rows,
    find_header,
    is_by_number,
    is_plainly_header,
    is_plural,
    table_layout,
    uncertain_header,
)
from jobs.reader.formats.table import Details, Record, unreadable_as_settings_error
from jobs.reader.formats.text import Block, Mark, TextTable, read_line, read_whole_lines, split_lines
from jobs.reader.limits import MAX_LINE_CHARS, MAX_RECORD_LINES
from jobs.reader.settings import DELIMITERS
from prompt_utils.errors import SettingsError

BAD_QUOTE = "malformed line: a quote is left open, or text follows its end"
WHOLE_LINE = "\ud800"  # A delimiter that decoding never yields.
TOP_CHARS = 4_000_000
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')

# The first line of a row as a CSV writer makes it. Its last cell may go on in the next line.
_QUOTED_TSV_LINE = re.compile(
    r'(?:(?:"(?:[^"]++|"")*+"|[^"\t]*+)\t)*+(?:"(?:[^"]++|"")*+(?:"[\r\n]*)?|[^"]*+)'
)

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    spaced: bool = False  # A space follows each delimiter, as people type it.

    def has_bare_quote(self, line: str) -> bool:
        """Many TSVs are written with no quoting at all. A quote that no writer would put there shows it."""
        return self.delimiter == "\t" and '"' in line and not _QUOTED_TSV_LINE.fullmatch(line)

    def rows(self, lines: list[str], first: int, more: Iterator[str]) -> Iterator[Entry]:
        """A row that runs past the end of `lines` adds to them from `more`."""
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        split = partial(csv.reader, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True)
        checks_quotes, at = self.quoted and self.delimiter == "\t", 0
        while at < len(lines):
            start, reader = at, split(_going_on(lines, at, more), quoting=quoting)  # type: ignore[arg-type]
            try:
                while at < len(lines) and not (checks_quotes and self.has_bare_quote(lines[at])):
                    yield first + at, next(reader), lines[at]
                    at = start + reader.line_num
                if at < len(lines):
                    yield first + at, lines[at].rstrip("\r\n").split("\t"), lines[at]
            except csv.Error:
                yield first + at, BAD_QUOTE, lines[at]
            at += 1


def _going_on(lines: list[str], at: int, more: Iterator[str]) -> Iterator[str]:
    yield from map(lines.__getitem__, range(at, len(lines)))
    for line in more:
        lines.append(line)
        yield line


class Csv(TextTable):
    is_sheet = True
    usual_delimiter = ","

    def find_layout(self) -> Details:
        with unreadable_as_settings_error(self.file.location), self.open() as text:
            count = (self.data.header_line or 0) + 10 * TOP_ROWS
            start = list(islice(self._lines(text, TOP_CHARS), count))
        if hint := start and EXCEL_HINT.fullmatch(start[0]):
            start[0] = "\n"
        given = DELIMITERS.get(self.data.delimiter or "") or (hint and hint[1])
        dialect = Dialect(given or self._choose_delimiter(start), self.data.quotes != "literal")
        _, cells = find_header(_top(start, dialect), self.data) or (0, [])
        if dialect.delimiter != "\t" and cells[1:] and all(cell == f" {cell.strip()}" for cell in cells[1:]):
            dialect = replace(dialect, spaced=True)
        layout = table_layout(self.name, "line", _top(start, dialect), self.data)
        if len(layout["header"]) == 1 and dialect.delimiter != "\t":  # Then a comma belongs to the prompt.
            dialect = replace(dialect, delimiter=WHOLE_LINE)
        return layout | {"dialect": asdict(dialect), "has_hint": bool(hint)}

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect(**self.layout["dialect"])

    @cached_property
    def _grid(self) -> Grid:
        return Grid(self, "line")

    def cut(self, text: TextIO, doubts: Doubts) -> Iterator[Block]:
        self._grid.start()
        quotes: dict[bool, tuple[int, str]] = {}  # The first line with a bare quote, and with a quoted cell.
        position, offset, line = text.tell(), 0, 1
        while lines := split_lines(read_whole_lines(text, self.name)):
            mark = Mark(position, 0, offset, line, self._grid.order)
            more = islice(self._lines(text, MAX_LINE_CHARS), MAX_RECORD_LINES)
            rows = self._rows(lines, line, more, doubts)
            if self.data.quotes is None:
                self._check_quotes(rows, quotes, doubts)
            yield Block(mark, piece := "".join(lines), rows)
            position, offset, line = text.tell(), offset + len(piece), line + len(lines)
        for noted in quotes.values() if len(quotes) == 2 else ():
            doubts.note(QUOTES, *noted)

    def split(self, text: str, mark: Mark) -> list[Entry]:
        self._grid.start(mark.state)
        return self._rows(split_lines(text), mark.line, iter(()), Doubts(self.name))

    def finish(self, doubts: Doubts, counts: list[int]) -> None:
        self._grid.finish(doubts, counts)

    def parse(self, entry: Entry) -> Record:
        line, cells, text = entry
        if self.data.ragged == "rest" and self._grid.prompts and isinstance(cells, list):
            at, delimiter = self._grid.prompts[-1], self._dialect.delimiter + " " * self._dialect.spaced
            rest = delimiter.join(cells[at:]).rstrip(delimiter)
            entry = line, [*cells[:at], rest][: len(cells)], text
        return self._grid.parse(entry)

    def _rows(self, lines: list[str], first: int, more: Iterator[str], doubts: Doubts) -> list[Entry]:
        rows = self._dialect.rows(lines, first, more)
        return self._grid.sift(islice(rows, first == 1 and self.layout["has_hint"], None), doubts)

    def _check_quotes(self, rows: list[Entry], quotes: dict[bool, tuple[int, str]], doubts: Doubts) -> None:
        for line, cells, text in rows:
            if cells is BAD_QUOTE:
                doubts.note(QUOTES, line, text)
            elif self._dialect.delimiter == "\t" and '"' in text:
                quotes.setdefault(self._dialect.has_bare_quote(text), (line, text))

    def _lines(self, text: TextIO, chars: int) -> Iterator[str]:
        """The next lines, up to about so many characters."""
        while chars > 0 and (line := read_line(text, self.name)):
            chars -= len(line)
            yield line

    def _choose_delimiter(self, start: list[str]) -> str:
        """The one that shows a header, or else cuts every row alike. The usual one wins ties."""
        usual, text = self.usual_delimiter, "".join(start)
        others = [mark for mark in DELIMITERS.values() if mark != usual and mark in text]
        used = [usual, *others, WHOLE_LINE]
        tops = {mark: _top(start, Dialect(mark, self.data.quotes != "literal")) for mark in used}
        headers = {mark: header for mark, top in tops.items() if (header := find_header(top, self.data))}
        if headers:
            return self._with_first_header(headers, tops[usual])
        widths = {mark: [len(row.cells) for row in filled_rows(top, self.data)] for mark, top in tops.items()}
        cutting = [mark for mark in used if widths[mark] and widths[mark][0] > 1]
        even = [mark for mark in cutting if len(set(widths[mark])) == 1]
        if usual == "\t":
            return usual
        if len(even) > 1 and is_by_number(self.data):
            names = " or ".join(f"data.delimiter={name}" for name, mark in DELIMITERS.items() if mark in even)
            raise SettingsError(
                f"{self.name} has no header, and its rows can be cut in two ways. Set {names}."
            )
        return (even or cutting or [usual])[0]

    def _with_first_header(self, headers: dict[str, Line], usual: list[Line]) -> str:
        """A row of one cell may be a title, so it counts only if no delimiter finds a wider header."""
        wide = {mark: header for mark, header in headers.items() if len(header.cells) > 1} or headers
        ranks = {
            mark: (line, not any(map(is_known, cells)), -len(cells)) for mark, (line, cells) in wide.items()
        }
        best = min(ranks, key=ranks.__getitem__)
        if self.data.header_line is not None:
            return best
        for other in wide.values():
            if other.number != wide[best].number and len(other.cells) > 1 and is_plainly_header(other):
                raise uncertain_header(self.name, "line", [wide[best], other])
        # The usual delimiter may cut an even table, one of whose cells only looks like a header.
        first, is_even = usual[0], len({len(row.cells) for row in usual}) == 1
        is_title = best in "".join(first.cells) or (
            len(first.cells) == 1 and (" " in first.cells[0] or is_plural(first))
        )
        if (
            best not in (self.usual_delimiter, WHOLE_LINE)
            and wide[best].number > 1
            and is_even
            and not is_title
        ):
            raise uncertain_header(self.name, "line", [first, wide[best]])
        return best


class Tsv(Csv):
    usual_delimiter = "\t"


def _top(start: list[str], dialect: Dialect) -> list[Line]:
    rows = dialect.rows(start, 1, iter(()))
    return [Line(line, cells if isinstance(cells, list) else [text]) for line, cells, text in rows]
