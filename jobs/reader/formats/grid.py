"""Rows of cells under a header that may lie below a title, or be absent."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import dropwhile, pairwise
from json.encoder import encode_basestring
from pathlib import Path

from jobs.reader.columns import is_known, is_prompt_name, named_columns, normalise, prompt_positions
from jobs.reader.formats.strays import MARGIN_ROWS, BadRow, Entry, GridRow, Strays, is_set_apart
from jobs.reader.formats.table import FileTable, Record, bad_record, to_json
from jobs.reader.images import is_picture_name
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError

TOP_ROWS = 30  # Among which the header is looked for.


def recognise_header(top: Sequence[GridRow], data: DataSettings) -> GridRow | None:
    """The row that names a column we know or were told of, if there are only titles above it."""
    if data.header_line is not None:
        return next((row for row in top if row[0] == data.header_line), None)
    asked = named_columns(data)
    named = {normalise(name) for name in asked if not name.isdecimal()}
    numbers = [int(name) for name in asked if name.isdecimal()]

    def names_columns(cells: list[str]) -> bool:
        # A row of data may hold a word such as "text" too, and must not be lost as a header.
        if any(is_picture_name(cell) for cell in cells):
            return False
        if numbers and not named:
            cells = [cells[number] for number in numbers if number < len(cells)]
        return any(is_known(cell) or (named and normalise(cell) in named) for cell in cells)

    def heads_a_table(cells: list[str], below: Sequence[GridRow]) -> bool:
        alike = sum(len(row) == len(cells) for _, row in below)
        return 2 * alike > len(below) or sum(map(is_known, cells)) > 1 or any(map(is_prompt_name, cells))

    lone = None  # Either a lone column, or a title such as "Prompts".
    widest = 0
    for position, row in enumerate(top):
        width = sum(1 for cell in row[1] if cell.strip())
        if width > widest and names_columns(row[1]):
            if width == 1:
                lone = row
            # Below a lone column's header, "logo, text, flat" is a prompt.
            elif lone is None or heads_a_table(row[1], top[position + 1 :]):
                return row
        widest = max(widest, width)
    if lone and _says_prompt(lone[1]):
        return lone
    # Over a lone column, a title is as wide as the header, and only an empty row sets it apart.
    for above, row in pairwise(top[: MARGIN_ROWS + 1]):
        if (widest == 1 or lone) and is_set_apart(above, row) and names_columns(row[1]):
            return row
    return lone


def _says_prompt(cells: list[str]) -> bool:
    return "prompt" in map(normalise, cells)


class GridTable(FileTable):
    unit = "line"
    header: Sequence[str]
    is_sheet = True

    def __init__(self, path: Path, data: DataSettings, top: Sequence[GridRow]) -> None:
        super().__init__(path)
        if not top:
            raise SettingsError(f"{self.name} has no rows.")
        named = named_columns(data)
        by_number = data.header_line is None and named and all(name.isdecimal() for name in named)
        self.header_line, cells = recognise_header(top, data) or (0, [])
        if not cells:
            if data.header_line != 0 and not by_number:
                raise SettingsError(self._no_header(top[0], named))
            cells = [""] * max(len(cells) for _, cells in top)
        if data.header_line is None and not _says_prompt(cells):
            self._require_no_rival(top)
        self.header = self._names(cells, named)
        self._strays = Strays(cells, prompt_positions(self.header, data), self._body)
        self._unnamed = [name for name, cell in zip(self.header, cells, strict=True) if not cell.strip()]
        # Filling this in takes a third of the time that encoding a row's fields does.
        self._source_form = (
            "{" + ", ".join(to_json(name).replace("%", "%%") + ": %s" for name in self.header) + "}"
        )
        if self.header_line != top[0][0]:
            self.notes = {"header": f"{self.unit} {self.header_line}" if self.header_line else "none"}

    @abstractmethod
    def rows(self) -> Iterator[Entry]:
        """Every row that is not wholly empty."""

    def entries(self) -> Iterator[Entry]:
        return self._strays.marked()

    def _body(self) -> Iterator[Entry]:
        return dropwhile(lambda row: row[0] <= self.header_line, self.rows())

    def parse(self, entry: Entry) -> Record:
        line, cells = entry
        place = f"{self.name} {self.unit} {line}"
        if isinstance(cells, BadRow):
            return bad_record(cells.text, place, cells.error)
        width = len(self.header)
        if len(cells) > width and "".join(cells[width:]).strip():
            error = f"malformed line: {len(cells)} cells for {width} columns, so one may need quotes"
            return bad_record(to_json(cells), place, error)
        fields = dict(zip(self.header, cells))  # noqa: B905  A keyword makes the call twice as slow.
        if self.header_line:
            for name in self._unnamed:
                if fields.get(name) == "":
                    del fields[name]
        is_whole = len(fields) == len(cells) == width
        source = self._source_form % tuple(map(encode_basestring, cells)) if is_whole else to_json(fields)
        return Record(fields, source, place, self.folder)

    def _require_no_rival(self, top: Sequence[GridRow]) -> None:
        """What was taken for the header, or for the first row, may be a title above the real one."""
        for line, cells in [row for row in top if row[0] > self.header_line][:MARGIN_ROWS]:
            filled = [cell for cell in cells if cell.strip()]
            if any(map(is_prompt_name, filled)) and (len(filled) == 1 or sum(map(is_known, filled)) > 1):
                raise SettingsError(
                    f"In {self.name}, {self.unit} {line} could be the header or a row. Set "
                    f"data.header_line={line} for a header, or data.header_line={self.header_line} for a row."
                )

    def _names(self, cells: list[str], named: list[str]) -> list[str]:
        names: dict[str, None] = {}
        for position, cell in enumerate(cells):
            if cell in names and (cell in named or (is_known(cell) and not named)):
                raise SettingsError(
                    f"{self.name} has two columns named {cell!r}. Rename one, or give its number from 0, "
                    f"as in data.prompt_column={position}."
                )
            name = cell if cell.strip() else str(position)
            while name in names:
                name += f"#{position}"
            names[name] = None
        return list(names)

    def _no_header(self, first: GridRow, named: list[str]) -> str:
        line, cells = first
        shown = ", ".join(f"{position}: {cell[:40]!r}" for position, cell in enumerate(cells[:20]))
        wanted = " or ".join(map(repr, named)) or "a prompt column"
        return (
            f"{self.name} has no header that names {wanted}. Its {self.unit} {line} holds {shown}.\n"
            "If that is the header, name one with data.prompt_column. If it is a title, set "
            "data.header_line. If there is no header, give columns by number, as in "
            f"data.prompt_column={min(len(cells) - 1, 1)}."
            + " If each whole line is a prompt, set data.format=text."
            * (self.unit == "line")
        )
