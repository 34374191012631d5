"""A few rows from all over an input."""

import random
from dataclasses import replace
from itertools import pairwise

from jobs.reader.layout import Input, Layout, Segment
from prompt_utils.errors import SettingsError

_TRIES = 8  # To find a readable row in one part of the input.


def spread_rows(input: Input, rows: int, count: int) -> Layout:
    """A layout that numbers only the chosen rows, so a run reads them and their pictures where they lie.

    There is one from each equal part of the first `rows`. A fixed stride could fall in step with the input.
    """
    count, chance = min(count, rows), random.Random(0)
    segments, error = [], None
    for start, stop in pairwise(rows * part // count for part in range(count + 1)):
        for index in chance.sample(range(start, stop), min(_TRIES, stop - start)):
            (row,) = input.read(range(index, index + 1))
            if row.error is None:
                ((file, own, _),) = input.layout.spans(range(index, index + 1))
                segments.append(Segment(file.name, own.start, own.stop))
                break
            error = error or f"{row.error} ({row.place})"
    if not segments:
        raise SettingsError(f"None of the rows that tuning tried can be read. The first error: {error}")
    return replace(input.layout, segments=segments)
