"""Which row of a table is its header, and what the columns are called."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jobs.reader.columns import is_known, is_prompt_name, named_columns, normalise
from jobs.reader.doubts import opens_like_comment
from jobs.reader.formats.table import Details, NoRows
from jobs.reader.images import is_picture_name
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError

TOP_ROWS = 30  # Among which the header is looked for.
MARGIN_ROWS = 3  # The most that a title or a footer takes up, where its width does not give it away.
_SEARCHED_COLUMNS = 16_384  # As many as a spreadsheet has.

is_number = re.compile(r"\s*-?\d+(\.\d+)?\s*").fullmatch
# A row of names is often one or the other, and a prompt is seldom either.
_is_word = re.compile(r"[\w.-]+", re.ASCII).fullmatch
_has_bare_delimiter = re.compile(r"[,;|]\S|\t").search


class Line(NamedTuple):
    number: int
    cells: list[str]  # None at all for an empty line.


def filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def filled_rows(top: Sequence[Line], data: DataSettings) -> list[Line]:
    return [row for row in top if filled(row.cells)][: (data.header_line or 0) + TOP_ROWS]


def find_header(top: Sequence[Line], data: DataSettings) -> Line | None:
    """The first row that names a column we know or were told of, with only titles above it."""
    rows = filled_rows(top, data)
    if data.header_line is not None:
        return next((row for row in rows if row.number == data.header_line), None)
    lone = None  # Either a lone column, or a title such as "Prompts".
    for position, row in enumerate(rows):
        if not _names_columns(row, data):
            continue
        width = _width(row, rows)
        is_below_titles = all(_is_title_of(above, row, width) for above in rows[:position])
        if width == 1:
            if not (lone and _says_prompt(lone)) and (is_below_titles or _is_set_apart(row, top)):
                lone = row
        elif is_below_titles and (lone is None or _outranks(row, lone, rows)):
            return row
    return lone


def is_by_number(data: DataSettings) -> bool:
    """Whether the settings allow a table with no header."""
    named = named_columns(data)
    return data.header_line == 0 or (data.header_line is None and "".join(named).isdecimal())


def table_layout(name: str, unit: str, top: Sequence[Line], data: DataSettings) -> Details:
    """Raises SettingsError unless the header, or the lack of one, is certain."""
    if not (rows := filled_rows(top, data)):
        raise NoRows(f"{name} has no rows.")
    header = find_header(top, data)
    if header is None and not is_by_number(data):
        raise SettingsError(_no_header(name, unit, rows[0], data))
    header = header or Line(0, [""] * max(len(row.cells) for row in rows))
    if data.header_line is None and (rival := _rival(header, top, data)):
        raise uncertain_header(name, unit, [header, rival])
    where = f"{unit} {header.number}" if header.number else "none"
    notes = {} if header == rows[0] else {"header": where}
    if data.footer_rows:
        notes["footer"] = f"the last {data.footer_rows} left out"
    names = _column_names(name, header.cells, named_columns(data))
    return {"header": names, "header_line": header.number, "header_cells": header.cells, "notes": notes}


def _names_columns(row: Line, data: DataSettings) -> bool:
    asked, cells = named_columns(data), row.cells[:_SEARCHED_COLUMNS]
    named = {normalise(name) for name in asked if not name.isdecimal()}
    if any(is_picture_name(cell) or "\t" in cell for cell in cells):
        return False
    if asked and not named:
        cells = [cells[number] for number in map(int, asked) if number < len(cells)]
    return any(is_known(cell) or (named and normalise(cell) in named) for cell in cells)


def _width(header: Line, rows: Sequence[Line]) -> int:
    """How many columns it heads. That includes an index, which pandas leaves without a name."""
    below = next((row.cells for row in rows if row.number > header.number), [""])
    return len(filled(header.cells)) + (not header.cells[0] and bool(below[0]))


def _is_title_of(above: Line, row: Line, width: int) -> bool:
    """A title fills fewer cells. So does the header that pandas writes, which is blank above its index."""
    blank = next(position for position, cell in enumerate(above.cells) if cell.strip())
    is_indexed = blank in (1, 2) and len(filled(above.cells)) == len(row.cells) - blank
    if is_indexed and not (is_known(row.cells[0]) and is_plainly_header(row)):
        return False
    return len(filled(above.cells)) < width or bool(opens_like_comment(above.cells[0]))


def _is_set_apart(row: Line, top: Sequence[Line]) -> bool:
    """Over a lone column, a title is as wide as the header, and only an empty row sets it apart."""
    *above, gap = [line for line in top if line.number < row.number]
    titles = [line for line in above if filled(line.cells)]
    is_gap = not filled(gap.cells) and len(gap.cells) != 1  # A CSV writer gives an empty cell as "".
    return is_gap and len(titles) <= MARGIN_ROWS and all(map(_is_lone, titles))


def _outranks(row: Line, lone: Line, rows: Sequence[Line]) -> bool:
    """Below a lone column's header, "logo, text, flat" is a prompt."""
    if is_plainly_header(row):
        return True
    return not _says_prompt(lone) and (_heads_table(row, rows) or _is_plural_title(lone, row, rows))


def _is_lone(row: Line) -> bool:
    return len(filled(row.cells)) == 1


def is_plural(row: Line) -> bool:
    """As the title "Questions" is, which could also be a column."""
    return bool(re.fullmatch(r"[A-Z]\w+[sS]", "".join(filled(row.cells)[:1]).strip()))


def _is_plural_title(title: Line, header: Line, rows: Sequence[Line]) -> bool:
    """Whether a title that could be a column stands as one does in an export: padded, or set apart."""
    is_apart = list(rows[:2]) == [title, header] and header.number > title.number + 1
    is_typed = any(cell.startswith(" ") for cell in header.cells)
    return is_plural(title) and (len(title.cells) == len(header.cells) or (is_apart and not is_typed))


def _says_prompt(row: Line) -> bool:
    return "prompt" in map(normalise, row.cells)


def is_plainly_header(row: Line) -> bool:
    return sum(map(is_known, row.cells)) > 1 or any(map(is_prompt_name, row.cells))


def _heads_table(header: Line, rows: Sequence[Line]) -> bool:
    below = [len(row.cells) for row in rows if row.number > header.number]
    return 2 * below.count(len(header.cells)) > len(below)


def _rival(header: Line, top: Sequence[Line], data: DataSettings) -> Line | None:
    """Another line that could be the header. Line 0 stands for none."""
    rows = filled_rows(top, data)
    above = [row for row in rows if row.number < header.number]
    below = [row for row in rows if row.number > header.number]
    if not header.number:
        return rows[0] if _stands_out(rows) else _header_below(below)
    if rival := _header_of_rows_among([row for row in top if row.number < header.number], data):
        return rival
    is_plain = is_plainly_header(header)
    for row in above:
        if _names_columns(row, data) and not (
            (is_plain and is_plural(row)) or _is_plural_title(row, header, rows)
        ):
            return row
    if above and not (is_plain or _is_lone(header) or _heads_table(header, rows)):
        return above[0]
    if _is_lone(header) and (rival := _table_under_title(header, below)):
        return rival
    if is_number(header.cells[0]) and (above or not _says_prompt(header)):  # As a row's id would be.
        return above[0] if above else Line(0, [])
    return None if _says_prompt(header) else _header_below(below)


def _header_of_rows_among(above: Sequence[Line], data: DataSettings) -> Line | None:
    """Lines that would run if the file ended with them must not turn into a title when it grows."""
    rows = [row for row in filled_rows(above, data) if not opens_like_comment(row.cells[0])]
    if header := find_header(above, data):
        return header if rows and rows[-1].number > header.number else None
    return Line(0, []) if rows and is_by_number(data) else None


def _table_under_title(title: Line, below: Sequence[Line]) -> Line | None:
    """A lone cell such as "Prompts" may be the title of a table whose columns we do not know."""
    if not title.cells[0][:1].isupper():
        return None
    is_sure = _says_prompt(title)  # Only an index below it puts that in doubt.
    is_like_title = is_plural(title) or (not is_sure and len(title.cells) > 1)
    for position, row in enumerate(below[:MARGIN_ROWS]):
        text = ",".join(row.cells).rstrip(",")
        is_first, is_apart = position == 0, row.number > title.number + position + 1
        is_above_index = is_first and text.startswith((",", ";", "|", "\t"))
        has_names = is_like_title and (_has_bare_delimiter(text) or (is_first and _is_word(text)))
        if is_above_index or has_names or (not is_sure and (is_apart or is_known(text))):
            return row
        if "\n" in text:  # Then line numbers do not show a gap.
            break
    return None


def _header_below(below: Sequence[Line]) -> Line | None:
    for row in below[:MARGIN_ROWS]:
        cells = filled(row.cells)
        if any(map(is_prompt_name, cells)) and (len(cells) == 1 or sum(map(is_known, cells)) > 1):
            return row
    return None


def _stands_out(rows: Sequence[Line]) -> bool:
    """Whether the first row counts the columns, or has text above a column of numbers or pictures."""
    first, *others = (row.cells for row in rows)
    if len(first) > 1 and filled(first) == [str(number) for number in range(len(filled(first)))]:
        return True
    return any(
        not is_kind(column[0]) and all(map(is_kind, column[1:]))
        for column in (zip(first, *others, strict=False) if others else ())
        for is_kind in (is_number, is_picture_name)
    )


def _column_names(name: str, cells: list[str], named: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for position, cell in enumerate(cells):
        if cell in names and (cell in named or (is_known(cell) and not named)):
            raise SettingsError(
                f"{name} has two columns named {cell!r}. Rename one, or give its number from 0, "
                f"as in data.prompt_column={position}."
            )
        column = cell if cell.strip() else str(position)
        while column in names:
            column += f"#{position}"
        names[column] = None
    return list(names)


def _shown(row: Line) -> str:
    return ", ".join(f"{position}: {cell[:40]!r}" for position, cell in enumerate(row.cells[:20]))


def uncertain_header(name: str, unit: str, rivals: list[Line]) -> SettingsError:
    shown = [f"  {unit} {row.number} holds {_shown(row)}" for row in sorted(rivals) if row.number]
    ways = [f"data.header_line={n} for {f'{unit} {n}' if n else 'no header'}" for n, _ in sorted(rivals)]
    return SettingsError(
        "\n".join([f"The header of {name} is not certain:", *shown, f"Set {', or '.join(ways)}."])
    )


def _no_header(name: str, unit: str, first: Line, data: DataSettings) -> str:
    wanted = " or ".join(map(repr, named_columns(data))) or "a prompt column"
    return (
        f"{name} has no header that names {wanted}. Its {unit} {first.number} holds {_shown(first)}.\n"
        "If that is the header, name one with data.prompt_column. If it is a title, set "
        "data.header_line. If there is no header, give columns by number, as in "
        f"data.prompt_column={min(len(first.cells) - 1, 1)}."
        + " If each whole line is a prompt, set data.format=text."
        * (unit == "line")
    )
