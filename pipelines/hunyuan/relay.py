"""Keep every device busy: batches go round the ring of devices, each one stage behind the last."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

Outcome = TypeVar("Outcome")
# It queues one stage's work, yields that stage's output, and gets it back on the next device.
Lane = Generator[Tensor, Any, Outcome]


def relay(lanes: Iterable[Lane[Outcome]], devices: Sequence[torch.device]) -> Iterator[Outcome]:
    """Yield what each lane returns. A lane is pulled only when the first device has nothing to do."""
    waiting = iter(lanes)
    ring: dict[int, tuple[Lane[Outcome], Tensor]] = {}  # By the stage that each lane runs next.
    while True:
        # A copy waits for all work queued on both its devices, so every copy is queued before any work.
        ring = {stage: (lane, x.to(devices[stage])) for stage, (lane, x) in ring.items()}
        returning = [ring.pop(0)] if 0 in ring else []
        ring = {stage: (lane, lane.send(x)) for stage, (lane, x) in ring.items()}
        for lane, x in chain(returning, ((lane, None) for lane in waiting)):
            try:
                ring[0] = lane, lane.send(x)
                break
            except StopIteration as end:
                yield end.value
        if not ring:
            return
        ring = {(stage + 1) % len(devices): entry for stage, entry in ring.items()}
