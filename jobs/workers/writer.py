"""Saving results off the model's thread: encode, log, and publish each chunk as it fills."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from jobs.plan.plan import Plan
from jobs.store.catalog import PartSummary
from jobs.store.chunks import Chunk
from jobs.store.claims import Claim
from jobs.workers.records import Finished, RecordMaker
from jobs.workers.requests import PendingSample
from pipelines.contract import Result
from pipelines.hardware import usable_cores

# What is not yet saved is redone after a kill. Pictures are saved at once, and text twice a second.
_TEXT_SECONDS = 0.5
_UNSAVED_IMAGES = 32
_PUBLISHERS = 4
_UPKEEP_SECONDS = 2.0


@dataclass
class _OpenChunk:
    claim: Claim
    awaited: int  # How many more results will fill it.
    unsaved: deque[Finished | Future[Finished]] = field(default_factory=deque)
    lock: threading.Lock = field(default_factory=threading.Lock)  # For whoever uses the claim.


class Writer:
    def __init__(
        self,
        plan: Plan,
        records: RecordMaker,
        on_saved: Callable[[int, int], None],
        on_published: Callable[[Chunk], None],
    ) -> None:
        self._plan, self.records, self._on_saved, self._on_published = plan, records, on_saved, on_published
        self._open: dict[Claim, _OpenChunk] = {}
        self._summaries: deque[tuple[str, PartSummary]] = deque()  # For the catalog.
        self._error: BaseException | None = None
        self._encoders = ThreadPoolExecutor(min(8, len(usable_cores())))
        self._publishers = ThreadPoolExecutor(_PUBLISHERS)
        # These hold a fast engine back when the store is slow.
        self._room_for_images = threading.Semaphore(_UNSAVED_IMAGES)
        self._free_publishers = threading.Semaphore(_PUBLISHERS)
        self._wake, self._closing, self._is_closed = threading.Event(), threading.Lock(), False
        self._saver = threading.Thread(target=self._save_as_results_come, daemon=True)
        self._saver.start()

    def expect(self, claim: Claim, samples: int) -> None:
        """The chunk is published after that many results."""
        self._open[claim] = chunk = _OpenChunk(claim, samples)
        if not samples:
            self._start_publishing(chunk)

    def add(self, sample: PendingSample, result: Result) -> None:
        if self._error:
            raise self._error
        chunk = self._open[sample.claim]
        sample.pictures = None
        if result.image is None or result.error is not None:
            chunk.unsaved.append(Finished(sample, result))
        else:
            while not self._room_for_images.acquire(timeout=0.5):
                if self._error:
                    raise self._error
            chunk.unsaved.append(self._encoders.submit(self.records.with_image, sample, result))
            self._wake.set()
        chunk.awaited -= 1
        if not chunk.awaited:
            self._start_publishing(chunk)

    def flush(self) -> None:
        for chunk in list(self._open.values()):
            self._save(chunk)

    @contextmanager
    def trial(self, sample: PendingSample) -> Iterator[None]:
        """A death inside this block counts against the sample, and against no other."""
        self.flush()
        with self._open[sample.claim].lock:
            sample.claim.note("trial", sample.key, self.records.attempt)
        yield
        self.flush()

    def note_on_claims(self, kind: Literal["loading", "loaded"]) -> None:
        for chunk in list(self._open.values()):
            with chunk.lock:
                if chunk.awaited:
                    chunk.claim.note(kind)

    def close(self, *, release: bool = True) -> None:
        """Save what has been added. Chunks that are not released count as a death. Any thread may call it."""
        with self._closing:
            self._is_closed = True
            self._wake.set()
            self._saver.join()
            self._publishers.shutdown()
            while self._open:
                chunk = self._open.popitem()[1]
                self._guarded(self._save, chunk)
                if release or self._error:
                    chunk.claim.release()
            self._update_catalog()
        if self._error:
            raise self._error

    def _save_as_results_come(self) -> None:
        upkept = time.monotonic()
        while not self._is_closed:
            self._wake.wait(_TEXT_SECONDS)
            self._wake.clear()
            for chunk in list(self._open.values()):
                if chunk.awaited:  # A full one is the publisher's.
                    self._guarded(self._save, chunk)
            if time.monotonic() - upkept > _UPKEEP_SECONDS:
                self._guarded(self._plan.run.require_current)
                self._update_catalog()
                upkept = time.monotonic()

    def _save(self, chunk: _OpenChunk) -> None:
        with chunk.lock:
            if (records := self._take_unsaved(chunk)) is not None and chunk.claim.save(records):
                self._count(records)

    def _take_unsaved(self, chunk: _OpenChunk) -> pa.RecordBatch | None:
        finished = []
        for _ in range(len(chunk.unsaved)):
            if isinstance(item := chunk.unsaved.popleft(), Future):
                item = item.result()
                self._room_for_images.release()
            finished.append(item)
        return self.records.batch(finished) if finished else None

    def _start_publishing(self, chunk: _OpenChunk) -> None:
        self._free_publishers.acquire()
        self._publishers.submit(self._guarded, self._publish, chunk).add_done_callback(
            lambda _: self._free_publishers.release()
        )

    def _publish(self, chunk: _OpenChunk) -> None:
        claim = chunk.claim
        if self.records.image_format:
            self._save(chunk)  # A file of pictures takes too long to leave its last ones unsaved meanwhile.
        with chunk.lock:
            last = self._take_unsaved(chunk)
            summary = claim.publish(last)
        del self._open[claim]
        if summary:
            self._summaries.append((claim.chunk.name, summary))
        if not claim.is_lost:
            self._on_published(claim.chunk)
            if last is not None:
                self._count(last)

    def _count(self, records: pa.RecordBatch) -> None:
        done = records["error"].null_count
        self._on_saved(done, len(records) - done)

    def _update_catalog(self) -> None:
        self._plan.run.catalog.update(dict(self._summaries.popleft() for _ in range(len(self._summaries))))

    def _guarded(self, call: Callable[..., None], *arguments: object) -> None:
        """A fault on another thread is raised by the next `add`, or by `close`."""
        try:
            call(*arguments)
        except Exception as error:
            self._error = self._error or error
