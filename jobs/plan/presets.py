"""Model presets: the list of them, and how one combines with the platform and the user's settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jobs.plan.config import compose_groups, explain, group_choices
from pipelines.settings import StageSettings
from prompt_utils.errors import SettingsError

OVERLAYS = ("modalities", "topologies", "platforms")
_KEYS = ("description", "serves", "notice", "bot_tasks", "ar", "dit", *OVERLAYS)
# These describe one engine's deployment, and mean nothing to another.
_ENGINE_SPECIFIC = ("devices", "options", "batch_size", "quantization")

Stage = TypeVar("Stage", bound=StageSettings)


def describe_presets(config_dirs: Sequence[Path] = ()) -> dict[str, str]:
    files = group_choices("model", config_dirs)
    return {
        name: (yaml.safe_load(file.read_bytes()) or {}).get("description", "") for name, file in files.items()
    }


def load_preset(name: str, config_dirs: Sequence[Path] = ()) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_object(compose_groups([f"model={name}"], config_dirs).model))


def presets_with(stage: str, modality: str, config_dirs: Sequence[Path]) -> Iterator[str]:
    """Those that have a model for this stage."""
    for name in group_choices("model", config_dirs):
        preset = load_preset(name, config_dirs)
        layers = layers_of(preset, (modality, None, None))
        if modality in preset.get("serves", [modality]) and any(
            "model" in at.get(stage, {}) for at in layers
        ):
            yield name


def layers_of(preset: Mapping[str, Any], chosen: Sequence[str | None]) -> Iterator[Mapping[str, Any]]:
    """The preset, then its overlays for the chosen modality, topology and platform."""
    if unknown := sorted(preset.keys() - _KEYS):
        raise SettingsError(f"The model preset has the key {unknown[0]}. Choose from: {', '.join(_KEYS)}.")
    yield preset
    for overlay, choice in zip(OVERLAYS, chosen, strict=True):
        if layer := preset.get(overlay, {}).get(choice):
            yield from layers_of(layer, chosen)


def settle_stage(name: str, users: Stage, layers: Sequence[Mapping[str, Any]]) -> Stage:
    """Later layers beat earlier ones, and the user's values beat them all."""
    try:
        merged = OmegaConf.merge(
            OmegaConf.structured(type(users)), *(layer.get(name, {}) for layer in layers)
        )
    except OmegaConfBaseException as error:
        raise SettingsError(
            f"The model preset's {name}.{error.full_key} is not valid: {explain(error)}"
        ) from None
    preset = asdict(cast(Stage, OmegaConf.to_object(merged)))
    if users.engine and preset["engine"] not in (None, users.engine):
        preset = {key: value for key, value in preset.items() if key not in _ENGINE_SPECIFIC}
    if users.model and users.model != preset["model"]:
        del preset["revision"]
        preset.get("options", {}).pop("mm_processor_kwargs", None)  # They were for that model's processor.
    return type(users)(
        **_overlay(preset, {key: value for key, value in asdict(users).items() if value is not None})
    )


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    # Not OmegaConf.merge, which would interpolate the user's literal text.
    both = {key for key in below.keys() & above.keys() if type(below[key]) is type(above[key]) is dict}
    return below | above | {key: _overlay(below[key], above[key]) for key in both}
