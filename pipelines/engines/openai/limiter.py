"""How many requests to have on the server at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

_DOUBLING_SECONDS = 0.05
_HOLD_SECONDS = 5.0


class Limiter:
    """A server that batches is fastest when its queue is never empty, so the limit rises until it objects.

    At first the limit doubles by the clock, since a reply may take minutes and a refusal comes at once. A
    refusal or time-out lowers it to what the server still holds. It then grows by an eighth in each round.
    """

    def __init__(self, first: int, most: int) -> None:
        self._limit: float = min(first, most)
        self._most = most
        self._running = 0
        self._doubles_at: float | None = None  # Set when a request first has to wait.
        self._was_refused = False
        self._grows_from = self._paused_until = 0.0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @property
    def limit(self) -> int:
        return int(self._limit)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self._queue:  # First come, first served.
            while self._running >= self.limit or monotonic() < self._paused_until:
                self._freed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DOUBLING_SECONDS):
                        await self._freed.wait()
                self._ramp_up()
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._freed.set()

    def note_answer(self) -> None:
        if self._running >= self.limit and monotonic() >= self._grows_from:
            self._limit = min(self._most, self._limit + max(1 / 8, 1 / self._limit))

    def note_overload(self, retry_after: float) -> None:
        """Called inside the slot of the request that was turned away."""
        self._was_refused = True
        self._limit = max(1, min(self._limit, self._running - 1))
        self._paused_until = max(self._paused_until, monotonic() + retry_after)
        self._grows_from = self._paused_until + _HOLD_SECONDS

    def _ramp_up(self) -> None:
        if self._was_refused or monotonic() < (self._doubles_at or 0):
            return
        if self._doubles_at is not None:
            self._limit = min(self._most, 2 * self._limit)
        self._doubles_at = monotonic() + _DOUBLING_SECONDS
