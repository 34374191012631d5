"""The engine registry. Each engine is a package whose `KIND` imports no model library."""

import importlib
import pkgutil
from importlib.util import find_spec

from pipelines.contract import CONDITIONS, RICH_INPUTS, Engine, EngineKind
from pipelines.scorers import SCORER_KINDS
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

ENGINES = {
    "ar": ("transformers", "vllm", "openai", "omni", "native"),
    "dit": ("diffusers", "openai", "omni", "native"),
}


def is_users_class(name: str) -> bool:
    return "." in name or ":" in name


def engine_kind(name: str) -> EngineKind:
    if name in SCORER_KINDS:
        return SCORER_KINDS[name]
    if not is_users_class(name):
        kind: EngineKind = importlib.import_module(f"{__name__}.{name}").KIND
        return kind

    def load(task: Task) -> Engine:
        try:
            engine_class = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise SettingsError(f"The engine class {name} cannot be imported: {error}") from None
        engine: Engine = engine_class(task)
        return engine

    return EngineKind(
        stages=("ar", "dit"), load=load, rich_inputs=RICH_INPUTS, conditions=CONDITIONS, hub_marker=None
    )


def computes_here(task: Task) -> bool:
    """False if every stage only calls a server, so that this machine's devices do not matter."""
    engines = [str(stage.engine) for stage in task.stages.values()]
    return any(is_users_class(name) or engine_kind(name).hub_marker for name in engines)


def is_installed(name: str) -> bool:
    library = engine_kind(name).library
    return library is None or find_spec(library) is not None


def require_installed(name: str) -> None:
    if not is_installed(name):
        kind = engine_kind(name)
        raise SettingsError(
            f"The {name} engine needs {kind.library}, which is not installed. "
            f"In genbatch's checkout, run: pip install '.[{kind.extra}]'"
        )
