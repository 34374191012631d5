"""Flow matching. A step computes only the time tokens and the image, and never waits for a device."""

from collections.abc import Generator, Mapping, Sequence

import torch
from torch import Tensor

from pipelines.hunyuan.attention import Cache, Run, RunAttention
from pipelines.hunyuan.decoder import Decoder, Pass
from pipelines.hunyuan.image_head import ImageHead
from pipelines.hunyuan.prompt import grid_positions, line_positions
from pipelines.speedups import Forecast, StepCache, guided_steps


class Canvas:
    """One image on its way from noise. `prefixes` are its positive branch and perhaps its negative one."""

    def __init__(
        self,
        head: ImageHead,
        prefixes: Sequence[Cache],
        noise: Tensor,
        steps: int,
        guidance: float,
        shift: float,
        cache: StepCache | None = None,
        guidance_until: float | None = None,
    ) -> None:
        self.head, self.latents, self.steps, self.guidance = head, noise.float(), steps, guidance
        self.cache, self.guided_steps = cache, guided_steps(guidance_until, steps)
        self.forecast = Forecast(cache.order if cache else 0)  # Of each branch's velocity.
        even = torch.linspace(1, 0, steps + 1)
        sigmas = (shift * even / (1 + (shift - 1) * even)).to(noise.device)
        self.strides, times = sigmas.diff(), 1000 * sigmas
        self.lead = head.lead_tokens(times, guidance)
        self.inward, self.outward = head.block_in.modulations(times), head.block_out.modulations(times)

        start, lead, (_, rows, columns) = len(prefixes[0].ids), self.lead.shape[1], noise.shape
        positions = torch.cat(
            [line_positions(start, start + lead), grid_positions(start + lead, rows, columns)]
        )
        # A span of one token is the same as causal attention, without its mask.
        spans = [*(range(index, index + 1) for index in range(lead)), range(lead, len(positions))]
        self.runs = [Run(prefix, len(positions), spans) for prefix in prefixes]
        self.positions = positions  # Of one branch.

    def branches(self, step: int) -> int:
        """How many go through the model at this step."""
        if step >= self.steps or (self.cache and not self.cache.computes(step)):
            return 0
        return len(self.runs) if step < self.guided_steps else 1

    def tokens(self, step: int) -> list[Tensor]:
        return [self.lead[step], self.head.to_tokens(self.latents, self.inward[step])] * self.branches(step)

    def advance(self, step: int, hidden: Tensor | None) -> None:
        """`hidden` is None at a step that the cache skips."""
        if step == self.guided_steps:
            self.forecast.keep(slice(1))
        if hidden is None:
            velocities = self.forecast.predict(step)
        else:
            images = hidden.unflatten(0, (self.branches(step), -1))[:, self.lead.shape[1] :]
            velocities = self.head.to_velocity(
                images.unflatten(1, self.latents.shape[1:]), self.outward[step]
            )
            self.forecast.update(step, velocities)
        positive, *negative = velocities
        velocity = negative[0] + self.guidance * (positive - negative[0]) if negative else positive
        self.latents = self.latents + self.strides[step] * velocity


def denoise(decoder: Decoder, canvases: Sequence[Canvas]) -> Generator[Tensor, Tensor, None]:
    """Step the canvases together, whatever their sizes and settings. This is a lane for `relay`."""
    planned: dict[Canvas, int] = {}
    for step in range(max((canvas.steps for canvas in canvases), default=0)):
        hidden: dict[Canvas, Tensor] = {}
        if branches := {canvas: count for canvas in canvases if (count := canvas.branches(step))}:
            if branches != planned:
                planned, batch = branches, _plan(decoder, branches)
            x = torch.cat([tokens for canvas in branches for tokens in canvas.tokens(step)])
            for stage in range(len(decoder.stages)):
                x = yield decoder.run_stage(stage, x, batch)
            lengths = [len(canvas.positions) * count for canvas, count in branches.items()]
            hidden = dict(zip(branches, x.split(lengths), strict=True))
        for canvas in canvases:
            if step < canvas.steps:
                canvas.advance(step, hidden.get(canvas))


def _plan(decoder: Decoder, branches: Mapping[Canvas, int]) -> Pass:
    runs = [(run, canvas.positions) for canvas, count in branches.items() for run in canvas.runs[:count]]
    return decoder.plan(RunAttention([run for run, _ in runs]), torch.cat([each for _, each in runs]))
