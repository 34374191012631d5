"""A user's own function as a scorer, known by the code that it is made of."""

import sys
from functools import partial

import psutil

from jobs.evaluation.inputs import Inputs
from jobs.evaluation.records import ROW_COLUMNS, Record, as_row
from jobs.evaluation.scoring.scorer import Ask, Asked, Scorer
from jobs.plan.own_code import own_code
from jobs.reader.digest import digest_files
from jobs.store import Run
from jobs.store.base import unique_name
from pipelines.contract import Key
from pipelines.scorers import ScoreRequest
from pipelines.scorers.function import FunctionScorer, ScoreFunction, import_function


def function_scorer(function: str | ScoreFunction) -> Scorer:
    if isinstance(function, str):
        name, (files, is_reusable) = function, _code_of(function)
    else:
        # It may read any variable of a notebook.
        name, files, is_reusable = (
            getattr(function, "__name__", type(function).__name__).strip("<>"),
            {},
            False,
        )
    return Scorer(
        name=name,
        description=f"the function {name}",
        settings={"name": name, "code": sorted(files.values()) if is_reusable else unique_name()},
        load=partial(FunctionScorer, function),
        asker=_asker,
        columns=ROW_COLUMNS,
        engine=function if isinstance(function, str) else "modelless",
        numbers=None,
        files=files,
        is_reusable=is_reusable,
    )


def _asker(run: Run) -> Ask:
    inputs = Inputs(run)

    def ask(key: Key, record: Record) -> Asked:
        return ScoreRequest(key, 0, "", row=partial(as_row, record, inputs)), ()

    return ask


def _code_of(name: str) -> tuple[dict[str, str], bool]:
    """The digests of its files, and whether the code in memory is sure to be theirs."""
    module = name.partition(":")[0] if ":" in name else name.rpartition(".")[0]
    was_loaded = module in sys.modules
    import_function(name)
    paths = own_code(module)
    is_edited = was_loaded and any(path.stat().st_mtime > psutil.Process().create_time() for path in paths)
    return {str(path): digest_files([path]) for path in paths}, not is_edited
