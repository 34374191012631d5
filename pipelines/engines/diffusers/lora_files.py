"""Read a LoRA as its trainer saved it, into tensors that a pipeline loads at the trained strength."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from safetensors import safe_open

from pipelines.engines.diffusers.lora import PEFT_CONFIG
from pipelines.engines.weights import unwrapped

Tensors = dict[str, torch.Tensor]

_PEFT_PREFIX = "base_model.model."
_OWNER = re.compile(r"(?:base_model\.model|diffusion_model|transformer|unet|text_encoder(?:_\d)?)\.")
# One factor of each layer's update, in the spellings of PEFT, diffusers and Kohya.
_FACTOR = re.compile(r"(.+)[._](?:lora(?:_B|[._]up|_linear_layer\.up)\.(?:weight|bias)|lokr_w1(?:_a)?)")
_ALPHA_KEYS = {"LORA": "lora_alpha", "LOKR": "alpha"}  # By `peft_type`.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # Values of `init_lora_weights`.


def read_lora(file: Path, pipe: DiffusionPipeline) -> Tensors:
    """Raises ValueError for a LoRA that cannot give the trained model's picture."""
    header: dict[str, str] = {}
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            saved, header = opened.get_tensors(), opened.metadata() or {}
    else:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    if file.with_name(PEFT_CONFIG).exists() and (
        file.stem == "adapter_model" or any(_PEFT_PREFIX in name for name in saved)
    ):
        config = json.loads(file.with_name(PEFT_CONFIG).read_bytes())
    elif file.stem == "adapter_model":
        raise ValueError(f"its strength is in {PEFT_CONFIG}, which is not beside it.")
    else:
        config = json.loads(header.get("lora_adapter_metadata", "{}"))
    if any(name.endswith(".alpha") for name in saved):
        return {_plain_name(name): tensor for name, tensor in saved.items()}  # Diffusers applies these.
    tensors = {_plain_name(name): _scaled(name, tensor, config) for name, tensor in saved.items()}
    return _with_component(tensors, pipe, (config.get("auto_mapping") or {}).get("base_model_class"))


def plain_layer(name: str) -> str:
    """Some CLIP classes and versions have this level, and others do not."""
    return name.removeprefix("text_model.")


def _owner(name: str) -> str:
    """The prefix that says whose weight this is, if there is one."""
    owner = _OWNER.match(name)
    return owner[0] if owner else ""


def _plain_name(name: str) -> str:
    name = unwrapped(name)
    rest = unwrapped(name.removeprefix(_owner(name))).replace("_orig_mod_", "")  # Kohya's have no dots.
    return _owner(name) + rest.replace(".default.", ".")  # A trainer's state_dict names its adapter.


def _scaled(name: str, tensor: torch.Tensor, configs: Mapping[str, Any]) -> torch.Tensor:
    """Give one factor its layer's alpha over rank. Given bare tensors, diffusers takes that to be 1.

    `configs` is a PEFT config, or several in one with a component's name before each key.
    """
    plain = _plain_name(name)
    owner = _owner(plain)
    component = owner if owner.startswith(("unet", "text_encoder")) else "transformer."
    config = {key.removeprefix(component): value for key, value in configs.items()}
    if (kind := config.get("peft_type", "LORA")) not in _ALPHA_KEYS:
        raise ValueError(f"it is a {kind} adapter. Merge it into the model first.")
    if str(start := config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        raise ValueError(f"{start} changed the model that it was trained on. Convert it to a plain LoRA.")
    factor = _FACTOR.fullmatch(plain)
    if not factor or _ALPHA_KEYS[kind] not in config:
        return tensor
    # A pattern may name the layer with the trainer's wrappers or without.
    layers = [factor[1].removeprefix(owner), re.split(r"\.lo(?:ra|kr)", name.replace(owner, "", 1))[0]]
    rank = _for_layer(config.get("rank_pattern"), layers, config["r"])
    alpha = _for_layer(config.get("alpha_pattern"), layers, config[_ALPHA_KEYS[kind]])
    if kind == "LORA" and tensor.ndim > 1 and tensor.shape[1] != rank:
        raise ValueError(f"{name} has rank {tensor.shape[1]}, and its config says {rank}.")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return (tensor.float() * scale).to(tensor.dtype)  # On 8-bit layers, both factors must keep one dtype.


def _for_layer(patterns: Mapping[str, float] | None, names: Sequence[str], default: float) -> float:
    """PEFT's rule: the first pattern that matches the end of the layer's name."""
    for pattern, value in (patterns or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
            return value
    return default


def _with_component(tensors: Tensors, pipe: DiffusionPipeline, trained_class: str | None) -> Tensors:
    """An adapter that was saved from one model does not say which of the pipeline's that is."""
    bare = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in tensors.items()}
    layers = {plain_layer(factor[1]) for name in bare if (factor := _FACTOR.fullmatch(name))}
    classes = {
        name: type(component).__name__
        for name, component in pipe.components.items()
        if isinstance(component, torch.nn.Module)
        and not layers.isdisjoint(plain_layer(layer) for layer, _ in component.named_modules())
    }
    if not classes:
        return tensors  # It names them itself, or has a layout that diffusers converts.
    likely = [name for name in classes if classes[name] == trained_class] or [*classes]
    if len(likely) > 1:
        raise ValueError(f"it does not say which of {', '.join(likely)} it was trained on.")
    return {f"{likely[0]}.{name}": tensor for name, tensor in bare.items()}
