"""Mend what diffusers' pipelines get wrong in calling their own components."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from diffusers import DiffusionPipeline


def repair(pipe: DiffusionPipeline) -> None:
    for name, component in pipe.components.items():
        is_encoder = name.startswith("text_encoder") and isinstance(component, torch.nn.Module)
        if is_encoder and "mm_token_type_ids" in inspect.signature(type(component).forward).parameters:
            component.register_forward_pre_hook(_mark_image_tokens, with_kwargs=True)
    if hasattr(getattr(pipe, "vae", None), "decode"):
        pipe.vae.decode = _raising_memory_error(pipe.vae.decode)
    repair_denoiser(pipe)


def repair_denoiser(pipe: Any) -> None:
    """For the first denoiser, and for each that replaces it."""
    # Stable Diffusion's pipeline corrects an old UNet's default size, but only the first one's.
    if size := getattr(getattr(pipe, "unet", None), "config", {}).get("sample_size"):
        pipe.unet.register_to_config(sample_size=vars(pipe).setdefault("first_sample_size", size))
    # This pipeline knows a UNet that takes no mask by its 4 channels, whatever the latents have.
    is_inpainting = type(pipe).__name__ == "StableDiffusionInpaintPipeline"
    if is_inpainting and pipe.unet.config.in_channels == pipe.vae.config.latent_channels:
        pipe.unet.register_to_config(in_channels=4)


def _mark_image_tokens(encoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Qwen-Image-Edit drops the processor's marks. Without them an image is numbered like a line of text."""
    if kwargs.get("image_grid_thw") is not None and kwargs.get("mm_token_type_ids") is None:
        tokens = args[0] if args else kwargs.get("input_ids")
        if tokens is not None:
            kwargs["mm_token_type_ids"] = (tokens == encoder.config.image_token_id).int()


def _raising_memory_error(decode: Callable[..., Any]) -> Callable[..., Any]:
    """Sana swallows torch's error here, and then fails for want of an image."""

    @functools.wraps(decode)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        try:
            return decode(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None

    return wrapped
