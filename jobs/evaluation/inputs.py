"""A run's input, reopened for what the run does not store: its pictures, and rows not yet generated."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from jobs.reader.hashing import difference, pictures_of
from jobs.reader.indexing import reopen_input
from jobs.reader.layout import Input
from jobs.reader.rows import ImageRef, InputChanged, Row
from jobs.reader.settings import DataSettings
from jobs.store import Run
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset

T = TypeVar("T")

_ROWS_SKIPPED = 256  # Reading on is quicker than seeking, up to about this far.


def draws(run: Run) -> bool:
    return "dit.engine" in run.manifest.settings


def takes_images(run: Run) -> bool:
    return find_preset(run.manifest.settings["modality"], "auto").takes_images


def condition_roles(run: Run) -> list[str]:
    """Those of `mask` and `control` that its rows bring, in the order in which they end `Inputs.images`."""
    return list(DataSettings(**run.manifest.data).condition_columns)


def by_purpose(run: Run, pictures: Sequence[T]) -> dict[str, list[T] | T]:
    """All of a sample's pictures as `input_images`, `mask_image` and `control_image`, where it has them."""
    names = [f"{role}_image" for role in condition_roles(run)]
    count = len(pictures) - len(names)
    conditions = dict(zip(names, pictures[count:], strict=True))
    return {"input_images": list(pictures[:count]), **conditions} if takes_images(run) else {**conditions}


class Inputs:
    """Looks up input rows, in one pass if they are asked for in order. A run may outlive its input."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._reads_pictures = takes_images(run) or bool(condition_roles(run))
        self._rows: Iterator[Row] = iter(())
        self._current: Row | None = None

    @cached_property
    def input(self) -> Input | None:
        """None if it is gone."""
        try:
            return reopen_input(self.run)
        except (SettingsError, InputChanged, OSError):
            return None

    def row(self, index: int) -> Row | None:
        if self.input is None:
            return None
        try:
            if self._current is None or not 0 <= index - self._current.index <= _ROWS_SKIPPED:
                self._rows = self.input.read(range(index, self.run.manifest.rows))
                self._current = next(self._rows, None)
            while self._current and self._current.index < index:
                self._current = next(self._rows, None)
        except (InputChanged, OSError):
            self._current = None
        return self._current

    def row_of(self, record: Mapping[str, Any]) -> Row | None:
        """The row that the record was made from, and never another that has taken its place."""
        row = self.row(record["row"])
        if row is None or record["error"] is not None:
            return row if row and row.source == record["source"] else None
        return None if difference(row, record) else row

    def images(self, record: Mapping[str, Any]) -> Sequence[ImageRef]:
        """The pictures of that row: its input pictures, then any mask and control picture."""
        row = self.row_of(record) if self._reads_pictures else None
        return pictures_of(row, record["sample"]) if row else ()
