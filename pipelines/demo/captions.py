"""The demo's language: what a caption can ask for, and which captions training never sees."""

import itertools
import random
import re
from collections.abc import Iterable
from typing import NamedTuple

COLOURS = ("red", "orange", "yellow", "green", "blue", "purple", "pink", "white")
SHAPES = ("circle", "square", "triangle", "star", "cross")
COUNTS = ("one", "two", "three")
PLACES = ("left", "right", "top", "bottom", "centre")
PLURALS = {shape: shape + ("es" if shape.endswith("s") else "s") for shape in SHAPES}


class Scene(NamedTuple):
    """What a text asks for. None leaves the choice to the seed."""

    colour: str | None = None
    shape: str | None = None
    count: str | None = None  # type: ignore[assignment]  # Hides `tuple.count`, which nothing needs.
    place: str | None = None

    def filled_from(self, other: "Scene") -> "Scene":
        return Scene(*(mine or theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def caption(self) -> str:
        """The plain way to ask for a scene that leaves nothing open."""
        count, noun = ("a", self.shape) if self.count == "one" else (self.count, PLURALS[str(self.shape)])
        if count == "a" and self.colour == "orange":
            count = "an"
        preposition = {"left": "on", "right": "on", "centre": "in"}.get(str(self.place), "at")
        return f"{count} {self.colour} {noun} {preposition} the {self.place}"


WORDS = {
    **{colour: Scene(colour=colour) for colour in COLOURS},
    **{shape: Scene(shape=shape, count="one") for shape in SHAPES},
    **{plural: Scene(shape=shape) for shape, plural in PLURALS.items()},
    **{count: Scene(count=count) for count in COUNTS},
    **{str(digit): Scene(count=count) for digit, count in enumerate(COUNTS, 1)},
    **{place: Scene(place=place) for place in PLACES},
    **dict.fromkeys(("center", "middle"), Scene(place="centre")),
}

CHOICES = (COLOURS, SHAPES, COUNTS, PLACES)
_SCENES = [Scene(*values) for values in itertools.product(*CHOICES)]
HELD_OUT = tuple(random.Random(0).sample(_SCENES, len(_SCENES) // 10))
TRAINING = tuple(scene for scene in _SCENES if scene not in HELD_OUT)


def running_scenes(words: Iterable[str]) -> list[Scene]:
    """What has been asked for before any word, then after each. The first mention of a property wins."""
    meanings = (WORDS.get(word, Scene()) for word in words)
    return list(itertools.accumulate(meanings, Scene.filled_from, initial=Scene()))


def parse(text: str) -> Scene:
    return running_scenes(re.findall(r"[^\W_]+", text.lower()))[-1]
