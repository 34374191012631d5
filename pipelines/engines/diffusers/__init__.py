"""Any diffusers pipeline that draws from a prompt, with or without input images."""

from pipelines.contract import CONDITIONS, Engine, EngineKind, Request
from pipelines.engines.diffusers.families import INDEX, speedups
from pipelines.engines.diffusers.fetching import fetch
from pipelines.engines.diffusers.options import check, dit_of
from pipelines.settings import Task


def drawn_prompt(request: Request) -> str:
    return (request.thought and request.thought.recaption) or request.prompt


def _load(task: Task) -> Engine:
    from pipelines.engines.diffusers.engine import DiffusersEngine

    return DiffusersEngine(task)


KIND = EngineKind(
    stages=("dit",),
    load=_load,
    check=check,
    preview=lambda task, request: drawn_prompt(request),
    conditions=CONDITIONS,
    neutral_options=("offload", "compile", "unused_weights"),
    hub_marker=INDEX,
    fetch=fetch,
    computes_with=("diffusers", "transformers"),
    speedups=lambda task: speedups(dit_of(task)),
    library="diffusers",
)
