"""Settings and rows in one pipeline's own terms. What the pipeline would ignore is refused."""

import inspect
import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from pipelines.contract import Overrides, Request, Size
from pipelines.engines.diffusers import drawn_prompt
from pipelines.engines.diffusers.classes import IMAGE_ARGUMENTS, control_argument
from pipelines.engines.diffusers.loading import denoiser_of
from pipelines.engines.diffusers.options import Options, dit_of
from pipelines.settings import Task
from prompt_utils.errors import RowError, SettingsError

# Editors that read a list of images as the references of one prompt. No signature tells this.
_SEVERAL_IMAGES = re.compile("Flux2|EditPlus|QwenImage21|ZImageOmni|GlmImage|Ideogram46|BriaFibo2")
# Editors known to give every prompt of a batch the same references, with no noise in common.
_SHARED_IMAGES = re.compile("Flux2(Klein)?Pipeline")
# Those known to give each prompt of a batch its own mask and control picture. Others read a list otherwise.
_OWN_CONDITIONS = re.compile(
    "((StableDiffusion(XL)?|Flux)(ControlNet)?(Img2Img|Inpaint)?|QwenImage(ControlNet|Inpaint)|ZImageInpaint)"
    "Pipeline"
)
_ASPECT_TOLERANCE = 0.02  # For a mask that was scaled, and rounded.


@dataclass(frozen=True, slots=True)
class Drawing:
    """A request that the pipeline can honour."""

    request: Request
    prompt: str
    values: Overrides  # The row's own values over the job's.
    images: Sequence[Image.Image]
    group: Hashable | None  # Drawings of one group can share a call. None shares with no other.
    pixels: int  # An estimate, where the pipeline chooses the size.
    typed_size: Size | None  # The size that the user asked for, which the picture must have.


class Arguments:
    """Raises SettingsError if the pipeline cannot honour the job's own settings."""

    def __init__(self, pipe: DiffusionPipeline, task: Task) -> None:
        dit = dit_of(task)
        self._pipe = pipe
        self._name = type(pipe).__name__
        self._job = Overrides(dit.fixed_size, dit.steps, dit.guidance, dit.negative_prompt)
        self._fixed = Options.of(dit).call | ({} if dit.strength is None else {"strength": dit.strength})
        self._defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(pipe.__call__).parameters.items()
            if parameter.kind is not parameter.VAR_KEYWORD
        }
        # Some refuse `1` where they take `1.0`.
        whole = [
            n
            for n, value in self._fixed.items()
            if (type(value), type(self._defaults.get(n))) == (int, float)
        ]
        self._fixed |= {name: float(self._fixed[name]) for name in whole}
        self._conditions = {
            role: "mask_image" if role == "mask" else str(control_argument(type(pipe), task))
            for role in task.conditions
        }
        self._config = getattr(denoiser_of(pipe), "config", {})
        self._embeds_guidance = any(map(self._config.get, ("guidance_embeds", "time_cond_proj_dim")))
        self._guidance = self._guidance_argument()
        self._image = next((name for name in IMAGE_ARGUMENTS if name in self._defaults), "image")
        # Image-to-image repaints one noised image per prompt. An editor only looks at its images.
        self._repaints = task.preset.takes_images and "strength" in self._defaults
        self._multiple = self._size_multiple()
        self._check_fixed()
        try:
            self._check(self._job)
        except RowError as error:
            raise SettingsError(f"dit.{str(error).removeprefix('unsupported ')}") from None
        if dit.guidance_until is not None and not self._has_negative_branch(self._job):
            raise SettingsError(
                f"dit.guidance_until: this {self._name} runs no negative branch with these settings, "
                "so there is none to skip. Remove it."
            )

    def plan(self, request: Request) -> Drawing:
        """Raises RowError if the pipeline cannot honour the row."""
        own, job, images = request.overrides, self._job, request.images
        values = Overrides(
            own.size or job.size,
            job.steps if own.steps is None else own.steps,
            job.guidance if own.guidance is None else own.guidance,
            job.negative_prompt if own.negative_prompt is None else own.negative_prompt,
        )
        self._check(values)
        if len(images) > 1 and (self._repaints or not _SEVERAL_IMAGES.search(self._name)):
            raise RowError(f"too many images: {self._name} takes one, and the row has {len(images)}.")
        if request.mask:
            _require_same_shape(request.mask, images[0])
        typed_size = values.size
        size = typed_size or self._unasked_size(request)
        values = replace(values, size=size)
        group: Hashable = values
        if images and self._repaints:
            if size and not self._value("use_resolution_binning"):
                images = [images[0].resize(size, Image.Resampling.LANCZOS)]
            group = values, images[0].size
        elif images:
            group = (values, *map(id, images)) if _SHARED_IMAGES.search(self._name) else None
        if self._conditions and not _OWN_CONDITIONS.fullmatch(self._name):
            group = None
        pixels = math.prod(size or (images[0].size if images else self.default_size))
        return Drawing(request, drawn_prompt(request), values, images, group, pixels, typed_size)

    def for_batch(self, batch: Sequence[Drawing]) -> dict[str, Any]:
        def each(items: list[Any]) -> Any:
            return items if len(items) > 1 else items[0]  # Some pipelines take no lists.

        values, images = batch[0].values, batch[0].images
        call = self._fixed | {
            "prompt": each([drawing.prompt for drawing in batch]),
            "generator": each([torch.Generator().manual_seed(drawing.request.seed) for drawing in batch]),
            # A tensor stays on the device until it is bytes, and still shows its NaNs.
            "output_type": "pt" if hasattr(self._pipe, "image_processor") else "np",
        }
        if images and self._repaints:
            call[self._image] = each([drawing.images[0] for drawing in batch])
        elif images:
            call[self._image] = list(images) if _SEVERAL_IMAGES.search(self._name) else images[0]
        for role, argument in self._conditions.items():
            call[argument] = each([getattr(drawing.request, role) for drawing in batch])
        if values.size and "width" in self._defaults:
            call["width"], call["height"] = values.size
            if "max_area" in self._defaults:  # Kontext would scale the size to this area.
                call.setdefault("max_area", math.prod(values.size))
        if values.steps is not None:
            call["num_inference_steps"] = values.steps
            if values.steps != 2 and "intermediate_timesteps" in self._defaults:
                call.setdefault("intermediate_timesteps", None)  # Sana Sprint's default fits two steps.
        if values.guidance is not None:
            call[str(self._guidance)] = values.guidance
        if (negative := self._negative_prompt(values)) is not None:
            call["negative_prompt"] = each([negative] * len(batch))
        return call

    @property
    def default_size(self) -> Size:
        """Roughly what the pipeline draws when it is given no size."""
        latent = getattr(self._pipe, "default_sample_size", None) or self._config.get("sample_size")
        side = latent * getattr(self._pipe, "vae_scale_factor", 1) if isinstance(latent, int) else 1024
        side = self._defaults.get("width") or side
        return side, side

    def _value(self, name: str | None) -> Any:
        return (self._defaults | self._fixed).get(str(name))

    def _guidance_argument(self) -> str | None:
        # Where both exist, `guidance_scale` only feeds an embedding, which the model may lack.
        if "true_cfg_scale" in self._defaults and not self._embeds_guidance:
            return "true_cfg_scale"
        return next(
            (name for name in ("guidance_scale", "distilled_guidance_scale") if name in self._defaults), None
        )

    def _uses_negative_prompt(self, guidance: float | None) -> bool:
        """Whether classifier-free guidance runs."""
        scale = self._value(self._guidance) if guidance is None else guidance
        if "true_cfg_scale" in self._defaults:
            return (scale if self._guidance == "true_cfg_scale" else self._value("true_cfg_scale")) > 1
        if self._guidance != "guidance_scale" or scale is None:
            return True
        # The threshold is 0 for some pipelines and 1 for others, and distilled ones never pass it.
        self._pipe._guidance_scale = scale
        return getattr(self._pipe, "do_classifier_free_guidance", scale > 1)

    def _has_negative_branch(self, values: Overrides) -> bool:
        if "true_cfg_scale" in self._defaults:
            return self._negative_prompt(values) is not None
        can_guide = hasattr(type(self._pipe), "do_classifier_free_guidance")
        return can_guide and self._uses_negative_prompt(values.guidance)

    def _negative_prompt(self, values: Overrides) -> str | None:
        if "negative_prompt" not in self._defaults or not self._uses_negative_prompt(values.guidance):
            return None
        asked = "true_cfg_scale" in self._fixed or (
            self._guidance == "true_cfg_scale" and values.guidance is not None
        )
        # `true_cfg_scale` does nothing without a negative prompt. A space is the customary empty one.
        return " " if asked and values.negative_prompt is None else values.negative_prompt

    def _size_multiple(self) -> int:
        if self._value("use_resolution_binning"):
            return 1  # It draws at the nearest size that it was trained on, then resizes.
        processor = getattr(getattr(self._pipe, "image_processor", None), "config", {})
        patch = self._config.get("patch_size")
        latent = getattr(self._pipe, "vae_scale_factor", 1) * (patch if isinstance(patch, int) else 1)
        return max(latent, processor.get("vae_scale_factor", 1))

    def _unasked_size(self, request: Request) -> Size | None:
        """The AR stage's choice, or an input picture's size. Nobody typed these, so they may round."""
        size = request.thought.size if request.thought and self._takes_size else None
        if size is None and request.images and (self._repaints or request.mask):
            size = request.images[0].size
        if size is None and request.control and self._takes_size:
            size = request.control.size
        return None if size is None else self._round_down(size)

    def _round_down(self, size: Size) -> Size:
        width, height = (max(side // self._multiple, 1) * self._multiple for side in size)
        return width, height

    @property
    def _takes_size(self) -> bool:
        return "width" in self._defaults or self._repaints

    def _check_fixed(self) -> None:
        if "strength" in self._fixed and not self._repaints:
            raise SettingsError(f"dit.strength: {self._name} edits without one. Remove it.")
        for name in sorted(self._fixed.keys() & {self._guidance, "guidance_scale"}):
            raise SettingsError(f"dit.options.{name} is not for setting by hand. Use dit.guidance.")
        for name in sorted(self._fixed.keys() - self._defaults.keys()):
            choices = ", ".join(self._defaults)
            raise SettingsError(
                f"dit.options.{name} is not an argument of {self._name}. It takes: {choices}."
            )

    def _check(self, values: Overrides) -> None:
        name, guidance = self._name, values.guidance
        if values.size and not self._takes_size:
            raise RowError(f"unsupported size: {name} chooses the size itself. Remove it.")
        if values.size and values.size != (rounded := self._round_down(values.size)):
            raise RowError(
                f"unsupported size: {name} needs multiples of {self._multiple}. "
                f"Use {rounded[0]}x{rounded[1]} rather than {values.size[0]}x{values.size[1]}."
            )
        steps, strength = values.steps or self._value("num_inference_steps"), self._value("strength")
        if self._repaints and steps and strength is not None and steps * strength < 1:
            raise RowError(
                f"unsupported steps: dit.strength={strength:g} leaves none of the {steps} steps. Raise one."
            )
        if guidance is not None and self._guidance is None:
            raise RowError(f"unsupported guidance: {name} takes none. Remove it.")
        # Both 0 and 1 are common ways to ask for no guidance.
        if guidance not in (None, 0, 1) and not (
            self._embeds_guidance or self._uses_negative_prompt(guidance)
        ):
            raise RowError(f"unsupported guidance: this {name} would ignore {guidance:g}. Use 1 for none.")
        if values.negative_prompt and "negative_prompt" not in self._defaults:
            raise RowError(f"unsupported negative_prompt: {name} takes none. Remove it.")
        if values.negative_prompt and not self._uses_negative_prompt(guidance):
            embedded = self._embeds_guidance and "true_cfg_scale" in self._defaults
            raise RowError(
                f"unsupported negative_prompt: {name} ignores it without classifier-free guidance. "
                f"Remove it, or raise {'dit.options.true_cfg_scale' if embedded else 'dit.guidance'}."
            )


def _require_same_shape(mask: Image.Image, image: Image.Image) -> None:
    """The pipeline would stretch it, and repaint another part than was meant."""
    if not math.isclose(mask.width * image.height, image.width * mask.height, rel_tol=_ASPECT_TOLERANCE):
        sizes = f"it is {mask.width}x{mask.height}, and the picture {image.width}x{image.height}"
        raise RowError(f"mask of another shape: {sizes}.")
