"""Between PIL images and the VAE's pixels."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipelines.contract import Size
from prompt_utils.errors import RowError

_LANCZOS = Image.Resampling.LANCZOS
_MAX_ELONGATION = 100  # Covering a bucket with a thinner strip would take gigabytes.


def fit(image: Image.Image, size: Size, stretch: bool) -> Image.Image:
    """Stretch the image to a bucket, or cover the bucket and crop. It rounds as the reference does."""
    if stretch:
        return image.resize(size, _LANCZOS)
    if max(image.size) > _MAX_ELONGATION * min(image.size):
        raise RowError(f"image too narrow: {image.width}x{image.height}")
    width, height = size
    scale = max(width / image.width, height / image.height)
    cover = image.resize((round(scale * image.width), round(scale * image.height)), _LANCZOS)
    left, top = round((cover.width - width) / 2), round((cover.height - height) / 2)
    return cover.crop((left, top, left + width, top + height))


def unstretch(image: Image.Image, original: Size, base: int) -> Image.Image:
    """Give a drawn image its input's shape back, at an area of `base` squared."""
    width, height = original
    if abs(height / width - image.height / image.width) < 0.01:
        return image
    scale = base / math.sqrt(width * height)
    return image.resize((max(1, round(scale * width)), max(1, round(scale * height))), _LANCZOS)


def to_bytes(image: Image.Image) -> Tensor:
    """uint8 [3, height, width]"""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    if not pixels.isfinite().all():
        raise RowError("image overflowed: use dtype bfloat16 or float32")
    levels = (255 * (pixels / 2 + 0.5).clamp(0, 1)).round().to(torch.uint8)
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())
