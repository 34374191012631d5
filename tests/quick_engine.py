"""An engine of the tests' own, plugged in as a user's class would be. Prompts can make it misbehave."""

import itertools
import json
import os
import signal
import subprocess
import time

from PIL import Image

from pipelines.contract import Result


def note(event, **details):
    if trace := os.environ.get("ENGINE_TRACE"):
        with open(trace, "a") as file:
            file.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


class QuickEngine:
    def __init__(self, task):
        stage = task.ar or task.dit
        if stage.model == "unloadable":
            raise RuntimeError("these weights are damaged")
        devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        helper = subprocess.Popen(["sleep", "600"]).pid if os.environ.get("ENGINE_HELPER") else None
        note("load", stage=task.topology, model=stage.model, devices=devices, helper=helper)

    def stream(self, requests, task):
        requests = iter(requests)
        while batch := list(itertools.islice(requests, (task.ar or task.dit).batch_size or 1)):
            note("batch", stage=task.topology, keys=[request.key for request in batch])
            if delay := float(os.environ.get("ENGINE_DELAY", 0)):
                time.sleep(delay)
            yield from [self.answer(request, task) for request in reversed(batch)]

    def answer(self, request, task):
        match request.prompt:
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang" if not os.path.exists("awake"):
                time.sleep(600)
            case "raise":
                raise RuntimeError("the device fell off the bus")
            case "refuse" if not os.environ.get("ENGINE_MENDED"):
                return Result(request.key, error="refused: it asked for that")
        if task.dit:
            image = Image.new(
                "RGB", (8, 8), (request.seed % 256, int(task.dit.guidance or 0), task.dit.steps or 0)
            )
            drawn = (request.thought and request.thought.recaption) or request.prompt
            if drawn != "blank":
                image.putpixel((1, 1), (255, len(drawn) % 256, 255))
            return Result(request.key, image=image)
        if task.preset.draws:
            return Result(
                request.key, recaption=f"{request.prompt}, seen by {request.seed}", finish_reason="stop"
            )
        mark = os.environ.get("ENGINE_MARK", "")
        return Result(request.key, text=f"{request.prompt}|{request.seed}{mark}", finish_reason="stop")

    def close(self):
        pass
