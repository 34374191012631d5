"""Saving results off the model's thread: encode, journal, and commit each chunk as it fills."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

import pyarrow as pa

from jobs.reader.rows import Row
from jobs.store.images import encode_image, is_blank
from jobs.store.schema import Record, to_batch
from jobs.workers.claims import Claim
from pipelines.contract import Result
from pipelines.hardware import usable_cores

# Unsaved results are redone after a kill, so a fast engine may not run far ahead of the disk.
_UNSAVED_IMAGES, _UNSAVED_TEXTS = 32, 1024
# Text can arrive too fast for a journal entry each, so entries are at least this far apart.
_TEXT_SECONDS = 0.005

_Entry = tuple[Claim, Record | Future[Record]]


class Ticket(NamedTuple):
    """What is known of a sample before an engine sees it."""

    claim: Claim
    row: Row
    seed: int
    thought: Result | None  # An AR stage's result from another run.


class Recorder:
    def __init__(self, image_format: str | None, attempt: str, on_saved: Callable[[int, int], None]) -> None:
        self._image_format, self._attempt, self._on_saved = image_format, attempt, on_saved
        # An event in the queue is set once all before it is saved, and None ends the writer.
        self._unsaved: SimpleQueue[_Entry | threading.Event | None] = SimpleQueue()
        self._most_unsaved = _UNSAVED_IMAGES if image_format else _UNSAVED_TEXTS
        self._encoders = ThreadPoolExecutor(min(8, len(usable_cores())))
        self._committer = ThreadPoolExecutor(1)
        self._awaited: dict[Claim, int] = {}
        self._error: BaseException | None = None
        self._closing = threading.Lock()
        pa.array([])  # The first call imports pandas, which would hold up the first results.
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def expect(self, claim: Claim, samples: int) -> None:
        """The chunk is committed after that many results."""
        self._awaited[claim] = samples
        if not samples:
            self._committer.submit(self._commit, claim)

    def add(self, ticket: Ticket, result: Result) -> None:
        if self._error:
            raise self._error
        while self._unsaved.qsize() >= self._most_unsaved:
            time.sleep(0.001)
        if result.image is None:
            self._unsaved.put((ticket.claim, self._record(ticket, result)))
        else:
            self._unsaved.put((ticket.claim, self._encoders.submit(self._record, ticket, result)))

    def flush(self) -> None:
        self._unsaved.put(saved := threading.Event())
        saved.wait()

    def close(self, *, blameless: bool) -> None:
        """Save what has been added, and release the chunks that are not full. Any thread may call it."""
        with self._closing:
            if self._writer.is_alive():
                self._unsaved.put(None)
                self._writer.join()
            self._committer.shutdown()
            for claim in list(self._awaited):
                claim.release(blameless=blameless or self._error is not None)
            self._awaited.clear()
        if self._error:
            raise self._error

    def _record(self, ticket: Ticket, result: Result) -> Record:
        row, image, error = ticket.row, result.image, result.error
        warnings, stored, (width, height) = result.warnings, None, result.size or (None, None)
        if error is not None:
            error = f"{error} ({row.place})" if ":" in error else f"{error}: {row.place}"
            error = error.encode(errors="replace").decode()  # It may quote a name that is not UTF-8.
        elif image is not None:
            stored = {"bytes": encode_image(image, self._image_format or "png"), "path": None}
            width, height = image.size
            warnings = [*warnings, "blank image"] if is_blank(image) else warnings
        return Record(
            row.id,
            row.index,
            result.key[1],
            ticket.seed,
            row.prompt,
            result.think,
            result.recaption,
            result.text,
            stored,
            width,
            height,
            None if error is not None else result.finish_reason or "stop",
            error,
            warnings,
            row.source,
            result.reply,
            result.prompt_tokens,
            result.output_tokens,
            result.probabilities,
            None if error is None else self._attempt,
        )

    def _write(self) -> None:
        while True:
            items = [self._unsaved.get()]
            if not self._image_format:
                items += [self._unsaved.get() for _ in range(self._unsaved.qsize())]
            try:
                if not self._error:  # After an error the queue is only drained, so that `add` never blocks.
                    self._save([item for item in items if isinstance(item, tuple)])
            except Exception as error:
                self._error = error
            for item in items:
                if item is None:
                    return
                if isinstance(item, threading.Event):
                    item.set()
            if not self._image_format:
                time.sleep(_TEXT_SECONDS)

    def _save(self, entries: list[_Entry]) -> None:
        by_claim = defaultdict(list)
        for claim, record in entries:
            by_claim[claim].append(record.result() if isinstance(record, Future) else record)
        for claim, records in by_claim.items():
            self._journal(claim, records)

    def _journal(self, claim: Claim, records: list[Record]) -> None:
        try:
            claim.append(to_batch(records))
        except OSError:
            if claim.is_held:
                raise
        failed = sum(record.error is not None for record in records)
        self._on_saved(len(records) - failed, failed)
        self._awaited[claim] -= len(records)
        if not self._awaited[claim]:
            self._committer.submit(self._commit, claim)

    def _commit(self, claim: Claim) -> None:
        try:
            claim.commit()
        except Exception as error:
            if claim.is_held:  # Otherwise another worker has taken the chunk, and will finish it.
                self._error = error
                return
        del self._awaited[claim]
