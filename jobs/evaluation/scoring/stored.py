"""The scores kept with a run: `NAME.json` names a metric, and `IDENTITY/` has a page for each block of rows.

Each score carries a digest of the sample that earned it, so it can never pass to another. Digests cost a
read of the images, and are compared only when the block's files have changed since.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import compress, repeat
from typing import NamedTuple

import pyarrow as pa
import xxhash

from jobs.evaluation.records import Record
from jobs.evaluation.scoring.scorer import Metric, Scorer
from jobs.plan.naming import plain
from jobs.store import Run
from jobs.store.schema import keys_of
from pipelines.contract import Key
from prompt_utils.errors import RowError

_SAVE_SECONDS = 5.0
_DIGESTED = ("prompt", "source", "think", "recaption", "text")
_KEY_COLUMNS = ("row", "sample", "error")


class Mark(NamedTuple):
    digest: str
    score: float | None
    error: str | None


Marks = dict[Key, Mark]


def stored_metrics(run: Run) -> list[Metric]:
    """The latest under each name."""
    names = (name for name in run.scores.names() if name.endswith(".json"))
    return [Metric(**json.loads(data)) for name in names if (data := run.scores.get(name))]


def read_marks(run: Run, identity: str) -> Iterator[Marks]:
    """For each block in turn, those that still belong to its samples."""
    return (_Page(run, identity, block).valid() for block in run.grid.blocks)


def holds_replaced_samples(run: Run, identity: str) -> bool:
    pages = (_Page(run, identity, block) for block in run.grid.blocks)
    return any(len(page.valid()) < len(page.marks) for page in pages)


def fill_sheet(
    run: Run, scorer: Scorer, on_progress: Callable[[int], object], *, again: bool
) -> Iterator[Marks]:
    """As `read_marks`, but each block's good samples that have no score, or an error, are scored first."""
    metric = scorer.metric
    if again:
        run.scores.delete_tree(metric.identity)
    run.scores.make_folder(metric.identity)
    run.scores.put(f"n-{plain(metric.name)}.json", json.dumps(asdict(metric)).encode())
    for block in run.grid.blocks:
        yield _Page(run, metric.identity, block).fill(scorer, on_progress)


class _Page:
    """One block's marks."""

    def __init__(self, run: Run, identity: str, block: int) -> None:
        self._run, self._block = run, block
        self._key = f"{identity}/{block:06d}.json"
        self._stamp = run.block_stamp(block)
        self._is_current = False
        self.marks: Marks = {}
        with suppress(ValueError):  # A damaged page is scored again.
            stored = json.loads(run.scores.get(self._key) or b"")
            self._is_current = stored["stamp"] == self._stamp
            self.marks = {
                (row, sample): Mark(digest, score, error)
                for row, sample, digest, score, error in stored["marks"]
                if row < run.manifest.rows and sample < run.manifest.samples
            }

    def valid(self) -> Marks:
        if self._is_current or not self.marks:
            return self.marks
        pairs = ((key, self.marks.get(key), digest) for key, digest, _ in self._good_samples(["row"]))
        return {key: mark for key, mark, digest in pairs if mark and mark.digest == digest}

    def fill(self, scorer: Scorer, on_progress: Callable[[int], object]) -> Marks:
        self.marks = self.valid()
        scored = {key for key, mark in self.marks.items() if mark.error is None}
        wanted = len(self._run.grid.rows_of(self._block)) * self._run.manifest.samples
        if len(scored) == wanted or (scored and scored.issuperset(self._good_keys())):
            if not self._is_current:
                self._save()
            on_progress(wanted)
            return self.marks
        saved_at, fresh = time.monotonic(), 0
        try:
            for key, digest, record in self._good_samples(scorer.columns):
                if key not in scored:
                    self.marks[key] = _mark(scorer, record, digest)
                    fresh += 1
                    on_progress(1)
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    self._save()
                    saved_at = time.monotonic()
        finally:
            if self.marks:
                self._save()
        on_progress(wanted - fresh)
        return self.marks

    def _good_keys(self) -> Iterator[Key]:
        table = self._run.block_table(self._block, _KEY_COLUMNS)
        return compress(keys_of(table), _are_good(table))

    def _good_samples(self, columns: Sequence[str]) -> Iterator[tuple[Key, str, Record]]:
        """Each with its digest, and a record of these columns."""
        needed = list({*_KEY_COLUMNS, "image", *_DIGESTED, *columns})
        for batch in self._run.block_batches(self._block, needed):
            samples = zip(keys_of(batch), _digests(batch), batch.select(columns).to_pylist(), strict=True)
            yield from compress(samples, _are_good(batch))

    def _save(self) -> None:
        page = {"stamp": self._stamp, "marks": [key + mark for key, mark in self.marks.items()]}
        self._run.scores.put(self._key, json.dumps(page, check_circular=False).encode())


def _are_good(table: pa.Table | pa.RecordBatch) -> list[bool]:
    return [error is None for error in table["error"].to_pylist()]


def _mark(scorer: Scorer, record: Record, digest: str) -> Mark:
    try:
        return Mark(digest, scorer.score(record), None)
    except RowError as error:
        return Mark(digest, None, str(error))
    except Exception as error:
        return Mark(digest, None, f"{type(error).__name__}: {error}")


def _digests(batch: pa.RecordBatch) -> list[str]:
    """Of each sample's image and texts, every one after its length. Stored scores depend on this recipe."""
    parts: list[Iterable[bytes]] = []
    for column in (batch["image"].field("bytes"), *(batch[name].view(pa.binary()) for name in _DIGESTED)):
        if column.null_count == len(column):
            parts.append(repeat(bytes(8), len(column)))
        else:
            cells = [cell or b"" for cell in column.to_pylist()]
            parts += [[len(cell).to_bytes(8) for cell in cells], cells]
    return [xxhash.xxh3_128_hexdigest(b"".join(sample))[:16] for sample in zip(*parts, strict=True)]
