"""One sheet of an Excel workbook, with each cell as text."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any, BinaryIO

import openpyxl

from jobs.reader.digest import digest_of
from jobs.reader.doubts import Doubts
from jobs.reader.formats.grid import Entry, Grid
from jobs.reader.formats.header import TOP_ROWS, Line, filled, find_header, table_layout
from jobs.reader.formats.table import Batch, Details, Record, Scan, Table, unreadable_as_settings_error
from jobs.reader.limits import MAX_WORKBOOK_CELL_BYTES
from prompt_utils.errors import SettingsError

BATCH_ROWS = 1024
_PIECE_BYTES = 1 << 16
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")


class Workbook(Table):
    """It is compressed, so its rows are one block that is read from the top."""

    is_sheet = True

    def find_layout(self) -> Details:
        with unreadable_as_settings_error(self.file.location), self.file.open() as stream:
            self._require_small_cells(stream)
            sheets = {sheet.title: sheet for sheet in _load(stream).worksheets}
            tops = {title: self._top(sheet) for title, sheet in sheets.items()}
        if self.data.split is None:
            visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
            used = [title for title in visible if any(row.cells for row in tops[title])]
            titles = [title for title in used if find_header(tops[title], self.data)] or used or [*tops][:1]
        else:
            titles = [title for title in tops if title == self.data.split]
        if len(titles) != 1:
            raise SettingsError(f"Choose a sheet of {self.name} with data.split: {', '.join(tops)}.")
        layout = table_layout(self.name, "row", tops[titles[0]], self.data)
        return layout | {"sheet": titles[0], "notes": {"sheet": titles[0], **layout["notes"]}}

    def head(self) -> Iterator[Record]:
        with self.file.open() as stream:
            for rows in self._batches(stream, Doubts(self.name)):
                yield from map(self.parse, rows)

    def scan(self, previous: Details | None) -> Scan:
        doubts, counts, size = Doubts(self.name, "row"), [0], 0
        stream, version = self.file.open_for_pass()
        with stream:
            digest = digest_of(iter(partial(stream.read, _PIECE_BYTES), b""))
            for rows in self._batches(stream, doubts):
                counts[0] += len(rows)
                size += sum(len(cell) for _, cells, _ in rows for cell in cells)
        self._grid.finish(doubts, counts)
        doubts.ask()
        return Scan(size, digest, {"counts": counts, "version": version})

    def batches(self, details: Details, block: int) -> Iterator[Batch]:
        with self.file.open_version(details["version"]) as stream:
            for rows in self._batches(stream, Doubts(self.name)):
                self.file.require_version(details["version"])
                yield rows

    def parse(self, entry: Entry) -> Record:
        return self._grid.parse(entry)

    @cached_property
    def _grid(self) -> Grid:
        return Grid(self, "row")

    def _batches(self, stream: BinaryIO, doubts: Doubts) -> Iterator[list[Entry]]:
        # A sheet's cells cannot run into each other, so one beside the table is a note, not damage.
        width = len(self.layout["header"])
        self._grid.start()
        with unreadable_as_settings_error(self.file.location):
            lines = _lines(_load(stream)[self.layout["sheet"]])
            rows = ((line, (cells + [""] * width)[:width], "") for line, cells in lines)
            while batch := list(islice(rows, BATCH_ROWS)):
                yield self._grid.sift(batch, doubts)

    def _top(self, sheet: Any) -> list[Line]:
        top: list[Line] = []
        wanted = (self.data.header_line or 0) + TOP_ROWS
        for line in _lines(sheet):
            if line.cells or (top and top[-1].cells):  # One empty row stands for any number.
                top.append(line)
            if (wanted := wanted - bool(line.cells)) == 0:
                break
        return top

    def _require_small_cells(self, stream: BinaryIO) -> None:
        """The XML parser holds each cell several times over, so look for a long run with no tag first."""
        with zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".xml") and member.file_size > MAX_WORKBOOK_CELL_BYTES:
                    with archive.open(member) as xml:
                        if _has_long_run(iter(partial(xml.read, _PIECE_BYTES), b"")):
                            raise SettingsError(
                                f"{self.name} has a cell of over {MAX_WORKBOOK_CELL_BYTES:,} bytes, "
                                "which is the limit for a workbook."
                            )


def _has_long_run(pieces: Iterator[bytes]) -> bool:
    run = 0
    for piece in pieces:
        before, tag, _ = piece.partition(b"<")
        if run + len(before) > MAX_WORKBOOK_CELL_BYTES:
            return True
        run = len(piece.rpartition(b">")[2]) if tag else run + len(piece)
    return False


def _load(stream: BinaryIO) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return openpyxl.load_workbook(stream, read_only=True, data_only=True)


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some writers record too few rows.
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_text(cell) for cell in row]
        yield Line(number, cells if filled(cells) else [])


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value) if "_x" in value else value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value % 1 == 0:
        shown = cell.number_format  # The format 000 shows 007.
        return str(int(value)).zfill(0 if shown.strip("0") else len(shown))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)
