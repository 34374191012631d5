"""The rows below a header, in a CSV or a workbook, and the doubts that they raise."""

import re
from collections import deque
from collections.abc import Iterable
from json.encoder import encode_basestring

from jobs.reader.columns import normalise, prompt_positions
from jobs.reader.doubts import COMMENTS, LATER_HEADERS, RAGGED, Doubts, footer_question, opens_like_comment
from jobs.reader.formats.header import MARGIN_ROWS, filled, is_number
from jobs.reader.formats.table import Record, Table, bad_record, to_json

LATER_HEADER = "repeated header: the rows below it were read in its order of columns"
_TOTAL = re.compile(
    r"((grand |sub)?totals?|sum|gesamt|summe|合计|总计|合計)( rows| prompts)?[:\s]+[^\w\s]?\d[\d\W]*"
    r"|(total:? )?\d+ (rows|prompts)|exported on .*\d.*",
    re.IGNORECASE,
)

# Its line, its cells or else why it has none, and the line as written. A workbook's rows are not written.
Entry = tuple[int, list[str] | str, str]


class Grid:
    def __init__(self, table: Table, unit: str) -> None:
        self._table, self._data, self._unit = table, table.data, unit
        self._names: list[str] = table.layout["header"]
        self._line: int = table.layout["header_line"]
        self._cells: list[str] = table.layout["header_cells"]
        self.prompts = sorted(prompt_positions(self._names, self._data))
        self._unnamed = [
            name for name, cell in zip(self._names, self._cells, strict=True) if not cell.strip()
        ]
        # Filling this in takes a third of the time that encoding a row's fields does.
        self._source = (
            "{" + ", ".join(to_json(name).replace("%", "%%") + ": %s" for name in self._names) + "}"
        )
        cased = {
            case(cell) for cell in filled(self._cells) for case in (str, str.lower, str.upper, str.title)
        }
        self._header_words = {
            form.format(cell) for cell in cased for form in ("{}", "\ufeff{}", '\ufeff"{}"')
        }
        self.start()

    def start(self, order: list[int] | None = None) -> None:
        """Begin a pass, or a block that lies below a later header with its columns in this `order`."""
        self.order = order
        self._shapes: dict[tuple[int, int], Entry] = {}  # The first row of each width and filled width.
        self._last: deque[Entry] = deque(maxlen=(self._data.footer_rows or MARGIN_ROWS) + 1)
        self._first_gap: int | None = None

    def sift(self, lines: Iterable[Entry], doubts: Doubts) -> list[Entry]:
        """Those that are rows."""
        rows: list[Entry] = []
        width, shapes, words, data = len(self._names), self._shapes, self._header_words, self._data
        for row in lines:
            line, cells, text = row
            if line <= self._line:
                continue
            if isinstance(cells, str):
                rows.append(row)
            elif not (cells and (cells[0].strip() or "".join(cells).strip())):
                if self._first_gap is None and (rows or self._last):
                    self._first_gap = line
            elif text[:1] in "#/ \t" and opens_like_comment(text):
                if data.comments == "keep":
                    rows.append(self._in_order(row))
                elif data.comments is None:
                    doubts.note(COMMENTS, line, text)
            elif not words.isdisjoint(cells) and data.later_headers != "keep" and self._is_header(cells):
                rows += self._follow_header(line, cells, text, doubts)
            elif self.order:
                rows.append(self._in_order(row))
            else:
                if len(cells) != width or (width, width) not in shapes:
                    shapes.setdefault((len(cells), _extent(cells)), row)
                rows.append(row)
        self._last += rows[-(self._last.maxlen or 0) :]
        return rows

    def finish(self, doubts: Doubts, counts: list[int]) -> None:
        """Take the footer off the blocks' `counts`, and note the doubts that only all rows together show."""
        given = self._data.footer_rows
        footer = self._likely_footer() if given is None else list(self._last)[-given:] if given else []
        end = footer[0][0] if footer else None
        if end:
            doubts.forget_from(end)
        if self._data.ragged is None:
            for line, _, text in self._ragged_rows(end):
                doubts.note(RAGGED, line, text)
        if given is None:
            for line, cells, text in footer:
                doubts.note(footer_question(len(footer)), line, text or ", ".join(filled(cells)))
        left = len(footer)
        for block in reversed(range(len(counts))):
            counts[block], left = max(counts[block] - left, 0), max(left - counts[block], 0)

    def parse(self, entry: Entry) -> Record:
        line, cells, text = entry
        place, width = f"{self._table.name} {self._unit} {line}", len(self._names)
        if isinstance(cells, str):
            return bad_record(text, place, cells)
        if len(cells) > width and "".join(cells[width:]).strip():
            error = f"malformed line: {len(cells)} cells for {width} columns, so one may need quotes"
            return bad_record(to_json(cells), place, error)
        fields = dict(zip(self._names, cells))  # noqa: B905  A keyword makes the call twice as slow.
        if self._line:
            for name in self._unnamed:
                if fields.get(name) == "":
                    del fields[name]
        is_whole = len(fields) == len(cells) == width
        source = self._source % tuple(map(encode_basestring, cells)) if is_whole else to_json(fields)
        return Record(fields, source, place, self._table.folder)

    def _is_header(self, cells: list[str]) -> bool:
        """Whether it is mostly the header's names, the prompt's among them, and has no number."""
        ours, theirs = _normalised(self._cells), _normalised(cells)
        shared = {*ours} & {*theirs} - {""}
        needed = {ours[position] for position in self.prompts} or {*ours} - {""}
        is_mostly = needed <= shared and 2 * len(shared) > len(filled(cells))
        return is_mostly and not any(is_number(cell) for cell in {*theirs} - shared)

    def _follow_header(self, line: int, cells: list[str], text: str, doubts: Doubts) -> list[Entry]:
        """An exact repeat takes no row number. Any other keeps its own, and sets the order of columns."""
        if self._data.later_headers is None:
            doubts.note(LATER_HEADERS, line, text or ", ".join(filled(cells)))
        if [cells[0].lstrip("\ufeff").strip('"'), *cells[1:]] == self._cells:
            self.order = None
            return []
        theirs = {name: position for position, name in enumerate(_normalised(cells))}
        known = [theirs.pop(name, -1) for name in _normalised(self._cells)]
        self.order = known + sorted(set(range(len(cells))).difference(known))
        return [(line, LATER_HEADER, ",".join(cells))]

    def _in_order(self, row: Entry) -> Entry:
        """A column that the later header lacks stays empty, and one that it adds makes a surplus cell."""
        line, cells, text = row
        if not self.order:
            return row
        ordered = [cells[position] if 0 <= position < len(cells) else "" for position in self.order]
        moved = line, [*ordered, *cells[max(self.order) + 1 :]], text
        missing = max(max(self.order) + 1 - len(cells), 0)
        self._shapes.setdefault((len(moved[1]) - missing, _extent(moved[1])), moved)
        return moved

    def _ragged_rows(self, end: int | None) -> list[Entry]:
        """Empty cells at the end of a line decide nothing, whether they are there or not."""
        shapes = {shape: row for shape, row in self._shapes.items() if end is None or row[0] < end}
        fullest = max((extent for _, extent in shapes), default=0)
        needed = max([min(fullest, len(self._names)), *(position + 1 for position in self.prompts)])
        is_even = all(length >= needed and extent <= len(self._names) for length, extent in shapes)
        by_length = {length: row for (length, _), row in sorted(shapes.items())}
        return [] if is_even else [by_length.pop(max(by_length)), *by_length.values()]

    def _likely_footer(self) -> list[Entry]:
        """A last line such as `Total,12`, or a few lone cells after the table's only empty row."""
        rows = [row for row in self._last if isinstance(row[1], list)]
        apart = [row for row in rows if self._first_gap and row[0] > self._first_gap]
        if apart and len(apart) < len(rows):
            are_notes = all(len(filled(row[1])) == 1 for row in apart) and len(filled(rows[0][1])) > 1
            if are_notes or any(map(_is_total, apart)):
                return apart
        return rows[-1:] if len(rows) > 1 and rows[-1] is self._last[-1] and _is_total(rows[-1]) else []


def _extent(cells: list[str] | str) -> int:
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _normalised(cells: list[str]) -> list[str]:
    """Joining exports end to end leaves a byte-order mark before each header."""
    return [normalise(cell.lstrip("\ufeff").strip('"')) for cell in cells]


def _is_total(row: Entry) -> bool:
    text = " ".join(row[1]).strip()
    return len(text) < 1000 and bool(_TOTAL.fullmatch(text))
