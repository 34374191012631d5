"""HunyuanImage-3 in plain PyTorch, with one copy of the weights for both stages."""

from pipelines.contract import Engine, EngineKind
from pipelines.engines.native.options import NEUTRAL_OPTIONS, check, joins_stages
from pipelines.engines.native.preview import preview, speedups
from pipelines.settings import Task


def _load(task: Task) -> Engine:
    from pipelines.engines.native.engine import NativeEngine

    return NativeEngine(task)


KIND = EngineKind(
    stages=("ar", "dit"),
    load=_load,
    check=check,
    preview=preview,
    speedups=speedups,
    joins_stages=joins_stages,
    shares_weights=True,
    computes_with=("torch",),
    draws_with_system_prompt=True,
    neutral_options=NEUTRAL_OPTIONS,
)
