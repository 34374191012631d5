"""From a hub id or folder to a pipeline of the right class on its devices."""

import gc
import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from safetensors import SafetensorError

from pipelines.engines.devices import require_main_memory, weights_must_fit
from pipelines.engines.diffusers.classes import cannot_serve, choose_class, serves
from pipelines.engines.diffusers.components import DENOISERS, default_dtype, loaded_bytes, strict_loading
from pipelines.engines.diffusers.cpu import tune_for_cpu
from pipelines.engines.diffusers.families import require_speedups
from pipelines.engines.diffusers.models import DenoiserLoader, load_controlnet
from pipelines.engines.diffusers.options import FP8, QUANTIZATIONS, Options, dit_of
from pipelines.engines.diffusers.repairs import repair, repair_denoiser
from pipelines.settings import DitSettings, Task
from prompt_utils.errors import SettingsError

_LOAD_ARGUMENTS = {"variant", "use_safetensors", "custom_pipeline", "custom_revision", "disable_mmap"}


def load_pipeline(task: Task, devices: list[torch.device]) -> tuple[DiffusionPipeline, DenoiserLoader | None]:
    """With the means to give it another denoiser, unless that takes loading it again."""
    dit = dit_of(task)
    loaders: list[DenoiserLoader] = []

    def load_denoiser(*call: Any) -> Any:
        loaders.append(DenoiserLoader(*call))
        return loaders[-1].load(dit)

    with weights_must_fit(f"dit.model={dit.model}", memory_advice(task)):
        pipe = _from_pretrained(task, devices, load_denoiser)
        if not serves(type(pipe), task):
            raise cannot_serve(type(pipe).__name__, task)
        if dit.weights and len(loaders) != 1:
            raise SettingsError("dit.weights needs a pipeline with one transformer or unet. Remove it.")
        pipe.set_progress_bar_config(disable=True)
        repair(pipe)
        _place(pipe, pipe.components.values(), task, devices)
    can_swap = len(loaders) == len(devices) == 1 and not _lends_layers(pipe)
    return pipe, loaders[0] if can_swap else None


def swap_denoiser(
    pipe: DiffusionPipeline, loader: DenoiserLoader, task: Task, devices: list[torch.device]
) -> None:
    """The old one is let go first, so this needs no more memory than the first load did."""
    dit, name = dit_of(task), loader.folder.name
    pipe.remove_all_hooks()
    old = weakref.ref(getattr(pipe, name))
    pipe.register_modules(**{name: None})
    if old() is not None:  # Compiled blocks and hooks refer to their own modules.
        gc.collect()
    with weights_must_fit(f"dit.weights={dit.weights}", memory_advice(task)):
        with _quantizing_on(devices[0], dit):
            pipe.register_modules(**{name: loader.load(dit)})
        repair_denoiser(pipe)
        _place(pipe, [getattr(pipe, name)], task, devices)


def _place(pipe: DiffusionPipeline, new: Iterable[Any], task: Task, devices: list[torch.device]) -> None:
    if task.platform == "cpu":
        tune_for_cpu(new)
    elif offload := Options.of(dit_of(task)).offload:
        # Loading a LoRA calls this method again with no device, which would mean the first card.
        method = f"enable_{offload}_cpu_offload"
        setattr(pipe, method, partial(getattr(type(pipe), method), pipe, device=devices[0]))
        getattr(pipe, method)()
    elif len(devices) == 1:
        pipe.to(devices[0])


def _lends_layers(pipe: DiffusionPipeline) -> bool:
    """Z-Image's ControlNet takes some of the denoiser's layers for its own."""
    controlnet = getattr(pipe, "controlnet", None)
    return controlnet is not None and not set(controlnet.modules()).isdisjoint(denoiser_of(pipe).modules())


def _quantizing_on(device: torch.device, dit: DitSettings) -> Any:
    """Quantized weights land on the current device, and 8-bit ones cannot be moved."""
    return torch.accelerator.device_index(device.index if dit.quantization else None)


def memory_advice(task: Task) -> str:
    if task.platform == "cpu":
        return "Try dit.dtype=bfloat16 or a smaller model."
    return "Try dit.options.offload=model or sequential, dit.quantization or more dit.devices."


def _from_pretrained(
    task: Task, devices: list[torch.device], load_denoiser: Callable[..., Any]
) -> DiffusionPipeline:
    dit = dit_of(task)
    options = Options.of(dit)
    source = {"revision": dit.revision, "trust_remote_code": task.trust_remote_code}
    variant = options.load.get("variant")
    try:
        index = DiffusionPipeline.load_config(dit.model, revision=dit.revision)
        loader = choose_class(index, task)
        require_speedups(loader.__name__, dit)
        _check_load_arguments(options, index, loader)
        folder = Path(str(dit.model))
        if not folder.is_dir():
            folder = Path(DiffusionPipeline.download(dit.model, **source, **options.load))
        dtype = getattr(torch, dit.dtype) if dit.dtype else default_dtype(folder, variant, devices[0])
        if task.platform == "cpu":
            components = [folder / name for name in index.keys() - options.load.keys()]
            require_main_memory(loaded_bytes(components, variant, dtype))
        arguments = {"dtype": dtype, **source, **options.load}
        if dit.controlnet:
            arguments["controlnet"] = load_controlnet(dit, dtype)
        if dit.quantization:
            arguments["quantization_config"] = _quantization(dit.quantization, dtype, index)
        if len(devices) > 1:
            free = {device.index: torch.accelerator.get_memory_info(device)[0] for device in devices}
            arguments |= {"device_map": "balanced", "max_memory": free}
        with (
            _quantizing_on(devices[0], dit),
            strict_loading(str(dit.model), options.unused_weights, load_denoiser),
        ):
            return loader.from_pretrained(str(folder), **arguments)
    except SettingsError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        advice = "\nInstall the `vision` extra of genbatch." if "torchvision" in str(error).lower() else ""
        message = f"dit.model={dit.model} cannot be loaded as a diffusers pipeline: {str(error).strip()}"
        raise SettingsError(message + advice) from error


def denoiser_of(pipe: DiffusionPipeline) -> Any:
    return next((getattr(pipe, name) for name in DENOISERS if getattr(pipe, name, None) is not None), None)


def _check_load_arguments(options: Options, index: dict[str, Any], loader: type) -> None:
    # `from_pretrained` only logs the arguments that it does not know.
    known = _LOAD_ARGUMENTS | {*inspect.signature(loader).parameters, *index}
    for name in sorted(options.load.keys() - known):
        choices = ", ".join(sorted(choice for choice in known if not choice.startswith("_")))
        raise SettingsError(f"dit.options.load.{name} is not a loading argument. Choose from: {choices}.")


def _quantization(backend: str, dtype: torch.dtype, index: dict[str, Any]) -> Any:
    denoisers = [name for name in DENOISERS if name in index]
    if not denoisers:
        raise SettingsError("dit.quantization needs a pipeline with a transformer or a unet. Remove it.")
    return diffusers.PipelineQuantizationConfig(
        quant_mapping={name: _quantization_config(backend, dtype) for name in denoisers}
    )


def _quantization_config(backend: str, dtype: torch.dtype) -> Any:
    if backend != FP8:
        return diffusers.BitsAndBytesConfig(**QUANTIZATIONS[backend], bnb_4bit_compute_dtype=dtype)
    try:
        from torchao.quantization import Float8WeightOnlyConfig
    except ImportError as error:
        raise SettingsError(
            f"dit.quantization=fp8 needs torchao. Run: pip install torchao\n{error}"
        ) from None
    return diffusers.TorchAoConfig(Float8WeightOnlyConfig())
