"""Encoding and writing pictures on every core, with only a few of them waiting in memory."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from pipelines.hardware import usable_cores

_MOST_THREADS = 16


class Background:
    """A task's error is raised by a later `run`, or by `close`."""

    def __init__(self) -> None:
        self._count = min(_MOST_THREADS, len(usable_cores()))
        self._threads = ThreadPoolExecutor(self._count)
        self._waiting: deque[Future[None]] = deque()

    def run(self, task: Callable[..., None], *arguments: object) -> None:
        self._waiting.append(self._threads.submit(task, *arguments))
        if len(self._waiting) > 2 * self._count:
            self._waiting.popleft().result()

    def close(self) -> None:
        self._threads.shutdown()
        while self._waiting:
            self._waiting.popleft().result()
