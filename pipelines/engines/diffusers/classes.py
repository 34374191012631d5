"""Which of a family's pipeline classes does a task: with or without a picture, a mask or a ControlNet."""

import inspect
import re
from typing import Any

import diffusers
from diffusers import DiffusionPipeline

from pipelines.engines.diffusers.models import controlnet_class
from pipelines.engines.diffusers.options import Options, dit_of
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

IMAGE_ARGUMENTS = ("image", "images", "reference_images")

_NEEDS_AN_IMAGE = re.compile("Img2Img|I2I|Edit|Pix2Pix|Inpaint|Fill|Upscale|Refiner|Layered")


def choose_class(index: dict[str, Any], task: Task) -> Any:
    dit = dit_of(task)
    options = Options.of(dit)
    if options.pipeline:
        if not hasattr(diffusers, options.pipeline):
            raise SettingsError(f"dit.options.pipeline={options.pipeline} is not a class of diffusers.")
        return getattr(diffusers, options.pipeline)
    name = index["_class_name"]
    if not isinstance(name, str) or "custom_pipeline" in options.load:
        return DiffusionPipeline  # The code comes with the checkpoint.
    if not hasattr(diffusers, name):
        raise SettingsError(f"diffusers {diffusers.__version__} has no {name}. Upgrade diffusers.")
    family = re.sub("(Img2Img|Inpaint)?Pipeline$", "", name)
    if dit.controlnet and "ControlNet" not in family:
        family += "ControlNetUnion" if "Union" in controlnet_class(dit).__name__ else "ControlNet"
    use = "Inpaint" if "mask" in task.conditions else "Img2Img" if task.preset.takes_images else ""
    for sibling in (name, f"{family}{use}Pipeline"):
        if hasattr(diffusers, sibling) and serves(getattr(diffusers, sibling), task):
            return getattr(diffusers, sibling)
    # AutoPipeline comes last: it imports every pipeline, which takes seconds, and it misses some.
    from diffusers.pipelines import auto_pipeline as auto

    by_use = {
        "": auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
        "Img2Img": auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
        "Inpaint": auto.AUTO_INPAINT_PIPELINES_MAPPING,
    }
    for classes in by_use.values():
        for key, member in classes.items():
            if member.__name__ == name and key in by_use[use] and serves(by_use[use][key], task):
                return by_use[use][key]
    raise cannot_serve(name, task)


def control_argument(pipeline: type, task: Task) -> str | None:
    """Stable Diffusion's ControlNets call it `image`, where there is no other."""
    parameters = inspect.signature(pipeline.__call__).parameters
    if "control_image" in parameters:
        return "control_image"
    is_free = "image" in parameters and not task.preset.takes_images
    return "image" if is_free and "controlnet" in inspect.signature(pipeline).parameters else None


def serves(pipeline: type, task: Task) -> bool:
    parameters = inspect.signature(pipeline.__call__).parameters.keys()
    if not parameters >= {"prompt", "generator"} or "num_frames" in parameters:
        return False
    if "mask" in task.conditions and "mask_image" not in parameters:
        return False
    if "control" in task.conditions and control_argument(pipeline, task) is None:
        return False
    if dit_of(task).controlnet and "controlnet" not in inspect.signature(pipeline).parameters:
        return False
    if task.preset.takes_images:
        return not parameters.isdisjoint(IMAGE_ARGUMENTS)
    return not _NEEDS_AN_IMAGE.search(pipeline.__name__)


def cannot_serve(name: str, task: Task) -> SettingsError:
    dit = dit_of(task)
    given = [f"data.{role}_column" for role in task.conditions] + ["dit.controlnet"] * bool(dit.controlnet)
    work = task.preset.modality + f" with {' and '.join(given)}" * bool(given)
    first = "Set dit.controlnet, choose" if "control" in task.conditions and not dit.controlnet else "Choose"
    return SettingsError(
        f"dit.model={dit.model} is a {name}, which cannot do {work}. "
        f"{first} another model, or name a diffusers class that can in dit.options.pipeline."
    )
