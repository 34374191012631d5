"""One sheet of an Excel workbook, with each cell as text."""

import datetime
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from jobs.reader.formats.grid import TOP_ROWS, GridTable, recognise_header
from jobs.reader.formats.strays import GridRow
from jobs.reader.formats.table import unreadable_as_settings_error
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError

_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")


class Workbook(GridTable):
    unit = "row"

    def __init__(self, path: Path, data: DataSettings) -> None:
        self.path = path
        with unreadable_as_settings_error(path), warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        count = (data.header_line or 0) + TOP_ROWS
        tops = {title: list(islice(self._rows(sheet), count)) for title, sheet in sheets.items()}
        if data.split is None:
            filled = [title for title, top in tops.items() if top and sheets[title].sheet_state == "visible"]
            titles = (
                [title for title in filled if recognise_header(tops[title], data)] or filled or [*tops][:1]
            )
        else:
            titles = [title for title in tops if title == data.split]
        if len(titles) != 1:
            raise SettingsError(f"Choose a sheet of {path.name} with data.split: {', '.join(tops)}.")
        self._sheet = sheets[titles[0]]
        super().__init__(path, data, tops[titles[0]])
        self.notes = {"sheet": titles[0], **self.notes}

    def rows(self) -> Iterator[GridRow]:
        # A sheet's cells cannot run into each other, so one beside the table is a note, not damage.
        width = len(self.header)
        return ((line, (cells + [""] * width)[:width]) for line, cells in self._rows(self._sheet))

    def _rows(self, sheet: Any) -> Iterator[GridRow]:
        sheet.reset_dimensions()  # Some writers record too few rows.
        with unreadable_as_settings_error(self.path):
            for line, row in enumerate(sheet.iter_rows(), 1):
                cells = [_text(cell) for cell in row]
                if "".join(cells).strip():
                    yield line, cells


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
