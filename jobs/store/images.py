"""Turning a result's image into the bytes that are stored."""

import io
import zlib
from typing import Any

from PIL.Image import Image

IMAGE_FORMATS: dict[str, dict[str, Any]] = {
    # Run-length matching is several times faster than zlib's default, at about the same size.
    "png": {"compress_type": zlib.Z_RLE},
    "webp": {"lossless": True, "method": 0, "quality": 0},
    "jpeg": {"quality": 95, "subsampling": 0},
}


def encode_image(image: Image, image_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **IMAGE_FORMATS[image_format])
    return buffer.getvalue()


def is_blank(image: Image) -> bool:
    return image.getcolors(maxcolors=1) is not None
