"""Lines among a table's rows that are not rows: comments, later headers, footers and pieces of a cut row.

Each fails where it stands. A run knows its rows by number and its input by its bytes, so a rule that skipped
or joined lines would make a run begun without that rule resume on other rows.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from jobs.reader.columns import ID_NAMES, normalise

MARGIN_ROWS = 3  # The most that a title or a footer takes up, where its width does not give it away.

COMMENT = "comment line: a table has no comments. Remove it or, if it is a row, give it cells like the others"
LATER_HEADER = "repeated header: the rows below it were read in its order of columns. Remove it"
FOOTER = (
    "malformed line: it looks like a footer, or the rest of the row above. Remove it, or give it cells like "
    "the rows above"
)
CUT = (
    "unquoted line break: this line and the one beside it may be one row. Put that prompt in quotes or, "
    "if they are two rows, give each all its delimiters"
)

_COMMENT = re.compile(r"#+(?: .*)?")
_TOTAL = re.compile(r"((grand |sub)?totals?|gesamt|summe|合计|总计|合計):?( +[\d.,]+)?", re.IGNORECASE)
_NOTE = re.compile(
    r"(total|note|source)s?( \w+)?:|(exported|generated|created) (on|by)\b|(total )?\d+ (rows|prompts)$",
    re.IGNORECASE,
)

GridRow = tuple[int, list[str]]  # The line where it starts, and its cells.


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
        if len(self.header) == 1:  # Here any line may be a prompt.
            return self._marking_footer(self.body())
        return self._marking_cuts(self._marking_footer(self._in_header_order()))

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
            elif cells[0][:1] == "#" and self._is_comment(cells, order.index(0) if order else 0):
                yield _failed(line, cells, COMMENT)
            elif order:
                ordered = [cells[at] if 0 <= at < len(cells) else "" for at in order]
                yield line, ordered + cells[max(order) + 1 :]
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
        # A column that it lacks stays empty, and one that it adds makes a surplus cell.
        known = [theirs.pop(name, -1) for name in ours]
        return known + sorted(set(range(len(cells))).difference(known))

    def _is_comment(self, cells: list[str], column: int) -> bool:
        """It starts in `column`. A prompt may be "#sunset", or "# Title" in a whole row, and an id "#1"."""
        is_spaced = bool(_COMMENT.fullmatch(cells[0]))
        if column in self.texts or not self.texts:
            return is_spaced and (len(cells) == 1 or cells[1].startswith(" "))
        if not any(cells[1:]):
            return True
        is_id = column < len(self.header) and normalise(self.header[column]) in ID_NAMES
        return is_spaced and (is_id or _is_prose(cells)) and not self._has_hashes_throughout

    @cached_property
    def _has_hashes_throughout(self) -> bool:
        top = islice(self.body(), 100)
        return all(isinstance(cells, BadRow) or _COMMENT.fullmatch(cells[0]) for _, cells in top)

    def _marking_footer(self, rows: Iterator[Entry]) -> Iterator[Entry]:
        last = deque(islice(rows, MARGIN_ROWS + 1))
        for row in rows:
            yield last.popleft()
            last.append(row)
        tail = [(line, cells) for line, cells in last if isinstance(cells, list)]
        starts = (tail[at][0] for at in range(1, len(tail)) if self._is_footer(tail[at - 1], tail[at:]))
        start = next(starts, None)
        for line, cells in last:
            is_footer = start is not None and line >= start and isinstance(cells, list)
            yield _failed(line, cells, FOOTER) if is_footer else (line, cells)

    def _is_footer(self, above: GridRow, rows: Sequence[GridRow]) -> bool:
        first, is_apart = rows[0][1], is_set_apart(above, rows[0])
        if len(self.header) == 1:
            return is_apart and all(_is_labelled(cells) for _, cells in rows)
        if _is_prose(above[1]) and not is_apart:
            return False
        if not all(_is_prose(cells) or _is_labelled(cells) for _, cells in rows):
            return False
        if _is_labelled(first):
            return is_apart or _is_prose(first) or _is_total(first)
        if _is_prose(above[1]) or first[0].startswith("#"):
            return False
        return is_apart or (len(first) < len(above[1]) and not self._is_ragged)

    def _marking_cuts(self, rows: Iterator[Entry]) -> Iterator[Entry]:
        above = next(rows, None)
        if above is None:
            return
        width, was_cut = len(self.header), False
        was_short = isinstance(above[1], list) and len(above[1]) < width
        for row in rows:
            is_short = isinstance(row[1], list) and len(row[1]) < width
            is_cut = (was_short or is_short) and self._is_cut(above, row)
            yield _failed(*above, CUT) if was_cut or is_cut else above
            above, was_short, was_cut = row, is_short, is_cut
        yield _failed(*above, CUT) if was_cut else above

    def _is_cut(self, above: Entry, below: Entry) -> bool:
        """Whether the two lines have the cells that a line break in a prompt would leave."""
        (line, first), (next_line, second) = above, below
        if isinstance(first, BadRow) or isinstance(second, BadRow) or next_line > line + 1:
            return False
        if any(len(cells) == 1 and cells[0].startswith("#") for cells in (first, second)):
            return False
        width = len(self.header)
        fits = any(len(first) in (1, at + 1) and len(second) in (1, width - at) for at in self.texts)
        return fits and not self._is_ragged

    @cached_property
    def _is_ragged(self) -> bool:
        """Whether the file leaves off empty last cells. It takes a pass, which a tidy file is spared."""
        rows = short = at_end = 0
        least = max(self.texts, default=0) + 1
        for _, cells in self.body():
            if isinstance(cells, list) and not cells[0].startswith("#"):
                is_short = least <= len(cells) < len(self.header)
                rows, short, at_end = rows + 1, short + is_short, at_end + 1 if is_short else 0
        if short == at_end <= MARGIN_ROWS:  # A footer.
            return False
        return 3 * short > rows or short > max(2, rows // 10)


def _failed(line: int, cells: list[str] | BadRow, error: str) -> Entry:
    return line, cells if isinstance(cells, BadRow) else BadRow(",".join(cells), error)


def _is_prose(cells: list[str]) -> bool:
    """Whether it fills one cell, or is only cut at the commas of a sentence."""
    return all(cell[:1] in ("", " ") for cell in cells[1:])


def _is_total(cells: list[str]) -> bool:
    label, *figures = [cell.strip() for cell in cells if cell.strip()] or [""]
    return bool(_TOTAL.fullmatch(label)) and all(re.match(r"\W{,2}\d", figure) for figure in figures)


def _is_labelled(cells: list[str]) -> bool:
    return _is_total(cells) or bool(_NOTE.match(" ".join(cells).strip()))
