"""A user's own function as a scorer, known by the code that it is made of."""

import math
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import psutil

from jobs.evaluation.inputs import Inputs
from jobs.evaluation.records import ROW_COLUMNS, Record, as_row
from jobs.evaluation.scoring.scorer import Metric, Scorer
from jobs.plan.own_code import own_code
from jobs.reader.digest import digest_files
from jobs.store import Run
from jobs.store.base import unique_name
from jobs.store.manifest import fingerprint_of
from prompt_utils.errors import RowError, SettingsError

ScoreFunction = Callable[[dict[str, Any]], Any]


def function_scorers(function: str | ScoreFunction, runs: list[Run]) -> list[Scorer]:
    if isinstance(function, str):
        function, metric = _import(function)
    else:
        # It may read any variable of a notebook, so its earlier scores are never reused.
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        metric = Metric(name, f"the function {name}", unique_name())
    return [Scorer(metric, _on_records(function, Inputs(run)), ROW_COLUMNS) for run in runs]


def _on_records(function: ScoreFunction, inputs: Inputs) -> Callable[[Record], float]:
    def score(record: Record) -> float:
        value = function(as_row(record, inputs))
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise RowError(f"not a number: the function returned {value!r:.80}")
        return float(value)

    return score


def _import(name: str) -> tuple[ScoreFunction, Metric]:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` does this, but the `genbatch` command does not.
    module = name.partition(":")[0] if ":" in name else name.rpartition(".")[0]
    was_loaded = module in sys.modules
    try:
        function = pkgutil.resolve_name(name if ":" in name else ":".join(name.rsplit(".", 1)))
    except Exception as error:
        raise SettingsError(f"--scorer {name} cannot be imported: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise SettingsError(f"--scorer {name} is not a function.")
    paths = own_code(module)
    files = {str(path): digest_files([path]) for path in paths}
    identity = fingerprint_of([name, sorted(files.values())])
    if was_loaded and any(path.stat().st_mtime > psutil.Process().create_time() for path in paths):
        identity = unique_name()  # The code in memory may be older than the code on disk.
    return function, Metric(name, f"the function {name}", identity, files=files)
