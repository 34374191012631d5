"""Run the engine and the library itself on the same rows."""

import os
from dataclasses import replace
from unittest.mock import patch

import diffusers
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

from pipelines.contract import Overrides, Request
from pipelines.engines.diffusers import KIND
from pipelines.settings import DitSettings, Task
from prompt_utils.presets import find_preset

PLATFORM = os.environ.get("GENBATCH_TEST_PLATFORM", "cpu")
DEVICE = "cuda" if PLATFORM == "rocm" else PLATFORM
TARGETS = ["to_q", "to_v", "to_out.0"]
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


def task(model, modality="text2img", window=64, platform=PLATFORM, **dit):
    defaults = {"dtype": "float32", "steps": 2, "size": "64x32" if modality == "text2img" else None}
    settings = DitSettings(model=model, **defaults | dit)
    return Task(find_preset(modality, "auto"), dit=settings, platform=platform, window=window)


def load_as_for_a_card(task):
    """On a CPU, the code that a card gets: the library's own layers, placed or offloaded."""
    if PLATFORM != "cpu":
        return KIND.load(task)
    with patch("pipelines.engines.diffusers.engine.find_devices", return_value=[torch.device("cpu")]):
        return KIND.load(replace(task, platform="cuda"))


def rewrite(folder, change):
    """Pass the tensors of each weights file in a folder through `change`."""
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            tensors, header = opened.get_tensors(), opened.metadata()
        save_file(change({name: tensor.clone() for name, tensor in tensors.items()}), file, header)


def renamed(rename):
    return lambda weights: {rename(name): tensor for name, tensor in weights.items()}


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


def library(model, name="DiffusionPipeline", dtype=torch.float32):
    pipe = getattr(diffusers, name).from_pretrained(model, dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(DEVICE)


def train(model, config=None, **settings):
    """Changes the model in place, and returns PEFT's wrapper around it."""
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": TARGETS}
    torch.manual_seed(0)
    wrapper = get_peft_model(model, config or LoraConfig(**defaults | settings)).eval()
    for parameter in wrapper.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape).to(parameter) / 2
    return wrapper


def finetuned(model, by=0.1):
    """Changes every weight in place."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += torch.randn(parameter.shape, generator=generator).to(parameter) * by
    return model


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
