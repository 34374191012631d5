"""A table as CSV, in which a spreadsheet finds no formula and turns no label into a number or a date."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from jobs.evaluation.destination import require_outside_runs
from jobs.store.locations import Location, is_url, resolved
from prompt_utils.errors import SettingsError

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e-[0-9]+)?")  # A setting's, which survives as one.
_REINTERPRETED = re.compile(r"\s*[-=+@].*|[\t\r].*|[0-9.][0-9eE\s.,:/%+-]*", re.DOTALL)


def require_csv_place(location: Location, inputs: Iterable[str | None]) -> None:
    """To be called before the work that fills the table from `inputs`."""
    file = resolved(location)
    require_outside_runs(file.parent)
    if file.local_path and file.local_path.is_dir():
        raise SettingsError(f"--csv {file} is a folder. Name a file, such as table.csv.")
    if str(file) in (each if is_url(each) else str(resolved(each)) for each in filter(None, inputs)):
        raise SettingsError(f"--csv {file} would replace a file that the scores come from. Name another.")


def write_csv(rows: Sequence[Mapping[str, object]], location: Location) -> None:
    """It has every row's columns, and replaces an earlier file."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines: list[Sequence[object]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_written, line) for line in lines)
    file = resolved(location)
    file.parent.make_folder()
    # Excel needs the byte-order mark to read UTF-8, and some scripts trip over it.
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"
    file.parent.put(file.name, text.getvalue().encode(encoding, "backslashreplace"))


def _as_written(cell: object) -> object:
    is_at_risk = isinstance(cell, str) and _REINTERPRETED.fullmatch(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_at_risk else cell
