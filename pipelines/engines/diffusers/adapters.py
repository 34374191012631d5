"""Put LoRAs on a pipeline, each with every one of its weights."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.utils import (
    convert_state_dict_to_diffusers,
    convert_state_dict_to_peft,
    convert_unet_state_dict_to_peft,
)

from pipelines.engines.diffusers.components import DENOISERS
from pipelines.engines.diffusers.lora import find_file, split_scale
from pipelines.engines.diffusers.lora_files import Tensors, plain_layer, read_lora
from pipelines.engines.weights import require_all_weights
from prompt_utils.errors import SettingsError

_FLUX_NORMS = re.compile(r"\.norm_(added_)?[qk](\.weight)?$")  # FLUX.1 copies these into the model itself.
_LOADABLE = re.compile(f"lora|lokr|{_FLUX_NORMS.pattern}")


def replace_loras(pipe: DiffusionPipeline, entries: Sequence[str], unused: Sequence[str] = ()) -> None:
    """Adapters are never fused into the weights, so removing them restores the model exactly."""
    if not hasattr(pipe, "load_lora_weights"):
        if entries:
            raise SettingsError(f"dit.lora: {type(pipe).__name__} does not load LoRAs. Remove it.")
        return
    pipe.unload_lora_weights()
    scales = {}
    for number, entry in enumerate(entries):
        adapter = f"lora_{number}"
        source, scale = split_scale(entry)
        scales[adapter] = float(scale.removeprefix(":") or 1)
        try:
            _load(pipe, find_file(source), adapter, f"dit.lora={entry}", tuple(unused))
        except SettingsError:
            raise
        except Exception as error:  # Each file format and each converter has errors of its own.
            raise SettingsError(f"dit.lora={entry} cannot be loaded: {error}") from error
    if scales:
        pipe.set_adapters(list(scales), list(scales.values()))


def changes_encoders(pipe: DiffusionPipeline) -> bool:
    """Whether any component but the denoiser has a LoRA on."""
    owners = pipe.get_list_adapters() if hasattr(pipe, "get_list_adapters") else {}
    return any(adapters for owner, adapters in owners.items() if owner not in DENOISERS)


def _load(pipe: DiffusionPipeline, file: Path, adapter: str, what: str, unused: tuple[str, ...]) -> None:
    def refuse(left_over: set[str], missing: Collection[str] = ()) -> None:
        extra = [name for name in left_over if not _FLUX_NORMS.search(name)]
        report = {"missing_keys": missing, "unexpected_keys": extra, "mismatched_keys": ()}
        require_all_weights(report, pipe, what=what, stage="dit", unused=unused)

    # Diffusers refuses a file for a weight that is no adapter's, so an unused one is taken out first.
    saved = read_lora(file, pipe)
    tensors = {name: saved[name] for name in saved if _LOADABLE.search(name) or not name.startswith(unused)}
    names, dropped = _convert(pipe, tensors)
    refuse(dropped | {name for name in names if not _LOADABLE.search(name)})
    pipe.load_lora_weights(tensors, adapter_name=adapter)  # It only logs the weights that do not match.
    owners = [owner for owner, adapters in pipe.get_list_adapters().items() if adapter in adapters]
    if not owners:
        raise SettingsError(f"{what} has no weights for {type(pipe).__name__}.")
    given, held = {name for name in names if name.partition(".")[0] not in owners}, set()
    for owner in owners:
        model, prefix = getattr(pipe, owner), f"{owner}."
        own = _as_peft_names([name.removeprefix(prefix) for name in names if name.startswith(prefix)], model)
        given |= {prefix + _comparable(name) for name in own}
        parameters = [name for name, _ in model.named_parameters() if adapter in name.split(".")]
        held |= {prefix + _comparable(name.replace(f".{adapter}", "")) for name in parameters}
    refuse(given - held, held - given)


def _convert(pipe: DiffusionPipeline, tensors: Tensors) -> tuple[set[str], set[str]]:
    """The names in diffusers' layout, and the file's weights that its converters drop on the way.

    The converters rename, split and scale tensors, so autograd is asked which inputs reach the output.
    """
    with torch.enable_grad():
        inputs = {name: tensor.float().detach().requires_grad_() for name, tensor in tensors.items()}
        layout = {"unet_config": pipe.unet.config} if hasattr(pipe, "unet") else {}
        converted = pipe.lora_state_dict({name: tensor.clone() for name, tensor in inputs.items()}, **layout)
        converted = converted[0] if isinstance(converted, tuple) else converted
        if converted:
            torch.autograd.backward([tensor.sum() for tensor in converted.values()])
    # An alpha is read as a plain number.
    dropped = {name for name, tensor in inputs.items() if tensor.grad is None and tensor.numel() > 1}
    return set(converted), dropped


def _as_peft_names(names: Sequence[str], model: torch.nn.Module) -> Collection[str]:
    if isinstance(model, ModelMixin):
        return convert_unet_state_dict_to_peft(dict.fromkeys(names))
    return convert_state_dict_to_peft(convert_state_dict_to_diffusers(dict.fromkeys(names)))


def _comparable(name: str) -> str:
    return plain_layer(name).removesuffix(".weight")
