"""Draws the pictures that the demo model learns from."""

import colorsys
import math
import random

from PIL import Image, ImageDraw

from pipelines.demo.captions import COUNTS, Scene

SIZE = 64
PALETTE = {
    "red": (235, 55, 60),
    "orange": (255, 145, 35),
    "yellow": (250, 225, 60),
    "green": (60, 200, 100),
    "blue": (55, 135, 250),
    "purple": (165, 85, 240),
    "pink": (255, 140, 195),
    "white": (242, 242, 242),
}
# Where the middle of a group lies, as fractions of the width and height.
ANCHORS = {
    "left": (0.26, 0.5),
    "right": (0.74, 0.5),
    "top": (0.5, 0.26),
    "bottom": (0.5, 0.74),
    "centre": (0.5, 0.5),
}
_RADII = {1: (10.5, 14.0), 2: (9.0, 11.5), 3: (7.5, 8.5)}
_SUPERSAMPLING = 4


def _ring(*radii: float) -> list[tuple[float, float]]:
    """Evenly spaced corners, clockwise from the top."""
    turn = math.tau / len(radii)
    return [(radius * math.sin(i * turn), -radius * math.cos(i * turn)) for i, radius in enumerate(radii)]


_ARM = ((-0.34, -1.0), (0.34, -1.0), (0.34, -0.34))
OUTLINES = {
    "circle": _ring(*[1.0] * 48),
    "square": [(-0.88, -0.88), (0.88, -0.88), (0.88, 0.88), (-0.88, 0.88)],
    "triangle": [(0.0, -0.95), (1.0, 0.85), (-1.0, 0.85)],
    "star": [(x, y + 0.1) for x, y in _ring(*[1.1, 0.5] * 5)],
    "cross": [
        (x * cos - y * sin, x * sin + y * cos)
        for cos, sin in ((1, 0), (0, 1), (-1, 0), (0, -1))
        for x, y in _ARM
    ],
}


def draw(scene: Scene, rng: random.Random) -> Image.Image:
    """One picture of a scene that leaves nothing open. `rng` picks the backdrop, size and exact position."""
    backdrop = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.3, 0.7), rng.uniform(0.17, 0.32))
    canvas = Image.new("RGB", (SIZE * _SUPERSAMPLING,) * 2, tuple(round(255 * level) for level in backdrop))
    count = COUNTS.index(str(scene.count)) + 1
    radius = rng.uniform(*_RADII[count])
    x, y = (SIZE * fraction + rng.uniform(-2, 2) for fraction in ANCHORS[str(scene.place)])
    for index in range(count):
        offset = (index - (count - 1) / 2) * (28 if count == 2 else 20.5)
        cx, cy = (x, y + offset) if scene.place in ("left", "right") else (x + offset, y)
        corners = [
            ((cx + radius * dx) * _SUPERSAMPLING, (cy + radius * dy) * _SUPERSAMPLING)
            for dx, dy in OUTLINES[str(scene.shape)]
        ]
        ImageDraw.Draw(canvas).polygon(corners, fill=PALETTE[str(scene.colour)])
    return canvas.reduce(_SUPERSAMPLING)
