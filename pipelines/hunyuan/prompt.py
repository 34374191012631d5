"""A sequence as the decoder reads it: ids, with input images in place of their placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from pipelines.hunyuan.attention import Cache, Run, RunAttention
from pipelines.hunyuan.decoder import Decoder

TIME_OFFSET = 3  # An image opens with <boi>, its size, its ratio and then <timestep>.
_TOKENS_PER_PASS = 8192  # Enough to fill a card. More would only take memory.


@dataclass(frozen=True)
class Picture:
    """An input image, embedded."""

    time: Tensor  # [hidden]
    latents: Tensor  # [rows, columns, hidden]
    vision: Tensor  # [slots, hidden]. A separator lies between these two.
    vision_grid: tuple[int, int]


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    pictures: Mapping[int, Picture] = field(default_factory=dict)  # By the index of each one's <boi>.

    def after(self, past: Cache, decoder: Decoder) -> tuple[Tensor, Tensor, Run]:
        """The embeddings, positions and attention pattern of the tokens that `past` lacks."""
        done = len(past.ids)
        x, positions, spans = decoder.embed(self.ids[done:]), line_positions(done, len(self.ids)), []
        for start, picture in self.pictures.items():
            first = start + TIME_OFFSET + 1 - done
            if first <= 0:
                continue
            rows, columns, _ = picture.latents.shape
            slots = first + rows * columns + 1
            spans.append(range(first, slots + len(picture.vision)))
            x[first - 1] = picture.time
            x[first : slots - 1] = picture.latents.flatten(0, 1)
            x[slots : spans[-1].stop] = picture.vision
            for at, grid in ((first, (rows, columns)), (slots, picture.vision_grid)):
                positions[at : at + grid[0] * grid[1]] = grid_positions(done + at, *grid)
        return x, positions, Run(past, len(x), spans)


def line_positions(start: int, stop: int) -> Tensor:
    return torch.arange(start, stop)[:, None].repeat(1, 2)


def grid_positions(start: int, rows: int, columns: int) -> Tensor:
    """(y, x) for each cell, centred in the stretch of the sequence that the grid takes up."""
    y, x = (start + (rows * columns - side) // 2 + torch.arange(side) for side in (rows, columns))
    return torch.cartesian_prod(y, x)


def prefill(
    decoder: Decoder, prompts: Sequence[Prompt], known: Sequence[Cache]
) -> tuple[list[Cache], Tensor]:
    """Each prompt's cache and last hidden state, computing only what its `known` cache lacks.

    Caches are matched by ids, which do not tell images apart: one that holds any must be the same row's.
    """
    caches: list[Cache] = []
    outputs, waiting = [], []
    for index, (prompt, cache) in enumerate(zip(prompts, known, strict=True)):
        waiting.append(prompt.after(cache.reusable_for(prompt.ids), decoder))
        embeddings, positions, runs = zip(*waiting, strict=True)
        ends = list(accumulate(run.length for run in runs))
        if ends[-1] >= _TOKENS_PER_PASS or index == len(prompts) - 1:
            attention = RunAttention(runs, keep=True)
            batch = decoder.plan(attention, torch.cat(positions), wanted=[end - 1 for end in ends])
            outputs.append(decoder(torch.cat(embeddings), batch))
            for run, piece in zip(runs, attention.kept, strict=True):
                caches.append(Cache(prompts[len(caches)].ids, (*run.past.pieces, piece)))
            waiting.clear()
    return caches, torch.cat(outputs)
