"""Ids that more than one row has. Such rows all run, but their user should know."""

from array import array
from collections.abc import Callable, Iterable


def describe_repeats(ids: Iterable[str], id_at: Callable[[int], str]) -> str | None:
    """Holds only hashes, so `id_at` must give the id in a position, to name a culprit."""
    import numpy as np

    hashes = np.frombuffer(array("q", map(hash, ids)), np.int64)
    ordered = np.sort(hashes)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeats):
        return None
    example = id_at(int(np.argmax(hashes == repeats[0])))
    return f"{len(repeats):,} x duplicate id, such as {example!r}. data.id_column=[a,b] joins two columns."
