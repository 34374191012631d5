"""A model that costs nothing, for genbatch and its peers alike."""

import functools
import io
import os
from pathlib import Path

from PIL import Image

PHOTOS = 16


@functools.cache
def _photo(number: int) -> Image.Image:
    return Image.open(Path(os.environ["BENCHMARK_PHOTOS"], f"{number}.bmp")).convert("RGB")


def picture(row: int) -> Image.Image:
    if counter := os.environ.get("BENCHMARK_COUNT"):  # It gains a byte for each picture, from any process.
        with open(counter, "ab") as file:
            file.write(b".")
    return _photo(row % PHOTOS)


def answer(prompt: str) -> str:
    return prompt.upper()


def png(row: int, fast: bool) -> bytes:
    if fast:
        from imagecodecs import PNG, png_encode

        return bytes(png_encode(picture(row), strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.PAETH))
    buffer = io.BytesIO()
    picture(row).save(buffer, "png")
    return buffer.getvalue()
