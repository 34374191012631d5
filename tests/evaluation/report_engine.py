"""An engine whose pictures hold their row and settings, and scorers that read them."""

import re

from PIL import Image, ImageDraw

from pipelines.contract import Result
from tests.quick_engine import QuickEngine

COLOURS = ("red", "green", "blue", "orange")


class Engine(QuickEngine):
    def answer(self, request, task):
        if request.prompt == "refuse":
            return super().answer(request, task)
        if task.dit:
            return Result(request.key, image=self._draw(request, task.dit))
        return Result(request.key, text=f"{task.ar.model} has an answer.")

    @staticmethod
    def _draw(request, dit):
        """The first pixel has the row, the guidance, and the tenth of a checkpoint's step."""
        image = request.images[0].resize((64, 64)) if request.images else Image.new("RGB", (64, 64), "navy")
        colour = next((word for word in request.prompt.split() if word in COLOURS), "white")
        ImageDraw.Draw(image).regular_polygon((32, 32, 20), 3 + request.seed % 4, fill=colour)
        step = int(re.sub(r"\D", "", dit.model) or 0)
        image.putpixel((0, 0), (request.key[0] % 256, int(dit.guidance or 0), step // 10))
        return image.resize(dit.fixed_size or image.size, Image.Resampling.NEAREST)


def pixel(row):
    return row["image"].getpixel((0, 0))


def quality(row):
    """Prompts differ more than points do. Guidance 2 always gains a little on 1, and 3 is 2 with noise."""
    number, guidance, _ = pixel(row)
    return (
        105.8
        + 10 * number
        + {1: -2 - number % 2, 2: 0, 3: 3 if number % 2 else -4, 4: -30 - number}[guidance]
    )


def passes(row):
    """Guidance 1 always fails and 2 always passes. The others split evenly only on rows 5 and 6."""
    number, guidance, _ = pixel(row)
    return guidance in (2, 3) or (guidance == 4 and number not in (5, 6))
