"""Reading a judge's answer: the JSON object in it, and that object's numbers."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from prompt_utils.errors import RowError

_OBJECT_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder()


def verdict_in(reply: str) -> dict[str, Any]:
    """The last object, in a code fence or among sentences. Nothing is taken from inside a broken one."""
    verdict, position = None, 0
    while start := _OBJECT_START.search(reply, position):
        try:
            verdict, position = _DECODER.raw_decode(reply, start.start())
        except (ValueError, RecursionError):
            verdict = None
            break
    if verdict is None:
        raise RowError(f"answer not in JSON: {reply!r:.80}")
    return dict(verdict)


def numbers_in(verdict: dict[str, Any]) -> dict[str, float]:
    """By dotted path, in lower case. `true` is 1, and a number may be in quotes."""
    return dict(_numbers(verdict, ()))


def _numbers(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(item, (*path, str(name).strip().lower()))
        return
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            yield ".".join(path), number
