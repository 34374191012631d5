"""Remember what a model computed, by the content of its arguments."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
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

    def get(self, arguments: Any, compute: Callable[[], Any]) -> Any:
        key = _content(arguments)
        if key not in self._results:
            self._results[key] = compute()
            self._weight += self._weigh(self._results[key])
        self._results.move_to_end(key)
        while self._weight > self._capacity and len(self._results) > 1:
            self._weight -= self._weigh(self._results.popitem(last=False)[1])
        return self._results[key]

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def remembered(*args: Any, **kwargs: Any) -> Any:
            return self.get((args, kwargs), lambda: function(*args, **kwargs))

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


def _content(value: Any) -> Hashable:
    match value:
        case torch.Tensor():
            data = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
            return value.shape, value.dtype, hashlib.sha256(data.data).digest()
        case Image():
            return value.size, value.mode, hashlib.sha256(value.tobytes()).digest()
        case dict():
            return _content(list(value.items()))
        case list() | tuple():
            return tuple(map(_content, value))
    return value if isinstance(value, Hashable) else object()  # What cannot be compared never matches.
