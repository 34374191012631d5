"""Judges a picture against its caption from the pixels alone, with no model."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pipelines.demo.captions import COUNTS, Scene, parse
from pipelines.demo.shapes import ANCHORS, OUTLINES, PALETTE, SIZE

_MIN_CONTRAST = 80  # RGB distance from the backdrop.
_MIN_AREA = 6  # Pixels. Anything larger counts as a shape.
_MAX_COLOUR_ERROR = 40  # RGB distance, under half of that between the two closest colours.
# Intersection over union with the ideal outline. A small star's tips are thinner than a pixel.
_MIN_OVERLAP = dict.fromkeys(OUTLINES, 0.8) | {"star": 0.75}
_MAX_PLACE_ERROR = 0.11  # Of the picture's side, under half of the way to the next place.
_STENCIL = (48, 48)


def _stencil(mask: Image.Image) -> np.ndarray:
    """A silhouette stretched to fill a fixed square, so that size and position drop out."""
    return np.asarray(mask.crop(mask.getbbox()).resize(_STENCIL, Image.Resampling.BILINEAR)) > 127


def _ideal(outline: list[tuple[float, float]]) -> np.ndarray:
    mask = Image.new("L", (240, 240))
    ImageDraw.Draw(mask).polygon([(120 + 100 * x, 120 + 100 * y) for x, y in outline], fill=255)
    return _stencil(mask)


_IDEALS = {shape: _ideal(outline) for shape, outline in OUTLINES.items()}


def _blobs(foreground: np.ndarray) -> Iterator[np.ndarray]:
    """The mask of each connected region."""
    labels = Image.fromarray(foreground.astype(np.uint8)).copy()
    while len(unvisited := np.argwhere(np.asarray(labels) == 1)):
        y, x = unvisited[0].tolist()
        ImageDraw.floodfill(labels, (x, y), 2)
        blob = np.asarray(labels) == 2
        labels.paste(0, mask=Image.fromarray(blob))
        if blob.sum() >= _MIN_AREA:
            yield blob


def _nearest(value: np.ndarray, named: Mapping[str, Any], limit: float) -> str | None:
    distances = {name: float(np.linalg.norm(value - np.asarray(other))) for name, other in named.items()}
    name = min(distances, key=distances.__getitem__)
    return name if distances[name] <= limit else None


def _shape(blob: np.ndarray, contrast: np.ndarray) -> str | None:
    # Edge pixels are partly covered, so enlarging them recovers the outline to a fraction of a pixel.
    near = blob | np.any([np.roll(blob, step, axis) for step in (-1, 1) for axis in (0, 1)], axis=0)
    coverage = (contrast * near / np.median(contrast[blob])).astype(np.float32)
    enlarged = np.asarray(Image.fromarray(coverage).resize((4 * SIZE,) * 2, Image.Resampling.BICUBIC)) > 0.5
    silhouette = Image.fromarray(enlarged).convert("L")
    width, height = silhouette.crop(silhouette.getbbox()).size
    if not 0.75 < width / height < 1 / 0.75:
        return None
    stencil = _stencil(silhouette)
    overlaps = {name: (stencil & ideal).sum() / (stencil | ideal).sum() for name, ideal in _IDEALS.items()}
    best = max(overlaps, key=overlaps.__getitem__)
    return best if overlaps[best] >= _MIN_OVERLAP[best] else None


def _unanimous(values: list[str | None]) -> str | None:
    return values[0] if len(set(values)) == 1 else None


def read(image: Image.Image) -> Scene:
    """What a picture shows. A property is None when it is unclear, or when the shapes disagree on it."""
    pixels = np.asarray(image.convert("RGB").resize((SIZE, SIZE)), dtype=np.float32)
    contrast = np.linalg.norm(pixels - np.median(pixels, axis=(0, 1)), axis=-1)
    blobs = list(_blobs(contrast > _MIN_CONTRAST))
    if not 1 <= len(blobs) <= len(COUNTS):
        return Scene()
    fills = [np.median(pixels[blob], axis=0) for blob in blobs]
    y, x = (np.mean([np.argwhere(blob).mean(axis=0) for blob in blobs], axis=0) + 0.5) / SIZE
    return Scene(
        colour=_unanimous([_nearest(fill, PALETTE, _MAX_COLOUR_ERROR) for fill in fills]),
        shape=_unanimous([_shape(blob, contrast) for blob in blobs]),
        count=COUNTS[len(blobs) - 1],
        place=_nearest(np.array([x, y]), ANCHORS, _MAX_PLACE_ERROR),
    )


def mistakes(prompt: str, image: Image.Image) -> list[str]:
    """The properties that the prompt asks for and the picture gets wrong."""
    properties = zip(Scene._fields, parse(prompt), read(image), strict=True)
    return [name for name, asked, shown in properties if asked and asked != shown]


def score(row: Mapping[str, Any]) -> float:
    """1 when `row["image"]` shows all that `row["prompt"]` asks for. 0 if it names no shape."""
    return float(parse(row["prompt"]).shape is not None and not mistakes(row["prompt"], row["image"]))
