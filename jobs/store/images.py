"""Turning a result's image into the bytes that are stored."""

import io
import zlib
from typing import Any

from PIL.Image import Image

IMAGE_FORMATS: dict[str, dict[str, Any]] = {
    "png": {"compress_type": zlib.Z_RLE},  # For what `_quick_png` cannot keep.
    "webp": {"lossless": True, "method": 0, "quality": 0},
    "jpeg": {"quality": 95, "subsampling": 0},
}


def encode_image(image: Image, image_format: str) -> bytes:
    is_bare_rgb = image.mode == "RGB" and image.info.keys().isdisjoint(("icc_profile", "transparency"))
    if image_format == "png" and is_bare_rgb:
        return _quick_png(image)
    buffer = io.BytesIO()
    image.save(buffer, image_format, **IMAGE_FORMATS[image_format])
    return buffer.getvalue()


def _quick_png(image: Image) -> bytes:
    """One filter and run-length matching: several times faster than Pillow's search, and about as small."""
    import numpy as np
    from imagecodecs import PNG, png_encode

    return bytes(png_encode(np.asarray(image), strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.PAETH))


def is_blank(image: Image) -> bool:
    return image.getcolors(maxcolors=1) is not None
