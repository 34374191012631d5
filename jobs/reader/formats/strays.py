"""Lines among a table's rows that are not rows: comments, later headers, footers and pieces of a cut row.

Each fails where it stands. A run knows its rows by number and its input by its bytes, so a rule that skipped
or joined lines would make a run begun without that rule resume on other rows. Where in doubt, a line runs.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

from jobs.reader.columns import ID_NAMES, is_prompt_name, normalise

MARGIN_ROWS = 3  # The most that a title or a footer takes up, where its width does not give it away.

COMMENT = "comment line: a table has no comments. Remove it or, if it is a row, give it cells like the others"
LATER_HEADER = "repeated header: the rows below it were read in its order of columns. Remove it"
FOOTER = "malformed line: it looks like a footer. Remove it, or give it cells like the rows above"
CUT = (
    "unquoted line break: this line and the one beside it may be one row. Put that prompt in quotes or, "
    "if they are two rows, give each all its delimiters"
)

_COMMENT = re.compile(r"#+(?: .*)?")
_SERIAL = re.compile(r"\s*[!-~]*\d\s*")  # As in 7, p007 or cats/12.
_SUMMARY = re.compile(
    r"((grand |sub)?totals?|gesamt|summe|合计|总计|合計)( rows| prompts)?[:\s]+[^\w\s]?\d[\d\W]*"
    r"|(total:? )?\d+ (rows|prompts)|exported on .*\d.*",
    re.IGNORECASE,
)

GridRow = tuple[int, list[str]]  # The line where it starts, and its cells.


class Quoted(list[str]):
    """Cells of which one was in quotes, so their line was written as a row."""


@dataclass(frozen=True)
class BadRow:
    text: str
    error: str


Entry = tuple[int, list[str] | BadRow]


def is_set_apart(above: GridRow, row: GridRow) -> bool:
    return row[0] > above[0] + 1 + "".join(above[1]).count("\n")


@dataclass
class Strays:
    header: list[str]  # As written, or empty cells where there is none.
    texts: Collection[int]  # The columns that prompts come from.
    body: Callable[[], Iterator[Entry]]  # The rows below the header.

    def marked(self) -> Iterator[Entry]:
        if len(self.header) == 1:  # Here a comment, or a repeat of the header, may be a prompt.
            return self._marking_summary(self.body())
        return self._marking_comments(self._marking_summary(self._marking_layout()))

    def _marking_layout(self) -> Iterator[Entry]:
        rows = self._in_header_order()
        return _marking_footer(self._marking_cuts(rows) if min(self.texts, default=0) else rows)

    def _in_header_order(self) -> Iterator[Entry]:
        """Joining exports end to end repeats the header, and any byte-order mark before it."""
        first, *others = self.header
        repeats = [[start, *others] for start in (first, f"\ufeff{first}", f'\ufeff"{first}"')]
        cases = (str, str.lower, str.upper, str.title)
        names = {case(name) for name in self.header if name.strip() for case in cases}
        order: list[int] = []  # Where each column is, below a later header.
        for row in self.body():
            line, cells = row
            if isinstance(cells, BadRow):
                yield row
            elif cells in repeats:
                order = []
            elif not names.isdisjoint(cells) and (later := self._order_in(cells)):
                order = later
                yield _failed(line, cells, LATER_HEADER)
            elif order:
                ordered = [cells[at] if 0 <= at < len(cells) else "" for at in order]
                yield line, type(cells)(ordered + cells[max(order) + 1 :])
            else:
                yield row

    def _order_in(self, cells: list[str]) -> list[int]:
        """Where each column is, if this is a header too: mostly their names, the prompt's included."""
        ours = [normalise(name) for name in self.header]
        theirs = {normalise(cell.lstrip('\ufeff"').rstrip('"')): at for at, cell in enumerate(cells)}
        shared = (theirs.keys() & ours) - {""}
        needed = {ours[at] for at in self.texts} or set(ours) - {""}
        if len(shared) < 2 or 2 * len(shared) <= len(theirs) or not needed <= shared:
            return []
        # Words such as "input" and "output" may well be a row.
        if not any(is_prompt_name(name) or name in ID_NAMES for name in shared):
            return []
        # A column that it lacks stays empty, and one that it adds makes a surplus cell.
        known = [theirs.pop(name, -1) for name in ours]
        return known + sorted(set(range(len(cells))).difference(known))

    def _marking_cuts(self, rows: Iterator[Entry]) -> Iterator[Entry]:
        above = next(rows, None)
        if above is None:
            return
        width, was_cut = len(self.header), False
        for row in rows:
            is_cut = type(row[1]) is list and len(row[1]) < width and self._is_cut(above, row, was_cut)
            yield _failed(*above, CUT) if was_cut or is_cut else above
            above, was_cut = row, is_cut
        yield _failed(*above, CUT) if was_cut else above

    def _is_cut(self, above: Entry, below: Entry, was_cut: bool) -> bool:
        """Whether `below` has text where rows have a number, and the cells that a line break would leave."""
        (line, first), (next_line, second) = above, below
        if type(first) is not list or type(second) is not list or next_line > line + 1:
            return False
        start, width = second[0].strip(), len(self.header)
        if not start or start[0] == "#" or _SERIAL.fullmatch(start) or _is_summary(second):
            return False
        if len(second) == 1 and not start[0].islower():  # A heading, which leaves the row above it whole.
            return False
        if len(first) == 1:
            return was_cut and any(len(second) in (1, width - at) for at in self.texts)
        fits = any(len(first) == at + 1 and len(second) in (1, width - at) for at in self.texts)
        return fits and bool(_SERIAL.fullmatch(first[0])) and self._is_numbered

    @cached_property
    def _is_numbered(self) -> bool:
        """It takes a pass, which a tidy file is spared."""
        return all(
            _SERIAL.fullmatch(cells[0]) or _is_summary(cells)
            for _, cells in self._in_header_order()
            if isinstance(cells, list) and len(cells) == len(self.header)
        )

    def _marking_summary(self, rows: Iterator[Entry]) -> Iterator[Entry]:
        """Fail a last line such as `Total,12`, if it is in the id column or follows the only empty row."""
        last = next(rows, None)
        if last is None:
            return
        for row in rows:
            yield last
            last = row
        is_summary = type(last[1]) is list and _is_summary(last[1])
        if is_summary and (normalise(self.header[0]) in ID_NAMES or self._first_gap() == last[0]):
            last = _failed(*last, FOOTER)
        yield last

    def _first_gap(self) -> int | None:
        rows = ((line, cells if isinstance(cells, list) else []) for line, cells in self.body())
        return next((row[0] for above, row in pairwise(rows) if is_set_apart(above, row)), None)

    def _marking_comments(self, rows: Iterator[Entry]) -> Iterator[Entry]:
        for row in rows:
            is_comment = self._may_be_comment(row[1]) and not self._has_rows_like_comments
            yield _failed(*row, COMMENT) if is_comment else row

    def _may_be_comment(self, cells: list[str] | BadRow) -> bool:
        return type(cells) is list and len(cells) < len(self.header) and bool(_COMMENT.fullmatch(cells[0]))

    @cached_property
    def _has_rows_like_comments(self) -> bool:
        """Whether other rows leave off cells too, or start with a hash. This takes a pass as well."""
        return any(
            len(cells) < len(self.header) or _COMMENT.fullmatch(cells[0])
            for _, cells in self._marking_layout()
            if isinstance(cells, list) and not self._may_be_comment(cells)
        )


def _marking_footer(rows: Iterator[Entry]) -> Iterator[Entry]:
    """Fail the last few rows if they alone fill only the first cell, and are short or set apart."""
    above: GridRow | None = None
    held: list[GridRow] = []
    for line, cells in rows:
        if not held and (isinstance(cells, BadRow) or any(cells[1:])):
            above = above if isinstance(cells, BadRow) else (line, cells)
            yield line, cells
        elif above and type(cells) is list and not any(cells[1:]) and len(held) < MARGIN_ROWS:
            held.append((line, cells))
        else:  # Such rows are usual in this file.
            yield from chain(held, [(line, cells)], rows)
            return
    if above and held and (len(held[0][1]) < len(above[1]) or is_set_apart(above, held[0])):
        yield from ((line, BadRow(cells[0], FOOTER)) for line, cells in held)
    else:
        yield from held


def _failed(line: int, cells: list[str] | BadRow, error: str) -> Entry:
    return line, cells if isinstance(cells, BadRow) else BadRow(",".join(cells), error)


def _is_summary(cells: list[str]) -> bool:
    return bool(_SUMMARY.fullmatch(" ".join(cells).strip()))
