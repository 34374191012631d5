"""Keep every device busy: batches go round the ring of devices, each one stage behind the last."""

from collections.abc import Generator, Iterable, Iterator, Sequence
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
        lane, x = ring.pop(0, None) or (next(waiting, None), None)
        ring = {stage: (other, other.send(y)) for stage, (other, y) in ring.items()}
        while lane and 0 not in ring:
            try:
                ring[0] = lane, lane.send(x)
            except StopIteration as end:
                yield end.value
                lane, x = next(waiting, None), None
        if not ring:
            return
        ring = {(stage + 1) % len(devices): entry for stage, entry in ring.items()}
