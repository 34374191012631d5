"""A run's input, reopened for what the run does not store: its pictures, and rows not yet generated."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from jobs.reader import open_source
from jobs.reader.rows import ImageRef, Row, Source
from jobs.reader.settings import DataSettings
from jobs.store import Run
from jobs.workers.requests import image_refs
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset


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

    @cached_property
    def source(self) -> Source | None:
        """None if the input is gone or has changed."""
        manifest = self._run.manifest
        try:
            data = DataSettings(**manifest.data)
            source = open_source(data, manifest.settings.get("prompt"), self._takes_images)
            return source if source.digest() == manifest.settings["data.contents"] else None
        except (SettingsError, OSError):
            return None

    def row(self, index: int) -> Row | None:
        if self.source is None:
            return None
        if self._current is None or self._current.index > index:
            self._rows = self.source.read([range(index, self._run.manifest.rows)])
            self._current = next(self._rows, None)
        while self._current and self._current.index < index:
            self._current = next(self._rows, None)
        return self._current

    def images(self, index: int, sample: int) -> Sequence[ImageRef]:
        row = self.row(index) if self._takes_images else None
        return image_refs(row, sample) if row else ()
