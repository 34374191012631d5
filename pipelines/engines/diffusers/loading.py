"""From a hub id or folder to a pipeline of the right class on its devices."""

import inspect
import re
from collections import Counter
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from transformers.modeling_utils import load_state_dict

from pipelines.engines.devices import find_devices
from pipelines.engines.diffusers.cpu import tune_for_cpu
from pipelines.engines.diffusers.options import QUANTIZATIONS, Options, dit_of
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

DENOISERS = ("transformer", "unet")
IMAGE_ARGUMENTS = ("image", "images", "reference_images")

_NEEDS_AN_IMAGE = re.compile("Img2Img|I2I|Edit|Pix2Pix|Inpaint|Fill|Upscale|Refiner|Layered")
_LOAD_ARGUMENTS = {"variant", "use_safetensors", "custom_pipeline", "custom_revision", "disable_mmap"}


def load_pipeline(task: Task) -> DiffusionPipeline:
    dit = dit_of(task)
    options = Options.of(dit)
    devices = find_devices(task.platform, dit_of(task).devices, "dit.devices")
    source = {"revision": dit.revision, "trust_remote_code": task.trust_remote_code}
    try:
        index = DiffusionPipeline.load_config(dit.model, revision=dit.revision)
        loader = _choose_class(index, options, task)
        _check_load_arguments(options, index, loader)
        folder = Path(str(dit.model))
        if not folder.is_dir():
            folder = Path(DiffusionPipeline.download(dit.model, **source, **options.load))
        dtype = getattr(torch, dit.dtype) if dit.dtype else stored_dtype(folder, options.load.get("variant"))
        arguments = {"dtype": dtype, **source, **options.load}
        if dit.quantization:
            arguments["quantization_config"] = _quantization(dit.quantization, dtype, index)
        if len(devices) > 1:
            free = {device.index: torch.accelerator.get_memory_info(device)[0] for device in devices}
            arguments |= {"device_map": "balanced", "max_memory": free}
        # Quantized weights land on the current device, and 8-bit ones cannot be moved.
        with torch.accelerator.device_index(devices[0].index if dit.quantization else None):
            pipe = loader.from_pretrained(str(folder), **arguments)
    except SettingsError:
        raise
    except (OSError, ValueError, ImportError) as error:
        advice = "\nInstall the `vision` extra of genbatch." if "torchvision" in str(error).lower() else ""
        message = f"dit.model={dit.model} cannot be loaded as a diffusers pipeline: {str(error).strip()}"
        raise SettingsError(message + advice) from error
    if not _serves(type(pipe), task):
        raise SettingsError(_cannot_serve(type(pipe).__name__, task))
    pipe.set_progress_bar_config(disable=True)
    if task.platform == "cpu":
        tune_for_cpu(pipe)
    elif options.offload:
        getattr(pipe, f"enable_{options.offload}_cpu_offload")(device=devices[0])
    elif len(devices) == 1:
        pipe.to(devices[0])
    return pipe


def denoiser_of(pipe: DiffusionPipeline) -> Any:
    return next((getattr(pipe, name) for name in DENOISERS if getattr(pipe, name, None) is not None), None)


def stored_dtype(folder: Path, variant: str | None = None) -> torch.dtype:
    """The dtype of most of the denoiser's weights. Few pipelines work with components that differ."""
    counts: Counter[torch.dtype] = Counter()
    for name in DENOISERS:
        for file in [*folder.glob(f"{name}/*.safetensors")] or folder.glob(f"{name}/*.bin"):
            if file.stem.partition(".")[2].split("-")[0] == (variant or ""):
                for weight in load_state_dict(str(file), map_location="meta").values():
                    counts[weight.dtype] += weight.numel()
    return max((torch.float32, torch.bfloat16, torch.float16), key=counts.__getitem__)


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

    takes_images = task.preset.takes_images
    classes = (
        auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING if takes_images else auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING
    )
    if relative := auto._get_task_class(classes, name, throw_error_if_not_exist=False):
        return relative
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
