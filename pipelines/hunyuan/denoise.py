"""Flow matching. A step computes only the time tokens and the image, and never waits for a device."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from pipelines.hunyuan.attention import Cache, Run, RunAttention
from pipelines.hunyuan.decoder import Decoder, Pass
from pipelines.hunyuan.image_head import ImageHead
from pipelines.hunyuan.prompt import grid_positions, line_positions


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
    ) -> None:
        self.head, self.latents, self.steps, self.guidance = head, noise.float(), steps, guidance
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
        self.positions = positions.repeat(len(prefixes), 1)

    def tokens(self, step: int) -> list[Tensor]:
        return [self.lead[step], self.head.to_tokens(self.latents, self.inward[step])] * len(self.runs)

    def advance(self, step: int, hidden: Tensor) -> None:
        images = hidden.unflatten(0, (len(self.runs), -1))[:, self.lead.shape[1] :]
        positive, *negative = self.head.to_velocity(
            images.unflatten(1, self.latents.shape[1:]), self.outward[step]
        )
        velocity = negative[0] + self.guidance * (positive - negative[0]) if negative else positive
        self.latents = self.latents + self.strides[step] * velocity


def denoise(decoder: Decoder, canvases: Sequence[Canvas]) -> Generator[Tensor, Tensor, None]:
    """Step the canvases together, whatever their sizes and settings. This is a lane for `relay`."""
    done = 0
    for steps in sorted({canvas.steps for canvas in canvases}):
        active = [canvas for canvas in canvases if canvas.steps >= steps]
        batch = _plan(decoder, active)
        for step in range(done, steps):
            x = torch.cat([tokens for canvas in active for tokens in canvas.tokens(step)])
            for stage in range(len(decoder.stages)):
                x = yield decoder.run_stage(stage, x, batch)
            for canvas, hidden in zip(
                active, x.split([len(canvas.positions) for canvas in active]), strict=True
            ):
                canvas.advance(step, hidden)
        done = steps


def _plan(decoder: Decoder, canvases: Sequence[Canvas]) -> Pass:
    attention = RunAttention([run for canvas in canvases for run in canvas.runs])
    return decoder.plan(attention, torch.cat([canvas.positions for canvas in canvases]))
