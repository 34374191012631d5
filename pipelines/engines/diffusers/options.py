"""`dit.options`, and the settings that can be refused before anything is loaded."""

import difflib
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipelines.engines.diffusers.families import check_speedups
from pipelines.engines.diffusers.weight_files import HubWeights, files_of_model, find_weights
from pipelines.settings import DitSettings, Task
from prompt_utils.errors import SettingsError

# The keys are diffusers' names for its backends, and the values are their arguments.
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "bitsandbytes_4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "bitsandbytes_8bit": {"load_in_8bit": True},
}
FP8 = "fp8"  # By torchao, for the weights alone.
OFFLOADS = ("model", "sequential")

# Arguments that the engine fills in itself, and the setting to use instead.
_TAKEN = {
    "prompt": "prompt or data.path",
    "image": "data.image_column",
    "mask_image": "data.mask_column",
    "control_image": "data.control_column",
    "generator": "seed",
    "latents": "seed",
    "num_images_per_prompt": "samples",
    "output_type": "output.image_format",
    "return_dict": "output.image_format",
    "num_inference_steps": "dit.steps",
    "width": "dit.size",
    "height": "dit.size",
    "negative_prompt": "dit.negative_prompt",
    "strength": "dit.strength",
}


@dataclass(frozen=True)
class Options:
    pipeline: str | None = None  # A diffusers class to load the checkpoint with.
    offload: str | None = None
    compile: bool | None = None  # None: once the job has run long enough to repay it.
    unused_weights: list[str] = field(default_factory=list)  # Prefixes of weights that may be left over.
    load: dict[str, Any] = field(default_factory=dict)  # For `from_pretrained`.
    scheduler: dict[str, Any] = field(default_factory=dict)  # For the scheduler's `from_config`.
    call: dict[str, Any] = field(default_factory=dict)  # Every other key: for the pipeline's call.

    @classmethod
    def of(cls, dit: DitSettings) -> "Options":
        call = dict(dit.options)
        names = ("pipeline", "offload", "compile", "unused_weights", "load", "scheduler")
        own = {name: call.pop(name) for name in names if name in call}
        return cls(**own, call=call)


def dit_of(task: Task) -> DitSettings:
    assert task.dit is not None, "The diffusers engine runs only the image stage."
    return task.dit


def check(task: Task) -> None:
    dit = dit_of(task)
    options = Options.of(dit)
    if dit.quantization not in (None, FP8, *QUANTIZATIONS):
        raise SettingsError(
            f"dit.quantization={dit.quantization} is not available with the diffusers engine. Choose from: "
            f"{FP8}, {', '.join(QUANTIZATIONS)}. A checkpoint that is already quantized needs no setting."
        )
    if dit.strength is not None and not task.preset.takes_images:
        raise SettingsError("dit.strength applies only to modality=img2img. Remove it.")
    if options.offload not in (None, *OFFLOADS):
        raise SettingsError(f"dit.options.offload={options.offload}: choose from {', '.join(OFFLOADS)}.")
    if not isinstance(options.compile, bool | None):
        raise SettingsError(f"dit.options.compile={options.compile}: choose from true, false, null.")
    if not isinstance(options.load, dict):
        raise SettingsError("dit.options.load holds named arguments, as in dit.options.load.variant=fp16.")
    if not isinstance(options.scheduler, dict):
        raise SettingsError(
            "dit.options.scheduler holds named arguments, such as use_karras_sigmas. "
            "Name the class in dit.scheduler."
        )
    unused = options.unused_weights
    if not (isinstance(unused, list) and all(prefix and isinstance(prefix, str) for prefix in unused)):
        raise SettingsError("dit.options.unused_weights is a list of the starts of names, as in [ema.].")
    if "custom_pipeline" in options.load and not task.trust_remote_code:
        raise SettingsError("dit.options.load.custom_pipeline runs its code. Set trust_remote_code=true.")
    placed = {
        "devices": dit.devices,
        "quantization": dit.quantization in QUANTIZATIONS,
        "options.offload": options.offload,
    }
    for name, value in placed.items():
        if value and task.platform == "cpu":
            raise SettingsError(f"dit.{name} needs an accelerator, and platform=cpu. Remove it.")
    if options.offload and len(dit.devices or ()) > 1:
        raise SettingsError("dit.options.offload works with one device. Remove it, or shorten dit.devices.")
    for name in sorted(options.call.keys() & _TAKEN.keys()):
        raise SettingsError(f"dit.options.{name} is set by the engine. Use {_TAKEN[name]}.")
    check_speedups(dit)
    _check_models(task, options)
    if dit.scheduler:
        _check_scheduler(dit.scheduler)


def _check_models(task: Task, options: Options) -> None:
    dit = dit_of(task)
    if dit.controlnet and "control" not in task.conditions:
        raise SettingsError(
            "dit.controlnet needs a picture to follow. Name its column in data.control_column."
        )
    if dit.controlnet and len(dit.devices or ()) > 1:
        raise SettingsError("dit.controlnet works with one device. Shorten dit.devices.")
    for name, source in dit.added_models.items():
        if not HubWeights.named(source):
            files_of_model(find_weights(source), options.load.get("variant"), f"dit.{name}={source}")


def _check_scheduler(name: str) -> None:
    """The names are read from the library's index, since importing it takes seconds."""
    if (library := find_spec("diffusers")) is None:
        return
    index = Path(str(library.origin)).with_name("schedulers") / "__init__.py"
    known = sorted(set(re.findall(r'"(\w+Scheduler)"', index.read_text("utf-8"))))
    if name not in known:
        close = [each for each in known if each.lower().startswith(name.lower())]
        close = close[:4] or difflib.get_close_matches(name, known)
        advice = f"Did you mean {' or '.join(close)}?" if close else "Name one such as DDIMScheduler."
        raise SettingsError(f"dit.scheduler={name} is not a scheduler class of diffusers. {advice}")
