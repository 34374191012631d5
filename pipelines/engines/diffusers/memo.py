"""Remember what a model computed, by the content of its arguments."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from PIL.Image import Image


class Memo:
    """Forgets the least recently used results once they weigh more than `capacity`."""

    def __init__(self, capacity: int, weigh: Callable[[Any], int] = lambda result: 1) -> None:
        self._capacity = capacity
        self._weigh = weigh
        self._weight = 0
        self._results: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, keys: Sequence[Hashable], compute: Callable[[list[int]], list[Any]]) -> list[Any]:
        """`compute` is given the index of one key for each result that is missing."""
        if missing := {key: index for index, key in enumerate(keys) if key not in self._results}:
            for key, result in zip(missing, compute(list(missing.values())), strict=True):
                self._results[key] = result
                self._weight += self._weigh(result)
        results = [self._results[key] for key in keys]
        for key in keys:
            self._results.move_to_end(key)
        while self._weight > self._capacity and len(self._results) > 1:
            self._weight -= self._weigh(self._results.popitem(last=False)[1])
        return results

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def remembered(*args: Any, **kwargs: Any) -> Any:
            return self.get([content_of((args, kwargs))], lambda _: [function(*args, **kwargs)])[0]

        return remembered

    def clear(self) -> None:
        self._results.clear()
        self._weight = 0


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def content_of(value: Any) -> Hashable:
    match value:
        case str() | None:
            return value
        case torch.Tensor():
            data = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
            return value.shape, value.dtype, hashlib.sha256(data.data).digest()
        case Image():
            return value.size, value.mode, hashlib.sha256(value.tobytes()).digest()
        case dict():
            return content_of(list(value.items()))
        case list() | tuple():
            return tuple(map(content_of, value))
    return value if isinstance(value, Hashable) else object()  # What cannot be compared never matches.
