"""A chat engine that reports what it was shown, or says what its prompt dictates."""

import json

from pipelines.contract import Result
from tests.quick_engine import QuickEngine


class Engine(QuickEngine):
    def answer(self, request, task):
        if "reply:" in request.prompt:
            return Result(request.key, text=request.prompt.partition("reply:")[2].partition("\n")[0])
        reds = [image.getpixel((0, 0))[0] for image in request.images]
        return Result(request.key, text=json.dumps({"length": len(request.prompt), "red": reds}))
