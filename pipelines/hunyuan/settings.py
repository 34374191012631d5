"""Settings that both engines treat alike. No torch."""

from collections.abc import Mapping
from typing import Any

from pipelines.settings import Task
from prompt_utils.errors import SettingsError

_UNSUPPORTED = {
    "ar": ("json_schema", "choices", "logprobs", "lora", "instruction"),
    "dit": ("negative_prompt", "strength", "lora", "weights", "controlnet", "scheduler"),
}


def check_settings(task: Task, engine: str) -> None:
    for name, stage in task.stages.items():
        for setting in _UNSUPPORTED[name]:
            if getattr(stage, setting) not in (None, "", []):
                raise SettingsError(f"The {engine} engine cannot honour {name}.{setting}. Leave it unset.")
        unused = stage.options.get("unused_weights", [])
        if not (isinstance(unused, list) and all(isinstance(prefix, str) and prefix for prefix in unused)):
            raise SettingsError(f"{name}.options.unused_weights must list prefixes, as in [value_head.].")
    if task.ar and task.ar.stop and task.preset.draws:
        raise SettingsError("ar.stop would cut the reasoning that the image stage needs. Leave it unset.")


def unused_weights(task: Task) -> list[str]:
    """The prefixes of weights that may be left over. Stages that share a checkpoint need give them once."""
    return [prefix for stage in task.stages.values() for prefix in stage.options.get("unused_weights", ())]


def sampling_settings(task: Task, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The job's temperature, top_k and top_p, or else those of the checkpoint's generation_config.json."""
    settings = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
    settings |= {name: defaults[name] for name in settings if defaults.get(name) is not None}
    if not defaults.get("do_sample"):
        settings["temperature"] = 0.0
    settings |= {name: value for name in settings if (value := getattr(task.ar, name, None)) is not None}
    if task.ar and task.needs_variety and (settings["temperature"] == 0 or settings["top_k"] == 1):
        also = " and ar.top_k=0" if settings["top_k"] == 1 else ""
        raise SettingsError(
            "Decoding is greedy, so a row's samples would all be the same. "
            f"Set ar.temperature above 0{also}, or samples=1."
        )
    return settings
