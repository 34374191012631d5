"""Samples that differ and a score that ranks them, both free, for the exports that choose among samples."""

from benchmarks.free_engine import FreeEngine
from pipelines.contract import Result


class ThinkingEngine(FreeEngine):
    def stream(self, requests, task):
        for request in requests:
            yield Result(request.key, think=request.prompt, text=f"answer {request.seed}")


def luck(row):
    return row["seed"] % 1000
