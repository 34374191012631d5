"""A user's own function as a scorer, known by the code that it is made of."""

import ast
import math
import os
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import psutil

from jobs.evaluation.inputs import Inputs
from jobs.evaluation.records import PUBLIC_COLUMNS, Record, as_row
from jobs.evaluation.scoring.scorer import Metric, Scorer
from jobs.reader.digest import digest_files
from jobs.store import Run
from jobs.store.files import unique_name
from jobs.store.manifest import fingerprint_of
from prompt_utils.errors import RowError, SettingsError

ScoreFunction = Callable[[dict[str, Any]], Any]
_LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


def function_scorers(function: str | ScoreFunction, runs: list[Run]) -> list[Scorer]:
    if isinstance(function, str):
        function, metric = _import(function)
    else:
        # It may read any variable of a notebook, so its earlier scores are never reused.
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        metric = Metric(name, f"the function {name}", unique_name())
    return [Scorer(metric, _on_records(function, Inputs(run)), PUBLIC_COLUMNS) for run in runs]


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
    paths = _own_code(module)
    files = {str(path): digest_files([path]) for path in paths}
    identity = fingerprint_of([name, sorted(files.values())])
    if was_loaded and any(path.stat().st_mtime > psutil.Process().create_time() for path in paths):
        identity = unique_name()  # The code in memory may be older than the code on disk.
    return function, Metric(name, f"the function {name}", identity, files=files)


def _own_code(root: str) -> list[Path]:
    """The module's file and all that it imports, directly or not, from outside installed libraries."""
    files: dict[str, Path | None] = {}
    pending = [root]
    while pending:
        if (module := pending.pop()) in files:
            continue
        files[module] = path = _file_of(module) if module == root or _is_own(module) else None
        if path and path.suffix == ".py":
            package = module if path.name == "__init__.py" else module.rpartition(".")[0]
            pending += _imports(path, package)
    return [path for path in files.values() if path]


def _is_own(module: str) -> bool:
    """Judged by its top package, since finding a submodule would import the library."""
    with suppress(ImportError, ValueError):
        spec = find_spec(module.partition(".")[0])
        places = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
        return any(not any(map(Path(str(place)).is_relative_to, _LIBRARY_FOLDERS)) for place in places or ())
    return False


def _file_of(module: str) -> Path | None:
    with suppress(ImportError, ValueError):
        if (spec := find_spec(module)) and spec.has_location and os.path.isfile(str(spec.origin)):
            return Path(str(spec.origin)).resolve()
    return None


def _imports(path: Path, package: str) -> Iterator[str]:
    """Every name that may be a module, also those imported inside functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
