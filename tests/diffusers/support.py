"""Run the engine and the library itself on the same rows."""

import diffusers
import numpy as np
import torch
from PIL import Image

from pipelines.contract import Overrides, Request
from pipelines.settings import DitSettings, Task
from prompt_utils.presets import find_preset

# Lengths differ and some prompts repeat, so a batch has both padding and remembered embeddings.
PROMPTS = [
    "a red cube",
    "a red cube",
    "two cats on a long sofa",
    "a big lake",
    "fog",
    "fog",
    "an old map",
    "猫!",
]


def task(model, modality="text2img", window=64, **dit):
    defaults = {"dtype": "float32", "steps": 2, "size": "64x32" if modality == "text2img" else None}
    return Task(find_preset(modality, "auto"), dit=DitSettings(model=model, **defaults | dit), window=window)


def request(row, prompt="a red cube", images=(), thought=None, **overrides):
    return Request((row, 0), 100 + row, prompt, images, thought=thought, overrides=Overrides(**overrides))


def photo(seed, size=(64, 32)):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    )


def run(engine, requests, task):
    """The results, in the order of the requests."""
    results = sorted(engine.stream(iter(requests), task), key=lambda result: result.key)
    assert [result.key for result in results] == [request.key for request in requests]
    return results


def library(model, name="DiffusionPipeline"):
    pipe = getattr(diffusers, name).from_pretrained(model, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, request, **arguments):
    generator = torch.Generator().manual_seed(request.seed)
    return pipe(prompt=request.prompt, generator=generator, **{"num_inference_steps": 2} | arguments).images[
        0
    ]


def distance(first, second):
    """The largest difference between two pictures, in levels."""
    assert first.size == second.size
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).max()


def batch_sizes(module):
    """A list that grows by the batch size whenever the module runs."""
    sizes = []

    def record(module, args, kwargs):
        sizes.append(len(args[0] if args else kwargs["hidden_states"]))

    module.register_forward_pre_hook(record, with_kwargs=True)
    return sizes
