"""Input columns that a user names, as the runs' `source` holds them."""

import json
from collections.abc import Sequence
from itertools import islice

from jobs.reader.cells import cell
from jobs.store import Run
from prompt_utils.errors import SettingsError

_LISTED = 40


def require_column(runs: Sequence[Run], option: str, column: str | None) -> None:
    """Some row must have it. Runs with no rows yet cannot tell, and pass."""
    seen: dict[str, None] = {}
    records = (record for run in runs for record in run.records(["source"]))
    for record in records if column else islice(records, _LISTED):
        source = json.loads(record["source"])
        if column and cell(source, column) is not None:
            return
        seen |= dict.fromkeys(source)
    listing = f"Its columns are: {', '.join(map(repr, islice(seen, _LISTED)))}."
    if column is None:
        raise SettingsError(f"Name a column of the input with {option}. {listing}")
    if seen:
        raise SettingsError(f"{option} names {column!r}, which no row of the input has. {listing}")
