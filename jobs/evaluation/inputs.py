"""A run's input, reopened for what the run does not store: its pictures, and rows not yet generated."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from jobs.reader.hashing import difference, pictures_of
from jobs.reader.indexing import reopen_input
from jobs.reader.layout import Input
from jobs.reader.rows import ImageRef, InputChanged, Row
from jobs.store import Run
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset

_ROWS_SKIPPED = 256  # Reading on is quicker than seeking, up to about this far.


def draws(run: Run) -> bool:
    return "dit.engine" in run.manifest.settings


def takes_images(run: Run) -> bool:
    return find_preset(run.manifest.settings["modality"], "auto").takes_images


class Inputs:
    """Looks up input rows, in one pass if they are asked for in order. A run may outlive its input."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._takes_images = takes_images(run)
        self._rows: Iterator[Row] = iter(())
        self._current: Row | None = None
        self.has_lost_pictures = False  # Whether a record's pictures were asked for, and are gone or changed.

    @cached_property
    def input(self) -> Input | None:
        """None if it is gone."""
        try:
            return reopen_input(self._run)
        except (SettingsError, InputChanged, OSError):
            return None

    def row(self, index: int) -> Row | None:
        if self.input is None:
            return None
        try:
            if self._current is None or not 0 <= index - self._current.index <= _ROWS_SKIPPED:
                self._rows = self.input.read(range(index, self._run.manifest.rows))
                self._current = next(self._rows, None)
            while self._current and self._current.index < index:
                self._current = next(self._rows, None)
        except (InputChanged, OSError):
            self._current = None
        return self._current

    def images(self, record: Mapping[str, Any]) -> Sequence[ImageRef]:
        """The pictures that the record was made from, and never others that have taken their place."""
        if not self._takes_images:
            return ()
        row = self.row(record["row"])
        if row and (
            difference(row, record) is None if record["error"] is None else row.source == record["source"]
        ):
            return pictures_of(row, record["sample"])
        self.has_lost_pictures = True
        return ()
