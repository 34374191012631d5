"""Gather drawings that can share a call, without hoarding them."""

from collections.abc import Callable, Hashable

from pipelines.engines.diffusers.arguments import Drawing

# Past about this many pixels, a larger batch needs more memory and is no faster.
_CPU_PIXELS, _ACCELERATOR_PIXELS = 512 * 1024, 4 * 1024 * 1024
_MOST_ROWS = 128


def default_batch_size(pixels: int, platform: str) -> int:
    budget = _CPU_PIXELS if platform == "cpu" else _ACCELERATOR_PIXELS
    return max(1, min(_MOST_ROWS, budget // pixels))


class Batcher:
    """A group leaves when it is full, or when a window of requests has come since it began.

    So at most a window of requests is held, and a rare size waits no longer than that.
    """

    def __init__(self, window: int, batch_size: Callable[[Drawing], int]) -> None:
        self._window = window
        self._batch_size = batch_size
        self._count = 0
        self._groups: dict[Hashable, tuple[int, list[Drawing]]] = {}  # With the count at which each began.

    def add(self, drawing: Drawing | None) -> list[list[Drawing]]:
        """Return the batches that are now due. None counts a request that needs no drawing."""
        if drawing:
            self._groups.setdefault(drawing.group, (self._count, []))[1].append(drawing)
        self._count += 1
        due = [group for group, (began, batch) in self._groups.items() if self._is_due(began, batch)]
        return [self._groups.pop(group)[1] for group in due]

    def rest(self) -> list[list[Drawing]]:
        return [batch for _, batch in self._groups.values()]

    def _is_due(self, began: int, batch: list[Drawing]) -> bool:
        size = self._batch_size(batch[0])
        return len(batch) >= size or self._count - began >= max(self._window, size)
