"""An engine whose every result depends on all of its request, and which can also judge."""

import hashlib
import json

from PIL import Image

from pipelines.contract import Result
from tests.quick_engine import QuickEngine


class Engine(QuickEngine):
    def answer(self, request, task):
        if task.ar and task.ar.choices:
            red = request.images[0].getpixel((0, 0))[0] / 255
            yes = 1 - red if task.ar.model == "contrary" else red
            return Result(request.key, text="Yes", probabilities=[yes, 1 - yes])
        if request.prompt.startswith("results "):  # A JSON list, with the fields of each sample's result.
            return Result(request.key, **json.loads(request.prompt.removeprefix("results "))[request.key[1]])
        if request.prompt.startswith("say "):
            return Result(request.key, text=request.prompt.removeprefix("say "))
        result = super().answer(request, task)
        pictures = [image.tobytes() for image in request.images]
        asked = request.seed, request.prompt, request.messages, request.thought, request.overrides, pictures
        digest = hashlib.sha256(repr(asked).encode()).digest()
        if result.image:
            result.image.putpixel((2, 2), tuple(digest[:3]))
            size = request.overrides.size or task.dit.fixed_size or result.image.size
            result.image = result.image.resize(size, Image.Resampling.NEAREST)
        elif result.text:
            result.text += f"|{digest[:4].hex()}"
        return result
