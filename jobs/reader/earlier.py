"""An earlier run as the input: a row for each of its rows, which carries what its samples made."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from jobs.reader.builder import RowBuilder
from jobs.reader.finished_rows import first_changed_row
from jobs.reader.formats.table import Record
from jobs.reader.hashing import COMPARED_COLUMNS, difference
from jobs.reader.images import EmbeddedPicture
from jobs.reader.indexing import reopen_input
from jobs.reader.layout import Input
from jobs.reader.rows import EarlierSample, FileIndex, InputChanged, InputFile, Row
from jobs.reader.settings import NO_COLUMN, READING, DataSettings
from jobs.store import Run, progress_of
from jobs.store.manifest import fingerprint_of
from jobs.store.run import RunReplaced
from jobs.store.schema import cause_of
from pipelines.contract import RICH_INPUTS, Thought
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset

WRITTEN = ("think", "recaption", "text")
COLUMNS = (*COMPARED_COLUMNS, *WRITTEN, "width", "height", "warnings", "input_file", "input_page")
THOUGHT_WORDS = {"thought", "rewrite"}  # In the cause of a warning that `prompt_utils.replies` gives.

Samples = list[dict[str, Any]]  # The records of one row.


class RunSource:
    columns: Mapping[str, str]
    files: Sequence[InputFile]
    passed_over: Sequence[str] = ()
    revision: str | None = None

    def __init__(
        self, run: Run, data: DataSettings, prompt: str | None, takes_images: bool, draws: bool
    ) -> None:
        progress = progress_of(run)
        if progress.missing:
            raise SettingsError(
                f"{data.path} lacks {progress.missing:,} of its samples. "
                f"Finish it first:\n  {run.manifest.command}"
            )
        for name in ("split", "subset", "revision", "id_column", "image_column", *READING):
            if getattr(data, name) is not None:
                raise SettingsError(f"data.{name} does not apply to an earlier run, so leave it out.")
        if prompt is None and data.template is None:
            if draws and data.prompt_column is None and not _is_image_task(run):
                raise SettingsError(
                    f"{data.path} holds questions and their answers. Set data.prompt_column=run.text to draw "
                    "the answers, or data.prompt_column=prompt to draw the questions."
                )
            data = replace(data, prompt_column=data.prompt_column or "prompt")
        self._run, self.samples = run, run.manifest.samples
        self._drew = "dit.engine" in run.manifest.settings
        self._has_conditions, self._needs_images = (
            bool(data.condition_columns),
            takes_images and not self._drew,
        )
        _require_same_conditions(run, data, goes_on_to_draw=draws and not self._drew)
        self._columns: tuple[str, ...] = COLUMNS  # Choosing columns needs no pictures.
        self._cursor: tuple[int, Iterator[Samples]] | None = None
        sample = [self._record(samples) for samples in self._samples(range(min(run.manifest.rows, 16)))]
        texts = replace(data, mask_column=None, control_column=None)
        self._builder = RowBuilder(run.directory.name, sample, texts, prompt, False, draws)
        self.columns, self._cursor = self._builder.columns | data.condition_columns, None
        uses_replies = any(name.split(".")[0] == "run" for name in self._builder.prompt_columns)
        self._prompts_differ = uses_replies and self.samples > 1
        self._original = _reopen_input(run, data) if self._needs_images or self._has_conditions else None
        if takes_images:
            self.columns = {**self.columns, "image": "(what the run drew)" if self._drew else "(its input's)"}
            self._columns = (*COLUMNS, "image") if self._drew else COLUMNS
        self.names_pictures = bool(self._original and self._original.source.names_pictures)
        # Good records never change, so all that can is which samples there are, and the input's pictures.
        state = [run.manifest.id, run.manifest.rows, self.samples, progress.done, run.parts_stamp()]
        state += [self._original.layout.stamp(range(run.manifest.rows))] if self._original else []
        self.files = [InputFile("run", fingerprint_of(state), size=0)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": None}

    def index(self, file: InputFile, previous: FileIndex | None) -> FileIndex:
        manifest = self._run.manifest
        if self._original and (change := first_changed_row(self._run, self._original, remember=False)):
            raise SettingsError(
                _needs_its_input(self._run, f"it has changed since, at {change}. Restore it.")
            )
        digest = fingerprint_of([manifest.id, manifest.rows, self.samples])
        return FileIndex(file.name, file.stamp, manifest.rows, 1000 * manifest.rows, digest, {})

    def read(self, index: FileIndex, rows: range, first: int) -> Iterator[Row]:
        originals = self._original.read(rows) if self._original else None
        for number, samples in enumerate(self._samples(rows), first):
            row = self._builder.build(number, self._record(samples))
            if self._prompts_differ:
                self._add_sample_prompts(row, samples)
            if originals:
                self._add_input_pictures(row, next(originals, None), samples)
            if all(sample.error for sample in row.earlier):
                row.error = row.earlier[0].error
            yield row

    def _samples(self, rows: range) -> Iterator[Samples]:
        """Reads on from the last call where it can, since a block's pictures may not fit in memory."""
        try:
            self._run.require_current()
        except RunReplaced as error:
            raise InputChanged(str(error)) from None
        block = self._run.grid.block_of(rows.start)
        position, cursor = self._cursor or (-1, iter(()))
        self._cursor = None
        if not self._run.grid.rows_of(block).start <= position <= rows.start:
            cursor = _rows_from(self._run, block, self._columns)
        for index in rows:
            samples = next((each for each in cursor if each[0]["row"] >= index), None)
            if samples is None or samples[0]["row"] != index or len(samples) != self.samples:
                raise InputChanged(f"{self._run.directory} no longer has all the samples of row {index}.")
            yield samples
        self._cursor = rows.stop, cursor

    def _record(self, samples: Samples) -> Record:
        first = samples[0]
        # Token ids and embeddings were for that run's model and prompt.
        fields = {key: value for key, value in json.loads(first["source"]).items() if key not in RICH_INPUTS}
        fields |= {name: first[name] for name in ("id", "row", "prompt")}
        fields["run"] = _written(next((sample for sample in samples if sample["error"] is None), first))
        return Record(
            fields,
            first["source"],
            f"{self._run.directory.name} row {first['row']}",
            key=first["id"],
            earlier=[self._sample(sample) for sample in samples],
            file=first["input_file"],
            page=first["input_page"],
        )

    def _add_sample_prompts(self, row: Row, samples: Samples) -> None:
        record, earlier = self._record(samples), list(row.earlier)
        for number, sample in enumerate(samples):
            if sample["error"] is None:
                own = replace(record, fields={**record.fields, "run": _written(sample)})
                built = self._builder.build(row.index, own)
                earlier[number] = replace(earlier[number], prompt=built.prompt, error=built.error)
                if built.error is None and row.error is not None:
                    row.prompt, row.error = built.prompt, None
                    row.seed, row.overrides = built.seed, built.overrides
        row.earlier = earlier

    def _add_input_pictures(self, row: Row, original: Row | None, samples: Samples) -> None:
        good = next((sample for sample in samples if sample["error"] is None), None)
        if original is None or (good and difference(original, good, files_touched=False)):
            raise InputChanged(_needs_its_input(self._run, f"row {row.index} has changed since. Restore it."))
        row.error = row.error or original.error
        if self._has_conditions:
            row.conditions = original.conditions
        if self._needs_images:
            row.images = original.images
        if self._needs_images and original.earlier:
            row.earlier = [
                replace(sample, images=original.earlier[number % len(original.earlier)].images)
                for number, sample in enumerate(row.earlier)
            ]

    def _sample(self, sample: dict[str, Any]) -> EarlierSample:
        if sample["error"] is not None:
            return EarlierSample(error=f"failed in the earlier run: {sample['error']}")
        size = (sample["width"], sample["height"]) if sample["width"] and not self._drew else None
        thought = Thought(sample["think"], sample["recaption"], size)
        return EarlierSample(
            thought if thought != Thought() else None,
            [EmbeddedPicture(sample["image"]["bytes"])] if sample.get("image") else (),
            [text for text in sample["warnings"] or () if THOUGHT_WORDS & set(cause_of(text).split())],
        )


def _written(sample: dict[str, Any]) -> dict[str, str | None]:
    return {name: sample[name] for name in WRITTEN}


def _is_image_task(run: Run) -> bool:
    """Even one that only thought about its picture."""
    return find_preset(run.manifest.settings["modality"], "auto").draws


def _require_same_conditions(run: Run, data: DataSettings, goes_on_to_draw: bool) -> None:
    """Only the run's own input can say where a mask or a control picture lies, and that it is unchanged."""
    theirs = DataSettings(**run.manifest.data).condition_columns
    is_unanswered = goes_on_to_draw and any(getattr(data, f"{role}_column") is None for role in theirs)
    if (is_unanswered or data.condition_columns) and data.condition_columns != theirs:
        if not theirs:
            raise SettingsError(
                f"{data.path} was given no mask or control picture, so it has none to pass on. "
                "Export its pictures, and name them and the others in a table."
            )
        same, unused = (
            " ".join(f"data.{r}_column={own or theirs[r]}" for r in theirs) for own in ("", NO_COLUMN)
        )
        raise SettingsError(f"{data.path} was made with {same}. Set the same to use it, or {unused} not to.")


def _rows_from(run: Run, block: int, columns: tuple[str, ...]) -> Iterator[Samples]:
    batches = (batch for each in run.grid.blocks[block:] for batch in run.block_batches(each, columns))
    records = (record for batch in batches for record in batch.to_pylist())
    return (list(samples) for _, samples in groupby(records, itemgetter("row")))


def _reopen_input(run: Run, data: DataSettings) -> Input:
    stored = run.manifest.data
    try:
        return reopen_input(
            run,
            image_root=data.image_root or stored["image_root"],
            fetch_urls=data.fetch_urls or stored["fetch_urls"],
        )
    except SettingsError as error:
        raise SettingsError(_needs_its_input(run, str(error))) from None


def _needs_its_input(run: Run, problem: str) -> str:
    return f"{run.directory} lacks pictures that this job needs, so its input must give them: {problem}"
