"""From a hub id or folder to a pipeline of the right class on its devices."""

import inspect
import re
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from safetensors import SafetensorError

from pipelines.engines.devices import require_main_memory, weights_must_fit
from pipelines.engines.diffusers.components import DENOISERS, default_dtype, loaded_bytes, strict_loading
from pipelines.engines.diffusers.cpu import tune_for_cpu
from pipelines.engines.diffusers.options import QUANTIZATIONS, Options, dit_of
from pipelines.engines.diffusers.repairs import repair
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

IMAGE_ARGUMENTS = ("image", "images", "reference_images")

_NEEDS_AN_IMAGE = re.compile("Img2Img|I2I|Edit|Pix2Pix|Inpaint|Fill|Upscale|Refiner|Layered")
_LOAD_ARGUMENTS = {"variant", "use_safetensors", "custom_pipeline", "custom_revision", "disable_mmap"}


def load_pipeline(task: Task, devices: list[torch.device]) -> DiffusionPipeline:
    dit = dit_of(task)
    offload = Options.of(dit).offload
    with weights_must_fit(f"dit.model={dit.model}", memory_advice(task)):
        pipe = _from_pretrained(task, devices)
        if not _serves(type(pipe), task):
            raise SettingsError(_cannot_serve(type(pipe).__name__, task))
        pipe.set_progress_bar_config(disable=True)
        repair(pipe)
        if task.platform == "cpu":
            tune_for_cpu(pipe)
        elif offload:
            # Loading a LoRA calls this method again with no device, which would mean the first card.
            method = f"enable_{offload}_cpu_offload"
            setattr(pipe, method, partial(getattr(pipe, method), device=devices[0]))
            getattr(pipe, method)()
        elif len(devices) == 1:
            pipe.to(devices[0])
    return pipe


def memory_advice(task: Task) -> str:
    if task.platform == "cpu":
        return "Try dit.dtype=bfloat16 or a smaller model."
    return "Try dit.options.offload=model or sequential, dit.quantization or more dit.devices."


def _from_pretrained(task: Task, devices: list[torch.device]) -> DiffusionPipeline:
    dit = dit_of(task)
    options = Options.of(dit)
    source = {"revision": dit.revision, "trust_remote_code": task.trust_remote_code}
    variant = options.load.get("variant")
    try:
        index = DiffusionPipeline.load_config(dit.model, revision=dit.revision)
        loader = _choose_class(index, options, task)
        _check_load_arguments(options, index, loader)
        folder = Path(str(dit.model))
        if not folder.is_dir():
            folder = Path(DiffusionPipeline.download(dit.model, **source, **options.load))
        dtype = getattr(torch, dit.dtype) if dit.dtype else default_dtype(folder, variant, devices[0])
        if task.platform == "cpu":
            components = [folder / name for name in index.keys() - options.load.keys()]
            require_main_memory(loaded_bytes(components, variant, dtype))
        arguments = {"dtype": dtype, **source, **options.load}
        if dit.quantization:
            arguments["quantization_config"] = _quantization(dit.quantization, dtype, index)
        if len(devices) > 1:
            free = {device.index: torch.accelerator.get_memory_info(device)[0] for device in devices}
            arguments |= {"device_map": "balanced", "max_memory": free}
        with (
            # Quantized weights land on the current device, and 8-bit ones cannot be moved.
            torch.accelerator.device_index(devices[0].index if dit.quantization else None),
            strict_loading(str(dit.model), options.unused_weights),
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


def _choose_class(index: dict[str, Any], options: Options, task: Task) -> Any:
    if options.pipeline:
        if not hasattr(diffusers, options.pipeline):
            raise SettingsError(f"dit.options.pipeline={options.pipeline} is not a class of diffusers.")
        return getattr(diffusers, options.pipeline)
    name = index["_class_name"]
    if not isinstance(name, str) or "custom_pipeline" in options.load:
        return DiffusionPipeline  # The code comes with the checkpoint.
    if not hasattr(diffusers, name):
        raise SettingsError(f"diffusers {diffusers.__version__} has no {name}. Upgrade diffusers.")
    # AutoPipeline comes last: it imports every pipeline, which takes seconds, and it misses some.
    for sibling in (name, name.replace("Pipeline", "Img2ImgPipeline"), name.replace("Img2Img", "")):
        if hasattr(diffusers, sibling) and _serves(getattr(diffusers, sibling), task):
            return getattr(diffusers, sibling)
    from diffusers.pipelines import auto_pipeline as auto

    text2img, img2img = auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING, auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING
    wanted = img2img if task.preset.takes_images else text2img
    for classes in (text2img, img2img, auto.AUTO_INPAINT_PIPELINES_MAPPING):
        for family, member in classes.items():
            if member.__name__ == name and family in wanted:
                return wanted[family]
    raise SettingsError(_cannot_serve(name, task))


def _serves(pipeline: type, task: Task) -> bool:
    parameters = inspect.signature(pipeline.__call__).parameters.keys()
    if not parameters >= {"prompt", "generator"} or "num_frames" in parameters:
        return False
    if task.preset.takes_images:
        return not parameters.isdisjoint(IMAGE_ARGUMENTS)
    return not _NEEDS_AN_IMAGE.search(pipeline.__name__)


def _cannot_serve(name: str, task: Task) -> str:
    return (
        f"dit.model={dit_of(task).model} is a {name}, which cannot do {task.preset.modality}. "
        "Choose another model, or name a diffusers class that can in dit.options.pipeline."
    )


def _check_load_arguments(options: Options, index: dict[str, Any], loader: type) -> None:
    # `from_pretrained` only logs the arguments that it does not know.
    known = _LOAD_ARGUMENTS | {*inspect.signature(loader).parameters, *index}
    for name in sorted(options.load.keys() - known):
        choices = ", ".join(sorted(choice for choice in known if not choice.startswith("_")))
        raise SettingsError(f"dit.options.load.{name} is not a loading argument. Choose from: {choices}.")


def _quantization(backend: str, dtype: torch.dtype, index: dict[str, Any]) -> Any:
    arguments = QUANTIZATIONS[backend] | {"bnb_4bit_compute_dtype": dtype}
    denoisers = [name for name in DENOISERS if name in index]
    if not denoisers:
        raise SettingsError("dit.quantization needs a pipeline with a transformer or a unet. Remove it.")
    return diffusers.PipelineQuantizationConfig(
        quant_mapping={name: diffusers.BitsAndBytesConfig(**arguments) for name in denoisers}
    )
