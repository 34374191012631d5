"""What an encoder has made of a prompt or picture, kept for a sweep's other points."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

_MOST_KEPT = 100_000  # An embedding takes a few KB.

Item = TypeVar("Item")
Encoded = TypeVar("Encoded")


class Memo(Generic[Item, Encoded]):
    def __init__(self, key: Callable[[Item], Hashable]) -> None:
        self._key, self._known = key, dict[Hashable, Encoded]()

    def get(self, items: Sequence[Item], encode: Callable[[list[Item]], Iterable[Encoded]]) -> list[Encoded]:
        """`encode` is given the new ones as one batch."""
        keys = list(map(self._key, items))
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in self._known}
        fresh = dict(zip(new, encode(list(new.values())), strict=True)) if new else {}
        # Each point asks in the same order, so a full cache that made room would never be hit.
        if len(self._known) < _MOST_KEPT:
            self._known |= fresh
        return [fresh[key] if key in fresh else self._known[key] for key in keys]
