"""An earlier run as the input: a row for each of its rows, which carries what its samples made."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat, tee
from pathlib import Path
from typing import Any

from jobs.reader.formats.table import Record, Table
from jobs.reader.images import EmbeddedPicture
from jobs.reader.rows import EarlierSample, Row, Source
from jobs.reader.settings import DataSettings
from jobs.reader.source import TableSource
from jobs.store import Run
from jobs.store.schema import cause_of
from pipelines.contract import RICH_INPUTS, Thought
from prompt_utils.errors import SettingsError

WRITTEN = ("think", "recaption", "text")
COLUMNS = ("id", "row", "prompt", "source", *WRITTEN, "width", "height", "error", "warnings")
THOUGHT_WORDS = {"thought", "rewrite"}  # In the cause of a warning that `prompt_utils.replies` gives.

Opener = Callable[[DataSettings, str | None, bool], Source]


class RunSource(TableSource):
    def __init__(
        self, data: DataSettings, prompt: str | None, takes_images: bool, open_source: Opener
    ) -> None:
        run = Run.open(str(data.path))
        if missing := run.progress().missing:
            raise SettingsError(
                f"{data.path} lacks {missing:,} of its samples. Finish it first:\n  {run.manifest.command}"
            )
        for name in ("split", "subset", "format", "header_line", "id_column", "image_column"):
            if getattr(data, name) is not None:
                raise SettingsError(f"data.{name} does not apply to an earlier run, so leave it out.")
        if prompt is None and data.template is None:
            data = replace(data, prompt_column=data.prompt_column or "prompt")
        table = RunTable(run, takes_images=False)  # Choosing columns needs no pictures.
        super().__init__(table, data, prompt, takes_images=False)
        self._table = RunTable(run, takes_images)
        self.samples = run.manifest.samples
        self._original: Source | None = None
        if takes_images:
            self.columns = {**self.columns, "image": "(what the run drew)" if table.drew else "(its input's)"}
            self._original = None if table.drew else _reopen_input(run, data, open_source)

    def read(self, spans: Iterable[range]) -> Iterator[Row]:
        for row in self._with_input_images(spans, self._original) if self._original else super().read(spans):
            if all(sample.error for sample in row.earlier):
                row.error = row.earlier[0].error
            yield row

    def _with_input_images(self, spans: Iterable[range], source: Source) -> Iterator[Row]:
        spans, same_spans = tee(spans)
        for row, original in zip(super().read(spans), source.read(same_spans), strict=False):
            row.images, row.error = original.images, row.error or original.error
            if original.earlier:
                row.earlier = [
                    replace(sample, images=original.earlier[number % len(original.earlier)].images)
                    for number, sample in enumerate(row.earlier)
                ]
            yield row


def _reopen_input(run: Run, data: DataSettings, open_source: Opener) -> Source:
    stored = DataSettings(**run.manifest.data)
    stored.image_root = data.image_root or stored.image_root
    stored.fetch_urls |= data.fetch_urls
    try:
        source = open_source(stored, run.manifest.settings.get("prompt"), True)
        if source.digest() != run.manifest.settings["data.contents"]:
            raise SettingsError(f"{stored.path} has changed since. Restore it.")
    except SettingsError as error:
        raise SettingsError(
            f"{run.directory} drew nothing, so its input must give the pictures: {error}"
        ) from None
    return source


class RunTable(Table):
    def __init__(self, run: Run, takes_images: bool) -> None:
        self._run, self.name = run, run.directory.name
        self.drew = "dit.engine" in run.manifest.settings
        self._columns = (*COLUMNS, "image") if takes_images and self.drew else COLUMNS

    def count(self) -> int:
        return self._run.manifest.rows

    def digest(self) -> str:
        return self._run.manifest.fingerprint

    def entries(self) -> Iterator[tuple["_Chunk", int]]:
        for number in self._run.chunks:
            chunk = _Chunk(self._run, number, self._columns)
            yield from zip(repeat(chunk), range(len(self._run.span(number))))

    def parse(self, entry: tuple["_Chunk", int]) -> Record:
        samples = entry[0].samples(entry[1])
        first = samples[0]
        # Token ids and embeddings were for that run's model and prompt.
        fields = {key: value for key, value in json.loads(first["source"]).items() if key not in RICH_INPUTS}
        fields |= {name: first[name] for name in ("id", "row", "prompt")}
        if len(samples) == 1:
            fields["run"] = {name: first[name] for name in WRITTEN}
        earlier = [self._sample(sample) for sample in samples]
        place = f"{self.name} row {first['row']}"
        return Record(fields, first["source"], place, Path(), first["id"], earlier=earlier)

    def _sample(self, sample: dict[str, Any]) -> EarlierSample:
        if sample["error"] is not None:
            return EarlierSample(error=f"failed in the earlier run: {sample['error']}")
        size = (sample["width"], sample["height"]) if sample["width"] and not self.drew else None
        thought = Thought(sample["think"], sample["recaption"], size)
        return EarlierSample(
            thought if thought != Thought() else None,
            [EmbeddedPicture(sample["image"]["bytes"])] if sample.get("image") else (),
            [text for text in sample["warnings"] or () if THOUGHT_WORDS & set(cause_of(text).split())],
        )


class _Chunk:
    """Read only as far as its rows are asked for, since its pictures may not fit in memory."""

    def __init__(self, run: Run, number: int, columns: Sequence[str]) -> None:
        self._read = partial(run.chunk_batches, number, columns)
        self._samples = run.manifest.samples
        self._records: Iterator[dict[str, Any]] = iter(())
        self._next = sys.maxsize

    def samples(self, offset: int) -> list[dict[str, Any]]:
        if offset < self._next:
            self._records, self._next = chain.from_iterable(batch.to_pylist() for batch in self._read()), 0
        skipped, self._next = (offset - self._next) * self._samples, offset + 1
        return list(islice(self._records, skipped, skipped + self._samples))
