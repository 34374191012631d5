"""Keep a server busy from an event loop on another thread, while the job's thread pulls and yields."""

import asyncio
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue

from pipelines.contract import Request, Result
from pipelines.engines.openai.limiter import Limiter
from pipelines.engines.openai.server import Server
from pipelines.engines.openai.stages import ImageStage, TextStage
from pipelines.settings import Task
from prompt_utils.errors import RowError

_MOST_WITH_PICTURES = 128  # Each request holds its decoded pictures until it is answered.
_READY = 16  # Requests that wait beyond the limit, so that the next is sent as soon as one ends.
_POLL_SECONDS = 0.05  # The limit also rises while nothing ends.


class OpenAIEngine:
    def __init__(self, task: Task) -> None:
        ((name, stage),) = task.stages.items()
        most = stage.batch_size or min(
            task.window, _MOST_WITH_PICTURES if task.preset.takes_images else task.window
        )
        self._limiter = Limiter(32 if task.ar else 4, most)
        self._server = Server(name, stage, self._limiter)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="openai", daemon=True)
        self._thread.start()

    def stream(self, requests: Iterable[Request], task: Task) -> Iterator[Result]:
        stage = TextStage(self._server, task) if task.ar else ImageStage(self._server, task)
        most_held = max(task.window, *(each.batch_size or 0 for each in task.stages.values()))
        pending, is_exhausted = iter(requests), False
        held: set[Future[Result]] = set()
        ended: SimpleQueue[Future[Result]] = SimpleQueue()
        try:
            while held or not is_exhausted:
                room = max(0, min(most_held, self._limiter.limit + _READY) - len(held))
                for request in islice(pending, room):
                    room -= 1
                    held.add(future := asyncio.run_coroutine_threadsafe(_run(stage, request), self._loop))
                    future.add_done_callback(ended.put)
                is_exhausted = is_exhausted or room > 0
                with suppress(Empty):
                    future = ended.get(timeout=_POLL_SECONDS if held else 0)
                    held.remove(future)
                    if future.exception():  # Results that are already here are kept.
                        yield from [each.result() for each in held if each.done() and not each.exception()]
                    yield future.result()
        finally:
            for future in held:
                future.cancel()

    def close(self) -> None:
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _shut_down(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._server.close()


async def _run(stage: TextStage | ImageStage, request: Request) -> Result:
    try:
        return await stage.run(request)
    except RowError as error:
        return Result(request.key, error=str(error))
