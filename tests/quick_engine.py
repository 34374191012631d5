"""An engine of the tests' own, plugged in as a user's class would be. Prompts can make it misbehave."""

import itertools
import json
import multiprocessing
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
    is_process_spoiled = False  # As after a CUDA error, which no new engine in the process survives.

    def __init__(self, task):
        stage = task.ar or task.dit
        self.is_dead = False
        if stage.model == "never-loads":
            time.sleep(600)
        if QuickEngine.is_process_spoiled:
            raise RuntimeError("device-side assert triggered")
        if stage.model == "unloadable":
            raise RuntimeError("these weights are damaged")
        devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        helper = subprocess.Popen(["sleep", "600"]).pid if os.environ.get("ENGINE_HELPER") else None
        note(
            "load", stage=task.topology, model=stage.model, devices=devices, helper=helper, host=os.uname()[1]
        )

    def stream(self, requests, task):
        requests = iter(requests)
        stage = task.ar or task.dit
        size = task.window if stage.options.get("fills_its_window") else stage.batch_size or 1
        while batch := list(itertools.islice(requests, size)):
            keys, weights = [request.key for request in batch], task.dit and task.dit.weights
            note("batch", stage=task.topology, keys=keys, weights=weights)
            if delay := float(os.environ.get("ENGINE_DELAY", 0)):
                time.sleep(delay)
            for result in [self.answer(request, task) for request in reversed(batch)]:
                yield from result if isinstance(result, list) else [result]

    def answer(self, request, task):
        if self.is_dead:
            raise RuntimeError("the engine is dead")
        match request.prompt:
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang" if not os.path.exists("awake"):
                time.sleep(600)
            case "raise" | "spoil":
                self.is_dead, QuickEngine.is_process_spoiled = True, request.prompt == "spoil"
                raise RuntimeError("the device fell off the bus")
            case "wait":
                while not os.path.exists("go"):
                    time.sleep(0.02)
            case "task":
                return Result(request.key, text=f"{task.began} {task.needs_variety}")
            case "drop":
                return []
            case "twice":
                return [Result(request.key, text=f"twice|{request.seed}"), Result(request.key, text="again")]
            case "refuse anew":
                return Result(request.key, error=f"request {request.seed} failed")
            case "surrogate":
                return Result(request.key, text="\ud83d")
            case "wide":
                return Result(request.key, image=Image.new("RGB", (20_000, 1)))
            case "leak":
                token = task.ar.options["token"]
                return Result(request.key, error=f"denied: {token} is not valid", warnings=[token])
            case "fork":
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM
            case "refuse" if not os.environ.get("ENGINE_MENDED"):
                return Result(request.key, error="refused: it asked for that")
        if task.dit:
            image = Image.new(
                "RGB", (8, 8), (request.seed % 256, int(task.dit.guidance or 0), task.dit.steps or 0)
            )
            drawn = (request.thought and request.thought.recaption) or request.prompt
            for place, condition in enumerate([request.mask, request.control], 2):
                if condition:
                    image.putpixel((place, place), condition.convert("RGB").getpixel((0, 0)))
            if drawn != "blank":
                image.putpixel((1, 1), (255, len(drawn) % 256, 255))
            return Result(request.key, image=image)
        if task.preset.draws:
            return Result(
                request.key, recaption=f"{request.prompt}, seen by {request.seed}", finish_reason="stop"
            )
        mark = os.environ.get("ENGINE_MARK", "")
        mark += "".join(f" {image.getpixel((0, 0))}" for image in request.images)
        tokens = min(len(request.prompt), task.ar.max_tokens or 1000)  # One for each character.
        return Result(
            request.key,
            text=f"{request.prompt}|{request.seed}{mark}",
            finish_reason="stop" if tokens == len(request.prompt) else "length",
            output_tokens=tokens,
        )

    def close(self):
        pass
