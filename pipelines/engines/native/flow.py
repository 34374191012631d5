"""Rows on their way through the stages, in batches that halve when memory runs out."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from pipelines.contract import Key, Request, Result
from pipelines.engines.devices import is_out_of_memory
from pipelines.engines.halving import BatchLimit, too_big
from pipelines.engines.native.rows import Intake, Row

log = logging.getLogger(__name__)

Stage = Callable[[Iterator[Row], int], Iterator[Row]]  # Takes a batch size. Each call starts afresh.
_TOO_BIG = too_big("Shorten it, or give the model more devices.")


@dataclass(frozen=True)
class _Ticket:
    """All that an unfinished row needs to start again. It holds no tensor."""

    request: Request
    written: Result | None = None  # The text stage's result, once there is one.


class Flow:
    """The stages share their devices, so either may use up what the other needs, and both give way.

    Nothing half done is rescued: a row begins its stage again from its seed, and so ends the same.
    """

    def __init__(
        self, requests: Iterable[Request], intake: Intake, write: Stage | None, draw: Stage | None
    ) -> None:
        self._requests, self._intake, self._write, self._draw = iter(requests), intake, write, draw
        self._unfinished: dict[Key, _Ticket] = {}
        self._is_pulling = False
        self._entries = 0  # How often a row has entered a stage in this attempt.
        self._newest: Key = (0, 0)

    def stream(self, batch_sizes: tuple[int, int]) -> Iterator[Result]:
        """`batch_sizes` are for writing and for drawing."""
        limits, one_by_one = [BatchLimit(size) for size in batch_sizes], False
        while True:
            writing, drawing = (limit.size for limit in limits)
            try:
                yield from self._attempt(writing, drawing, one_by_one)
                if one_by_one and self._entries:
                    continue
                return
            except (RuntimeError, MemoryError) as error:
                if self._is_pulling or not self._entries or not is_out_of_memory(error):
                    raise
                log.warning("Memory ran out with %d rows under way: %s", len(self._unfinished), str(error))
            gc.collect()  # Outside the block above, whose traceback holds the attempt's tensors.
            if self._entries == 1:
                ticket = self._unfinished.pop(self._newest)
                yield replace(ticket.written or Result(self._newest), error=_TOO_BIG)
                one_by_one = False
                for limit in limits:
                    limit.restore()
            else:
                one_by_one = max(writing, drawing) == 1  # Even then, each device has had a row of its own.
                for limit in limits:
                    limit.halve(len(self._unfinished))

    def _attempt(self, writing: int, drawing: int, one_by_one: bool) -> Iterator[Result]:
        self._entries = 0
        written = [ticket for ticket in self._unfinished.values() if ticket.written]
        unwritten: Iterator[_Ticket] = chain(
            [ticket for ticket in self._unfinished.values() if not ticket.written], self._pull()
        )
        if one_by_one:
            written, unwritten = written[:1], islice(unwritten, 0 if written else 1)
        rows: Iterator[Row] = map(self._start, unwritten)
        if self._write:
            rows = self._write(rows, writing)
        if self._write and self._draw:
            rows = chain(map(self._start, written), map(self._hand_over, rows))
        if self._draw:
            rows = self._draw(rows, drawing)
        for row in rows:
            del self._unfinished[row.request.key]
            yield row.result

    def _pull(self) -> Iterator[_Ticket]:
        """An error in whatever feeds this engine is not for it to recover from."""
        self._is_pulling = True
        for request in self._requests:
            self._is_pulling = False
            self._unfinished[request.key] = _Ticket(request)
            yield self._unfinished[request.key]
            self._is_pulling = True
        self._is_pulling = False

    def _start(self, ticket: _Ticket) -> Row:
        self._entries += 1
        self._newest = ticket.request.key
        row = self._intake(ticket.request)
        return replace(row, result=replace(ticket.written)) if ticket.written else row

    def _hand_over(self, row: Row) -> Row:
        self._entries += 1
        request = replace(row.request, thought=row.thought)
        self._unfinished[request.key] = _Ticket(request, replace(row.result))
        return row
