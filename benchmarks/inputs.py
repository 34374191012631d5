"""Seeded inputs: prompts of mixed kinds and lengths, and photograph-like images."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_TOPICS = (
    *("volcanoes", "the violin", "honey bees", "chess", "the Nile", "glaciers", "sourdough", "lighthouses"),
    *("Saturn", "tea", "wolves", "bicycles", "the printing press", "coral reefs", "jazz", "deserts"),
    *("vaccines", "windmills", "Rome", "rainbows", "owls", "steel"),
)
_FORMS = (
    "Give one fact about {} in a single sentence.",
    "Which is older, {} or {}? Answer briefly.",
    "Write a two-line poem about {}.",
    "Explain {} to a child who already knows about {}.",
    "Translate into French: I read about {} and {} yesterday.",
    "Suggest a title for an essay on {}, {} and {}.",
    "Fix the grammar: me and him was talking about {} for hours.",
    "A museum plans a hall on {} beside those on {} and {}, and has little money. Name one exhibit.",
)


def questions(count: int, seed: int) -> list[str]:
    chance = random.Random(seed)
    distinct: dict[str, None] = {}
    while len(distinct) < count:
        opening = chance.choice(("", "", "Hello! ", "Quick question. ", "I am a teacher. ", "Be concise. "))
        distinct[opening + chance.choice(_FORMS).format(*chance.sample(_TOPICS, 3))] = None
    return list(distinct)


def photo(seed: int, side: int = 512) -> Image.Image:
    """Noise with a photograph's 1/f spectrum and correlated channels, which PNG shrinks about as much."""
    noise = np.random.default_rng(seed).normal(size=(4, side, side))
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(side), np.fft.fftfreq(side))) + 1 / side
    layers = np.fft.irfft2(np.fft.rfft2(noise) / frequency**1.5)
    pixels = layers[:1] + 0.3 * layers[1:]
    return Image.fromarray(
        (128 + 45 * pixels / pixels.std()).clip(0, 255).astype(np.uint8).transpose(1, 2, 0)
    )


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path
