"""The peak signal-to-noise ratio of a picture against the one before it in its request."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from pipelines.contract import Result
from pipelines.scorers import ScoreRequest
from pipelines.settings import Task

PSNR = "psnr"
MOST_DECIBELS = 100.0  # Equal pictures have no finite ratio.


def psnr_of(request: ScoreRequest) -> dict[str, float]:
    """Empty if the two differ in size."""
    theirs, ours = request.images
    if ours.size != theirs.size:
        return {}
    error = float(np.square(np.asarray(ours, np.int32) - np.asarray(theirs, np.int32)).mean())
    return {PSNR: min(MOST_DECIBELS, 10 * math.log10(255**2 / error)) if error else MOST_DECIBELS}


class Psnr:
    def __init__(self, task: Task) -> None:
        pass

    def stream(self, requests: Iterable[ScoreRequest], task: Task) -> Iterator[Result]:
        for request in requests:
            yield Result(request.key, metrics=psnr_of(request))

    def close(self) -> None:
        pass
