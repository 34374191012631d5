"""Masks as people save them, brought to 8-bit grey that is white where the picture is repainted."""

import numpy as np
from PIL import Image

from prompt_utils.errors import RowError

_DARK, _LIGHT = 32, 223  # Levels that count as black and as white, after a lossy format.
_PLAIN_SHARE = 0.9  # Of a mask's pixels are black or white. The rest are its soft edges.


def at_full_range(image: Image.Image) -> Image.Image:
    """An array saved as it was may hold 0 and 1, or 0 to 255 in 16 or 32 bits."""
    if image.mode in ("P", "F"):
        return image
    highest = np.asarray(image).max()
    if highest == 1:
        return image.convert("L").point(lambda label: 255 * label)
    return image.convert("L") if image.mode.startswith("I") and highest <= 255 else image


def without_transparency(image: Image.Image, name: str) -> Image.Image:
    """OpenAI's masks are transparent where they repaint, and a paint program's where they do not.

    So the colours must tell by themselves, those that are stored under the transparent pixels included.
    """
    if not image.has_transparency_data:
        return image
    rgba = image.convert("RGBA")
    pixels = np.asarray(rgba)
    alpha = pixels[..., 3]
    if alpha.min() == alpha.max() > 0:
        return rgba.convert("RGB")
    black, white = pixels[..., :3].max(-1) <= _DARK, pixels[..., :3].min(-1) >= _LIGHT
    hidden = alpha == 0
    if black.any() and white.any() and (black | white)[~hidden].sum() >= _PLAIN_SHARE * (~hidden).sum() > 0:
        if not hidden.any():
            return rgba.convert("RGB")
        if black[hidden].all() or (white[hidden].all() and not white[alpha == alpha.max()].any()):
            ground = Image.new("RGBA", image.size, "black" if black[hidden].all() else "white")
            return Image.alpha_composite(ground, rgba).convert("RGB")
    raise RowError(
        f"transparent mask: the colours of {name} do not say which part to repaint, and tools disagree on "
        "whether it is the transparent one. Save it as white on black"
    )
