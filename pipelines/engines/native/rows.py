"""A request's state as it passes through the stages."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from PIL.Image import Image

from pipelines.contract import Request, Result, Thought
from pipelines.engines.native.options import Options
from pipelines.engines.sampling import seeded
from pipelines.hunyuan.attention import Cache
from pipelines.hunyuan.model import Features, Model
from pipelines.hunyuan.pixels import fit
from pipelines.hunyuan.prompt import Picture
from prompt_utils.errors import RowError
from prompt_utils.hunyuan.template import MAX_IMAGES, Template


@dataclass
class Row:
    request: Request
    result: Result
    generator: torch.Generator  # Gives each input image's noise, in order, and then the drawing's.
    cache: Cache  # The longest one known that its next prompt may start with.
    thought: Thought
    pictures: Sequence[Picture] = ()

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            self.result.error = str(error)


class Intake:
    """Turns requests into rows. The samples of one input row share the encoding of its images."""

    def __init__(self, model: Model, template: Template, options: Options, opening: Cache) -> None:
        self.model, self.buckets, self.options, self.opening = model, template.buckets, options, opening
        self.recent: deque[tuple[Image, Features]] = deque(maxlen=MAX_IMAGES)

    def __call__(self, request: Request) -> Row:
        generator = seeded(request.seed, self.model.device)
        row = Row(request, Result(request.key), generator, self.opening, request.thought or Thought())
        if len(request.images) <= MAX_IMAGES:  # Otherwise the template is about to refuse the row.
            with row.failing_alone():
                row.pictures = [
                    self.model.picture(self._features(image), generator) for image in request.images
                ]
        return row

    def _features(self, image: Image) -> Features:
        for seen, features in self.recent:
            if seen is image:
                return features
        fitted = fit(image, self.buckets.snap(image.size), stretch=self.options.align_to_input)
        self.recent.append((image, self.model.features(image, fitted)))
        return self.recent[-1][1]
