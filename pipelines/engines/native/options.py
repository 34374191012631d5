"""The engine's options, and the settings that can be refused before anything is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from pipelines.hunyuan.settings import check_settings
from pipelines.settings import StageSettings, Task
from pipelines.speedups import require_cache_among
from prompt_utils.errors import SettingsError

NEUTRAL_OPTIONS = ("compile", "kv_reuse", "unused_weights")


@dataclass(frozen=True)
class Options:
    align_to_input: bool = False  # Stretch input images instead of cropping them, and undo that at the end.
    compile: bool = False
    kv_reuse: bool = True
    unused_weights: Sequence[str] = ()

    @classmethod
    def of(cls, task: Task) -> "Options":
        return cls(**{key: value for stage in task.stages.values() for key, value in stage.options.items()})


def joins_stages(task: Task) -> bool:
    return bool(
        task.ar and task.dit and (task.ar.model, task.ar.revision) == (task.dit.model, task.dit.revision)
    )


def check(task: Task) -> None:
    check_settings(task, "native")
    require_cache_among(task.dit.cache if task.dit else None, ["taylor_lite"], "The native engine")
    for name, stage in task.stages.items():
        _check_stage(name, stage)
    if task.ar and task.dit and joins_stages(task):
        ar, dit = _shared_settings(task.ar), _shared_settings(task.dit)
        for key in sorted(ar.keys() & dit.keys()):
            if ar[key] != dit[key]:
                raise SettingsError(
                    f"The native engine loads one model for both stages, but ar.{key} is {ar[key]} "
                    f"and dit.{key} is {dit[key]}. Give both the same value."
                )


def _check_stage(name: str, stage: StageSettings) -> None:
    if stage.quantization not in (None, "fp8"):
        raise SettingsError(f"{name}.quantization={stage.quantization}: the native engine has only fp8.")
    known = [option.name for option in fields(Options)]
    for key, value in stage.options.items():
        if key not in known:
            raise SettingsError(
                f"The native engine has no {name}.options.{key}. Choose from: {', '.join(known)}."
            )
        if key != "unused_weights" and not isinstance(value, bool):
            raise SettingsError(f"{name}.options.{key}={value}: choose from true, false.")


def _shared_settings(stage: StageSettings) -> dict[str, Any]:
    """A neutral option may be given for one stage only. The rest would make a stage's results ambiguous."""
    options = {f"options.{key}": value for key, value in ({"align_to_input": False} | stage.options).items()}
    return options | {"dtype": stage.dtype, "quantization": stage.quantization, "devices": stage.devices}
