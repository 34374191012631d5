"""Attention for runs of new tokens that follow a cached prefix. No mask is ever built for an image."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pipelines.engines.devices import without_cudnn_attention

_CAUSAL_BLOCK = 1024  # Bounds the mask on devices whose kernel needs one.


@dataclass(frozen=True)
class Cache:
    """The keys and values of `ids`, as pieces that other caches may share. Never changed in place."""

    ids: tuple[int, ...] = ()
    pieces: tuple[Sequence[Tensor], ...] = ()  # Each holds [tokens, 2, kv_heads, dim] for every layer.

    def reusable_for(self, ids: Sequence[int]) -> "Cache":
        """The part that `ids` starts with. It leaves out their last token, whose output may be wanted."""
        pairs = list(zip(self.ids, ids[:-1], strict=False))
        count = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
        pieces, left = [], count
        for piece in self.pieces:
            if left > 0:
                pieces.append([layer[:left] for layer in piece])
            left -= len(piece[0])
        return Cache(self.ids[:count], tuple(pieces))

    def layer(self, index: int) -> list[Tensor]:
        return [piece[index] for piece in self.pieces]


@dataclass(frozen=True)
class Run:
    """`length` new tokens. They attend causally, except that those in a span all see each other."""

    past: Cache
    length: int
    spans: Sequence[range] = ()  # Counted from the first new token.

    def blocks(self) -> Iterator[tuple[int, int, bool]]:
        """(start, stop, whether causal)"""
        done = 0
        for span in (*self.spans, range(self.length, self.length)):
            for start in range(done, span.start, _CAUSAL_BLOCK):
                yield start, min(start + _CAUSAL_BLOCK, span.start), True
            if span:
                yield span.start, span.stop, False
            done = span.stop


class RunAttention:
    """Attends for packed runs. With `keep`, `kept` collects each run's new keys and values."""

    def __init__(self, runs: Sequence[Run], keep: bool = False) -> None:
        self.runs, self.keep = runs, keep
        self.kept: list[list[Tensor]] = [[] for _ in runs]

    def __call__(self, layer: int, queries: Tensor, key_values: Tensor) -> Tensor:
        lengths = [run.length for run in self.runs]
        outputs = []
        for run, kept, own, new in zip(
            self.runs, self.kept, queries.split(lengths), key_values.split(lengths), strict=True
        ):
            if self.keep:
                kept.append(new.clone())  # A view would keep the other runs' memory alive.
            seen, past = torch.cat([*run.past.layer(layer), new]), len(run.past.ids)
            outputs += [
                _attend(own[start:stop], seen[: past + stop], causal) for start, stop, causal in run.blocks()
            ]
        return torch.cat(outputs)


def _attend(queries: Tensor, key_values: Tensor, causal: bool) -> Tensor:
    mask = _causal_mask(queries, key_values) if causal and len(queries) > 1 else None
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (queries, *key_values.unbind(1)))
    with without_cudnn_attention() if len(queries) == 1 else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)[0].transpose(0, 1)


def _causal_mask(queries: Tensor, keys: Tensor) -> Tensor:
    if queries.is_cuda:
        from torch.nn.attention.bias import causal_lower_right  # Slow to import, and only CUDA fuses it.

        return causal_lower_right(len(queries), len(keys))
    return keys.new_ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
