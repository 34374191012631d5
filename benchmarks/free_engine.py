"""An engine that costs nothing, or a fixed sleep, so that only the runner around it is measured."""

import os
import time
from pathlib import Path

from benchmarks.peers.free_model import answer, picture
from pipelines.contract import Result
from prompt_utils.errors import SettingsError


class FreeEngine:
    def __init__(self, task):
        pass

    def stream(self, requests, task):
        for request in requests:
            if task.dit:
                yield Result(request.key, image=picture(request.key[0]))
            else:
                yield Result(request.key, text=answer(request.prompt))

    def close(self):
        pass


class StoppingEngine(FreeEngine):
    def stream(self, requests, task):
        next(iter(requests))
        raise SettingsError("The engine stopped at its first request, as it was meant to.")


class SleepingEngine(FreeEngine):
    """The first of a job's workers to load takes `slowdown` times as long for each sample."""

    def __init__(self, task):
        self._seconds = task.dit.options["seconds"]
        try:
            os.mkdir(Path(task.dit.options["marker"]))
            self._seconds *= task.dit.options["slowdown"]
        except FileExistsError:
            pass

    def stream(self, requests, task):
        for request in requests:
            time.sleep(self._seconds)
            yield Result(request.key, image=picture(0).crop((0, 0, 8, 8)))
