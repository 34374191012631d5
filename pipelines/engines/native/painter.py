"""The image stage: each branch's prefix is computed once, from whatever the row already has."""

from collections.abc import Iterator, Sequence
from itertools import islice

from PIL.Image import Image

from pipelines.engines.native.options import Options
from pipelines.engines.native.rows import Row
from pipelines.engines.native.script import Brief, Script
from pipelines.hunyuan.attention import Cache
from pipelines.hunyuan.denoise import Canvas, denoise
from pipelines.hunyuan.model import Model
from pipelines.hunyuan.pixels import to_image, unstretch
from pipelines.hunyuan.prompt import TIME_OFFSET, Prompt, prefill
from pipelines.hunyuan.relay import Lane, relay
from pipelines.speedups import StepCache


class Painter:
    def __init__(self, model: Model, script: Script, options: Options) -> None:
        self.model, self.script, self.options = model, script, options
        self.head, self.vae = model.image_head, model.vae_decoder
        self.shift = script.setting(None, "flow_shift", 3.0)
        dit = script.task.dit
        assert dit
        self.cache = None if dit.cache is None else StepCache.parse(dit.cache)
        self.guidance_until = dit.guidance_until

    def stream(self, rows: Iterator[Row], batch_size: int) -> Iterator[Row]:
        batches = iter(lambda: list(islice(rows, batch_size)), [])
        for batch in relay(map(self._lane, batches), self.model.decoder.devices):
            yield from batch

    def _lane(self, rows: list[Row]) -> Lane[list[Row]]:
        briefed = []
        for row in rows:
            if not row.result.error:
                with row.failing_alone():
                    briefed.append((row, self.script.to_draw(row.request, row.thought)))
        canvases = self._canvases(briefed)
        yield from denoise(self.model.decoder, canvases)
        for (row, brief), canvas in zip(briefed, canvases, strict=True):
            row.result.warnings = (*row.result.warnings, *brief.warnings)
            with row.failing_alone():
                row.result.image = self._aligned(to_image(self.vae(canvas.latents)), row.request.images)
        return rows

    def _canvases(self, briefed: Sequence[tuple[Row, Brief]]) -> list[Canvas]:
        positives = self._prefill(briefed, negative=False)
        for (row, _), positive in zip(briefed, positives, strict=True):
            row.cache = positive  # The negative branch shares it up to the first word of the prompt.
        negatives = iter(self._prefill([pair for pair in briefed if self._is_guided(pair[1])], negative=True))
        return [
            Canvas(
                self.head,
                [row.cache, next(negatives)] if self._is_guided(brief) else [row.cache],
                self.model.noise(brief.size, row.generator),
                brief.steps,
                brief.guidance,
                self.shift,
                self.cache,
                self.guidance_until,
            )
            for row, brief in briefed
        ]

    def _is_guided(self, brief: Brief) -> bool:
        return self.script.is_guided(brief.guidance)

    def _prefill(self, briefed: Sequence[tuple[Row, Brief]], negative: bool) -> list[Cache]:
        """Everything before <timestep>, which is the same at every step."""
        prompts = []
        for row, brief in briefed:
            *inputs, drawn = brief.tokens.image_starts
            ids = brief.tokens.negative_ids if negative else brief.tokens.ids
            prompts.append(Prompt(ids[: drawn + TIME_OFFSET], dict(zip(inputs, row.pictures, strict=True))))
        return prefill(self.model.decoder, prompts, [row.cache for row, _ in briefed])[0] if prompts else []

    def _aligned(self, image: Image, inputs: Sequence[Image]) -> Image:
        buckets = self.script.template.buckets
        for original in inputs if self.options.align_to_input else ():
            if buckets.snap(original.size) == image.size:
                return unstretch(image, original.size, buckets.base)
        return image
