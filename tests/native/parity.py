"""The parity cases as tasks and requests, and a way to watch what the model computes for them."""

import json
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.torch import load_file, save_file

from pipelines.contract import Overrides, Request, Thought
from pipelines.settings import ArSettings, DitSettings, Task
from prompt_utils.presets import find_preset
from prompt_utils.replies import Spelling, parse_reply

PLATFORM = os.environ.get("GENBATCH_TEST_PLATFORM", "cpu")
DATA = Path(__file__).parents[1] / "data/hunyuan_parity"
CHECKPOINT = DATA / "checkpoint"
INDEX = json.loads((DATA / "cases.json").read_bytes())
CASES = {case["name"]: case for case in INDEX["cases"]}
SYSTEM_PROMPT = CASES["text2text"]["system_prompt"]


@cache
def tensors():
    return load_file(DATA / "tensors.safetensors")


def open_image(name):
    return Image.open(DATA / name).convert("RGB")


def levels_apart(image, other):
    assert image.size == other.size
    return np.abs(np.asarray(image, int) - np.asarray(other, int)).max()


def task(modality, bot_task="auto", *, ar=None, dit=None, system_prompt=SYSTEM_PROMPT, window=64, **shared):
    """A stage runs when its settings are given, if only as {}. `shared` goes to both."""
    shared = {"model": str(CHECKPOINT), "engine": "native", "dtype": "float32"} | shared
    return Task(
        find_preset(modality, bot_task),
        ar=None if ar is None else ArSettings(**shared | ar),
        dit=None if dit is None else DitSettings(**shared | dit),
        system_prompt=system_prompt,
        platform=PLATFORM,
        window=window,
    )


def task_of(case, **shared):
    writes, draws = "text_stage" in case, "image_stage" in case
    bot_task = case.get("bot_task", "auto").replace("image", "auto")
    is_text = case["kind"] == "text" and bot_task == "auto"
    modality = ("img" if case["images"] else "text") + ("2text" if is_text else "2img")
    shared["options"] = shared.get("options", {}) | {"align_to_input": case.get("align_to_input", False)}
    return task(
        modality,
        bot_task,
        ar={"temperature": 0, "max_tokens": case.get("max_new_tokens")} if writes else None,
        dit={"steps": case["steps"]} if draws else None,
        system_prompt=case["system_prompt"] or "",
        **shared,
    )


def thought_in(text):
    reply = parse_reply(text or "", find_preset("text2img", "auto"), Spelling(), opened=None, cut=False)
    return Thought(reply.think, reply.recaption)


def request_of(case):
    size = case.get("image_size", "auto")
    return Request(
        key=(list(CASES).index(case["name"]), 0),
        seed=case.get("seed", 0),
        prompt=case["prompt"],
        images=[open_image(name) for name in case["images"]],
        thought=thought_in(case.get("cot_text")),
        overrides=Overrides(
            None if size == "auto" else (size[1], size[0]), guidance=case.get("guidance_scale")
        ),
    )


def variant(folder, config=None, generation=None):
    """The parity checkpoint with other settings, and with links to its large files."""
    for file in CHECKPOINT.iterdir():
        changes = {"config.json": config, "generation_config.json": generation}.get(file.name)
        if changes:
            (folder / file.name).write_text(json.dumps(json.loads(file.read_bytes()) | changes))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def checkpoint_of(case, folder):
    if not case.get("distilled"):
        return variant(folder, generation={"sequence_template": case["sequence_template"]})
    prefix = "distil_weights."
    extra = {name.removeprefix(prefix): value for name, value in tensors().items() if name.startswith(prefix)}
    save_file(extra, folder / "model-distilled.safetensors")
    return variant(folder, {"cfg_distilled": True, "use_meanflow": True})


class Watch:
    """Records the arguments and the result of every call to some methods, which run as usual."""

    def __init__(self, monkeypatch, **methods):
        self.calls = defaultdict(list)
        for label, (owner, name) in methods.items():
            monkeypatch.setattr(owner, name, self._recording(label, getattr(owner, name)))

    def _recording(self, label, method):
        def recorded(*arguments, **named):
            outcome = method(*arguments, **named)
            self.calls[label].append((arguments[1:], outcome))
            return outcome

        return recorded

    def inputs(self, label):
        return [arguments[0] for arguments, _ in self.calls[label]]

    def outputs(self, label):
        return [outcome for _, outcome in self.calls[label]]
