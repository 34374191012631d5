"""The scores kept with a run: `.work/scores/NAME.json` names a metric, and `IDENTITY/` has its chunks.

Each score carries a digest of the sample that earned it, so it can never pass to another. Digests cost a
read of the images, and are compared only when the chunk's files have changed since.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from jobs.evaluation.records import PUBLIC_COLUMNS, Record
from jobs.evaluation.scoring.scorer import Metric, Scorer
from jobs.plan.naming import plain
from jobs.reader.digest import digest_of
from jobs.store import Run
from jobs.store.files import names_in, publish_text
from pipelines.contract import Key
from prompt_utils.errors import RowError

_SAVE_SECONDS = 5.0
_DIGESTED = ("prompt", "source", "think", "recaption", "text")


class Mark(NamedTuple):
    digest: str
    score: float | None
    error: str | None


def stored_metrics(run: Run) -> list[Metric]:
    """The latest under each name."""
    folder = run.work / "scores"
    names = (name for name in names_in(folder) if name.endswith(".json"))
    return [Metric(**json.loads((folder / name).read_bytes())) for name in names]


def read_marks(run: Run, identity: str) -> dict[Key, Mark]:
    """Those that still belong to the run's samples."""
    return {key: mark for chunk in run.chunks for key, mark in _Page(run, identity, chunk).valid().items()}


def holds_replaced_samples(run: Run, identity: str) -> bool:
    pages = (_Page(run, identity, chunk) for chunk in run.chunks)
    return any(len(page.valid()) < len(page.marks) for page in pages)


def fill_sheet(run: Run, scorer: Scorer, on_progress: Callable[[int], object], *, again: bool) -> None:
    """Score the good samples that have no score, which includes those whose scoring raised before."""
    metric = scorer.metric
    folder = run.work / "scores"
    (folder / metric.identity).mkdir(parents=True, exist_ok=True)
    for name in names_in(folder / metric.identity) if again else ():
        (folder / metric.identity / name).unlink()
    publish_text(folder / f"n-{plain(metric.name)}.json", json.dumps(asdict(metric)), replace=True)
    for chunk in run.chunks:
        _Page(run, metric.identity, chunk).fill(scorer, on_progress)


class _Page:
    """One chunk's marks."""

    def __init__(self, run: Run, identity: str, chunk: int) -> None:
        self._run, self._chunk = run, chunk
        self._path = run.work / "scores" / identity / f"{chunk:06d}.json"
        self._stamp = _stamp([run.part(chunk), *run.journals(chunk)])
        self._is_current = False
        self.marks: dict[Key, Mark] = {}
        with suppress(FileNotFoundError, ValueError):  # A damaged page is scored again.
            stored = json.loads(self._path.read_bytes())
            self._is_current = stored["stamp"] == self._stamp
            self.marks = {
                (row, sample): Mark(*mark)
                for row, sample, *mark in stored["marks"]
                if row < run.manifest.rows and sample < run.manifest.samples
            }

    def valid(self) -> dict[Key, Mark]:
        if self._is_current or not self.marks:
            return self.marks
        pairs = ((key, self.marks.get(key), record) for key, record in self._good_records(PUBLIC_COLUMNS))
        return {key: mark for key, mark, record in pairs if mark and mark.digest == _digest(record)}

    def fill(self, scorer: Scorer, on_progress: Callable[[int], object]) -> None:
        self.marks = self.valid()
        scored = {key for key, mark in self.marks.items() if mark.error is None}
        on_progress(len(scored))
        if all(key in scored for key, _ in self._good_records(["row", "sample", "error"])):
            if not self._is_current and self.marks:
                self._save()
            return
        saved_at = time.monotonic()
        try:
            for key, record in self._good_records(PUBLIC_COLUMNS):
                if key not in scored:
                    self.marks[key] = _mark(scorer, record)
                    on_progress(1)
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    self._save()
                    saved_at = time.monotonic()
        finally:
            self._save()

    def _good_records(self, columns: list[str]) -> Iterator[tuple[Key, Record]]:
        for batch in self._run.chunk_table(self._chunk, columns).to_batches(max_chunksize=16):
            for record in batch.to_pylist():
                if record["error"] is None:
                    yield (record["row"], record["sample"]), record

    def _save(self) -> None:
        marks = [[*key, *mark] for key, mark in self.marks.items()]
        publish_text(self._path, json.dumps({"stamp": self._stamp, "marks": marks}), replace=True)


def _mark(scorer: Scorer, record: Record) -> Mark:
    digest = _digest(record)
    try:
        return Mark(digest, scorer.score(record), None)
    except RowError as error:
        return Mark(digest, None, str(error))
    except Exception as error:
        return Mark(digest, None, f"{type(error).__name__}: {error}")


def _digest(record: Record) -> str:
    image = record["image"]["bytes"] if record["image"] else b""
    return digest_of([image, *(record[name] or "" for name in _DIGESTED)])[:16]


def _stamp(paths: list[Path]) -> list[list[int]]:
    stamps = []
    for path in paths:
        with suppress(FileNotFoundError):
            status = path.stat()
            stamps.append([status.st_size, status.st_mtime_ns])
    return stamps
