"""`dit.options`, and the settings that can be refused before anything is loaded."""

from dataclasses import dataclass, field
from typing import Any

from pipelines.settings import DitSettings, Task
from prompt_utils.errors import SettingsError

# The keys are diffusers' names for its backends, and the values are their arguments.
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "bitsandbytes_4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "bitsandbytes_8bit": {"load_in_8bit": True},
}
OFFLOADS = ("model", "sequential")

# Arguments that the engine fills in itself, and the setting to use instead.
_TAKEN = {
    "prompt": "prompt or data.path",
    "image": "data.image_column",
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
    call: dict[str, Any] = field(default_factory=dict)  # Every other key: for the pipeline's call.

    @classmethod
    def of(cls, dit: DitSettings) -> "Options":
        call = dict(dit.options)
        names = ("pipeline", "offload", "compile", "unused_weights", "load")
        own = {name: call.pop(name) for name in names if name in call}
        return cls(**own, call=call)


def dit_of(task: Task) -> DitSettings:
    assert task.dit is not None, "The diffusers engine runs only the image stage."
    return task.dit


def check(task: Task) -> None:
    dit = dit_of(task)
    options = Options.of(dit)
    if dit.quantization not in (None, *QUANTIZATIONS):
        raise SettingsError(
            f"dit.quantization={dit.quantization} is not available with the diffusers engine. Choose from: "
            f"{', '.join(QUANTIZATIONS)}. A checkpoint that is already quantized needs no setting."
        )
    if dit.strength is not None and not task.preset.takes_images:
        raise SettingsError("dit.strength applies only to modality=img2img. Remove it.")
    if options.offload not in (None, *OFFLOADS):
        raise SettingsError(f"dit.options.offload={options.offload}: choose from {', '.join(OFFLOADS)}.")
    if not isinstance(options.compile, bool | None):
        raise SettingsError(f"dit.options.compile={options.compile}: choose from true, false, null.")
    if not isinstance(options.load, dict):
        raise SettingsError("dit.options.load holds named arguments, as in dit.options.load.variant=fp16.")
    unused = options.unused_weights
    if not (isinstance(unused, list) and all(prefix and isinstance(prefix, str) for prefix in unused)):
        raise SettingsError("dit.options.unused_weights is a list of the starts of names, as in [ema.].")
    if "custom_pipeline" in options.load and not task.trust_remote_code:
        raise SettingsError("dit.options.load.custom_pipeline runs its code. Set trust_remote_code=true.")
    placed = {"devices": dit.devices, "quantization": dit.quantization, "options.offload": options.offload}
    for name, value in placed.items():
        if value and task.platform == "cpu":
            raise SettingsError(f"dit.{name} needs an accelerator, and platform=cpu. Remove it.")
    if options.offload and len(dit.devices or ()) > 1:
        raise SettingsError("dit.options.offload works with one device. Remove it, or shorten dit.devices.")
    for name in sorted(options.call.keys() & _TAKEN.keys()):
        raise SettingsError(f"dit.options.{name} is set by the engine. Use {_TAKEN[name]}.")
