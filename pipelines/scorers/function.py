"""A user's own function, from a row to a number or to a dict of them."""

import math
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pipelines.contract import Result
from pipelines.scorers import MAIN, ScoreRequest
from pipelines.settings import Task
from prompt_utils.errors import RowError, SettingsError

ScoreFunction = Callable[[Any], Any]


def import_function(name: str) -> ScoreFunction:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` does this, but the `genbatch` command does not.
    try:
        function = pkgutil.resolve_name(name if ":" in name else ":".join(name.rsplit(".", 1)))
    except Exception as error:
        raise SettingsError(f"--scorer {name} cannot be imported: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise SettingsError(f"--scorer {name} is not a function.")
    return function


class FunctionScorer:
    def __init__(self, function: str | ScoreFunction, task: Task) -> None:
        self._function = import_function(function) if isinstance(function, str) else function

    def stream(self, requests: Iterable[ScoreRequest], task: Task) -> Iterator[Result]:
        for request in requests:
            try:
                result = Result(request.key, metrics=_numbers(self._function(request.row())))
            except RowError as error:
                result = Result(request.key, error=str(error))
            except (Exception, SystemExit) as error:
                result = Result(request.key, error=f"{type(error).__name__}: {error}")
            yield result

    def close(self) -> None:
        pass


def _numbers(value: Any) -> dict[str, float]:
    """In a dict, None or NaN stands for a number that this sample does not have."""
    named = value.items() if isinstance(value, Mapping) else [(MAIN, value)]
    given = {str(name): each for name, each in named if each is not None}
    are_numbers = all(hasattr(each, "__float__") for each in given.values())
    if not are_numbers or not any(map(math.isfinite, given.values())):
        raise RowError(f"not a number: the function returned {value!r:.80}")
    return {name: float(each) for name, each in given.items() if math.isfinite(each)}
