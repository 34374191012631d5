import io
import random

import pytest
from PIL import Image

from jobs.store.images import encode_image


@pytest.mark.parametrize("image_format", ["png", "webp"])
def test_png_and_webp_lose_nothing(image_format):
    image = Image.frombytes("RGB", (16, 16), random.Random(0).randbytes(768))
    assert Image.open(io.BytesIO(encode_image(image, image_format))).tobytes() == image.tobytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1"])
@pytest.mark.parametrize("info", [{}, {"icc_profile": b"profile"}])
def test_a_png_keeps_its_mode_and_colours(mode, info):
    image = Image.frombytes("RGB", (7, 3), random.Random(0).randbytes(63)).convert(mode)
    image.info = info
    stored = Image.open(io.BytesIO(encode_image(image, "png")))
    assert (stored.mode, stored.info) == (mode, info)
    assert stored.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()
