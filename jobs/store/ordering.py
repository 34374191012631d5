"""The order in which people expect a sweep's points, and the values that name them."""

import math
import re
from contextlib import suppress

_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")


def natural_order(text: str) -> tuple[float, list[str | float], str]:
    """Numbers by size, then words, in which `ckpt-200` comes before `ckpt-1000`."""
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number, [], text
    return math.inf, [float(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(text))], text
