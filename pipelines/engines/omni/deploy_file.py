"""A user's own deploy file. It replaces the stages' `devices`, `batch_size` and `options`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from pipelines.engines.omni.deployment import (
    EXTENSION_KEY,
    PIPELINES,
    STRUCTURAL,
    Deployment,
    entries,
    precision,
    without,
)
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

_STAGES = {pipeline: stages for stages, pipeline in PIPELINES.items()}
_BY_MODEL_TYPE = PIPELINES["ar", "dit"]
_LINKS = ("omni_kv_config", "output_connectors", "input_connectors")
# A file may repeat what its pipeline fixes, as the shipped one does.
_EITHER = {"final_output": True, "requires_multimodal_data": True}
_FIXED = {
    "ar": _EITHER | {"final_output_type": "text", "model_stage": "AR", "engine_output_type": "latent"},
    "dit": _EITHER | {"final_output_type": "image", "model_stage": "dit"},
}


def check(task: Task) -> None:
    path = Path(str(task.deploy_config))
    layers = list(_layers(path))
    pipeline = next((layer["pipeline"] for layer in layers if "pipeline" in layer), _BY_MODEL_TYPE)
    if pipeline not in _STAGES:
        raise SettingsError(f"deploy_config={path} runs {pipeline}. Choose from: {', '.join(_STAGES)}.")
    present = _STAGES[pipeline]
    if missing := [name for name in task.stages if name not in present]:
        raise SettingsError(
            f"deploy_config={path} runs {pipeline}, which has no {missing[0]} stage. "
            f"Set topology={present[0]}, or use another file."
        )
    sections = [section for layer in layers for section in (layer, *(layer.get("platforms") or {}).values())]
    for stage in (stage for section in sections for stage in section.get("stages") or []):
        if (index := stage.get("stage_id")) not in range(len(present)):
            raise SettingsError(f"deploy_config={path} sets stage {index}, which {pipeline} does not have.")
        for key, value in entries(stage):
            if key == EXTENSION_KEY:
                raise SettingsError(f"deploy_config={path} sets {key}, which is the engine's own. Remove it.")
            if key in STRUCTURAL and value != _FIXED[present[index]].get(key):
                raise SettingsError(f"deploy_config={path} sets {key}, which its pipeline fixes. Remove it.")


def load(task: Task) -> Deployment:
    """With its bases merged in, and cut down to one stage when the task needs one of its two."""
    from vllm_omni.config.stage_config import resolve_deploy_yaml

    deployment = {"pipeline": _BY_MODEL_TYPE, "async_chunk": False} | resolve_deploy_yaml(task.deploy_config)
    present, wanted = _STAGES[deployment["pipeline"]], tuple(task.stages)
    if present != wanted:
        index, platforms = present.index(wanted[0]), deployment.get("platforms") or {}
        deployment = without(_only_stage(deployment, index), "connectors", "edges") | {
            "pipeline": PIPELINES[wanted],
            "platforms": {name: _only_stage(section, index) for name, section in platforms.items()},
        }
    given = {stage["stage_id"]: stage for stage in deployment.get("stages", [])}
    stages = [
        without(precision(task, name), *deployment) | given.get(index, {"stage_id": index})
        for index, name in enumerate(wanted)
    ]
    return deployment | {"stages": stages}


def _only_stage(section: Mapping[str, Any], index: int) -> Deployment:
    kept = [stage for stage in section.get("stages", []) if stage["stage_id"] == index]
    return {**section, "stages": [without(stage, *_LINKS) | {"stage_id": 0} for stage in kept]}


def _layers(path: Path, seen: tuple[Path, ...] = ()) -> Iterator[Deployment]:
    """A deploy file, then each file that it builds on."""
    try:
        layer = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read deploy_config {path}: {error}") from error
    if not isinstance(layer, dict) or path.resolve() in seen:
        raise SettingsError(f"deploy_config {path} must be a YAML mapping that does not build on itself.")
    yield layer
    if base := layer.get("base_config"):
        yield from _layers(path.parent / base, (*seen, path.resolve()))
