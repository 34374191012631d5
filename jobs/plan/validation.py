"""The values that each setting may take, beyond its type."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from jobs.store.images import IMAGE_FORMATS
from pipelines.engines import ENGINES, is_users_class
from prompt_utils.conversation import MAX_TOP_LOGPROBS
from prompt_utils.errors import SettingsError

MAX_SAMPLES = 100_000
MAX_SIDE = 16_384
MAX_WORKERS = 100_000

Rule = tuple[Callable[[Any], Any], str]


def _between(low: float, high: float = math.inf) -> Rule:
    wording = f"{low} or more" if high == math.inf else f"from {low} to {high:,}"
    return lambda value: low <= value <= high and value != math.inf, wording


def _one_of(*choices: str) -> Rule:
    return choices.__contains__, f"one of: {', '.join(choices)}"


def _engine(stage: str) -> Rule:
    wording = f"one of: {', '.join(ENGINES[stage])}, or the dotted name of your own class"
    return lambda name: name in ENGINES[stage] or is_users_class(name), wording


def _is_size(text: str) -> bool:
    sides = re.fullmatch(r"([1-9][0-9]*)x([1-9][0-9]*)", text)
    return text == "auto" or (sides is not None and max(map(int, sides.groups())) <= MAX_SIDE)


def _is_schema(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _are_devices(devices: list[Any]) -> bool:
    return all(isinstance(d, int) and d >= 0 for d in devices) and 0 < len(devices) == len(set(devices))


def _is_worker_count(text: str) -> bool:
    return text == "auto" or (text.isdecimal() and 1 <= int(text) <= MAX_WORKERS)


def _stage_rules(stage: str) -> dict[str, Rule]:
    return {
        f"{stage}.model": (str.strip, "a hub id or a folder"),
        f"{stage}.engine": _engine(stage),
        f"{stage}.dtype": _one_of("float32", "bfloat16", "float16"),
        f"{stage}.batch_size": _between(1),
        f"{stage}.devices": (_are_devices, "a list of different numbers, such as [0,1]"),
    }


_TEXTS: Rule = (
    lambda texts: all(isinstance(text, str) and text for text in texts),
    "a list of non-empty texts",
)

RULES: dict[str, Rule] = {
    **_stage_rules("ar"),
    **_stage_rules("dit"),
    "prompt": (str.strip, "more than white space"),
    "samples": _between(1, MAX_SAMPLES),
    "seed": _between(0, 2**63 - 1),
    "ar.max_tokens": _between(1),
    "ar.temperature": _between(0),
    "ar.top_p": (lambda share: 0 < share <= 1, "above 0, and at most 1"),
    "ar.top_k": _between(0),
    "ar.stop": _TEXTS,
    "ar.choices": _TEXTS,
    "ar.logprobs": _between(0, MAX_TOP_LOGPROBS),
    "ar.lora": (str.strip, "a folder or a hub id"),
    "ar.instruction": (str.strip, "more than white space"),
    "ar.json_schema": (_is_schema, "a JSON object, or a file that holds one"),
    "dit.steps": _between(1, 10_000),
    "dit.guidance": _between(0),
    "dit.strength": (lambda share: 0 < share <= 1, "above 0, and at most 1"),
    "dit.size": (_is_size, f"auto or WIDTHxHEIGHT, such as 1024x768, with sides up to {MAX_SIDE}"),
    "dit.lora": _TEXTS,
    "dit.weights": (str.strip, "a folder, a .safetensors file or a hub id"),
    "dit.controlnet": (str.strip, "a folder or a hub id"),
    "dit.scheduler": (str.strip, "a class of diffusers, such as DDIMScheduler"),
    "dit.cache": (str.strip, "a step cache, such as taylor_lite"),
    "dit.guidance_until": (lambda share: 0 < share <= 1, "above 0, and at most 1"),
    "data.path": (str.strip, "a file, folder, glob, hub id or earlier run"),
    "data.limit": _between(1),
    "reuse": (str.strip, "an earlier run"),
    "output.dir": (str.strip, "a folder"),
    "output.image_format": _one_of(*IMAGE_FORMATS),
    "workers": (_is_worker_count, f"auto, or from 1 to {MAX_WORKERS:,}"),
    "launcher": _one_of("local", "slurm", "ray"),
    "ray.address": (str.strip, "auto, local or HOST:PORT"),
    "lease_seconds": _between(0.5),
    "hang_seconds": _between(0.5),
    "slurm.gpus": _between(0),
    "slurm.cpus": _between(1),
    "slurm.throttle": _between(1),
}


def validate(settings: dict[str, Any]) -> None:
    for key, (accepts, wording) in RULES.items():
        if (value := settings.get(key)) is not None and not accepts(value):
            hint = " Add -m to sweep." if isinstance(value, str) and "," in value and "{" not in value else ""
            raise SettingsError(f"{key}={value} is not valid. It must be {wording}.{hint}")
