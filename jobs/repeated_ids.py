"""Ids that more than one row has. Such rows all run, but their user should know."""

from array import array
from collections.abc import Callable, Iterable


def describe_repeats(ids: Callable[[], Iterable[str]]) -> str | None:
    """Holds eight bytes a row, and reads the ids again to name a culprit."""
    import numpy as np

    hashes = np.frombuffer(array("q", map(hash, ids())), np.int64)
    hashes.sort()
    repeats = hashes[1:][hashes[1:] == hashes[:-1]]
    if not len(repeats):
        return None
    example = next(id for id in ids() if hash(id) == repeats[0])
    return f"{len(repeats):,} x duplicate id, such as {example!r}. data.id_column=[a,b] joins two columns."
