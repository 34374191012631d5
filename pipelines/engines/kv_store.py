"""Keys and values for a batch whose rows come and go. It knows nothing of any one model.

Each row owns a slot, and the slots in use are always the first ones. So a step writes its new tokens in place
and attends over a view, with no copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention


class Copy(NamedTuple):
    """The first `length` tokens of one slot, to another."""

    source: int
    target: int
    length: int


class KVStore:
    def __init__(self, templates: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """`templates` holds keys and values of each layer, as (batch, heads, tokens, width)."""
        self.slots = self.length = 0
        self.layers = [[self._allocate(keys), self._allocate(values)] for keys, values in templates]

    def bytes_per_token(self) -> dict[torch.device, int]:
        sizes: dict[torch.device, int] = {}
        for layer in self.layers:
            for part in layer:
                sizes[part.device] = sizes.get(part.device, 0) + part.shape[1] * part.shape[3] * part.itemsize
        return sizes

    def copy(self, copies: Sequence[Copy]) -> None:
        """All at once: every copy reads the slots as they were."""
        if copies:
            self._transfer(copies, resize=False)

    def resize(self, slots: int, length: int, copies: Sequence[Copy] = ()) -> None:
        """Keep only what `copies` name. Layers are replaced one by one, so that memory never doubles."""
        self.slots, self.length = slots, length
        self._transfer(copies, resize=True)

    def _transfer(self, copies: Sequence[Copy], resize: bool) -> None:
        sources, targets, lengths = torch.tensor(copies, dtype=torch.long).reshape(-1, 3).unbind(1)
        which, places = (
            (torch.arange(max(lengths.tolist(), default=0)) < lengths[:, None]).nonzero().unbind(1)
        )
        index = torch.stack([sources[which], targets[which], places])
        for layer in self.layers:
            for at, old in enumerate(layer):
                index = index.to(old.device)
                source, target, place = index
                layer[at] = self._allocate(old) if resize else old
                layer[at][target, :, place] = old[source, :, place]

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        # Zeros, because a NaN left in unused memory would get through the attention mask.
        return like.new_zeros(self.slots, like.shape[1], self.length, like.shape[3])


@dataclass(frozen=True, slots=True)
class _Group:
    """Neighbouring slots with about as many new tokens each, which attend in one call."""

    slots: slice
    tokens: slice
    length: int
    mask: torch.Tensor  # (rows, 1, queries, length)
    padded: torch.Tensor | None  # Where rows differ: the token of each query, and the query of each token.
    unpadded: torch.Tensor | None


class Step:
    """One forward pass over the new tokens of slots 0, 1, 2…, laid end to end with no padding."""

    def __init__(self, store: KVStore, cached: Sequence[int], counts: Sequence[int]) -> None:
        self._store = store
        self._cached = cached
        self._counts = counts
        self.ends = list(accumulate(counts))
        slots = [slot for slot, count in enumerate(counts) for _ in range(count)]
        places = [start + at for start, count in zip(cached, counts, strict=True) for at in range(count)]
        self._index = torch.tensor([slots, places])
        self._groups: dict[tuple[object, ...], list[_Group]] = {}

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None = None,
        window: int | None = None,
    ) -> torch.Tensor:
        """Store and attend causally. Each tensor, the result too, is (tokens, heads, width)."""
        keys, values = self._store.layers[layer]
        self._index = self._index.to(key.device)
        slots, places = self._index
        keys[slots, :, places] = key
        values[slots, :, places] = value
        # Query heads that share a key head pass for more queries of that head, so keys are never repeated.
        heads, sharing = key.shape[1], query.shape[1] // key.shape[1]
        kind = (window, sharing, query.dtype, query.device)
        if kind not in self._groups:
            self._groups[kind] = self._plan(*kind)
        outputs = []
        for group in self._groups[kind]:
            rows = group.mask.shape[0]
            asked = query[group.tokens] if group.padded is None else query[group.padded]
            asked = asked.reshape(rows, -1, heads, sharing, query.shape[2]).transpose(1, 2).flatten(2, 3)
            known = keys[group.slots, :, : group.length], values[group.slots, :, : group.length]
            output = scaled_dot_product_attention(asked, *known, attn_mask=group.mask, scale=scale)
            output = (
                output.unflatten(2, (-1, sharing))
                .transpose(1, 2)
                .reshape(-1, heads * sharing, value.shape[2])
            )
            outputs.append(output if group.unpadded is None else output[group.unpadded])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _plan(
        self, window: int | None, sharing: int, dtype: torch.dtype, device: torch.device
    ) -> list[_Group]:
        groups = []
        for _, members in groupby(range(len(self._counts)), key=lambda slot: self._counts[slot].bit_length()):
            slots = list(members)
            span = slice(slots[0], slots[-1] + 1)
            cached, counts, ends = (
                torch.tensor(numbers[span], device=device)[:, None]
                for numbers in (self._cached, self._counts, self.ends)
            )
            longest = max(self._counts[span])
            length = max(self._cached[slot] + self._counts[slot] for slot in slots)
            queries = torch.arange(longest, device=device)
            offsets = queries.minimum(counts - 1)  # A padding query repeats its row's last one.
            places = (cached + offsets).repeat_interleave(sharing, 1)[:, None, :, None]
            known = torch.arange(length, device=device)
            hidden = known > places if window is None else (known > places) | (known <= places - window)
            mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
            padded = unpadded = None
            if min(self._counts[span]) < longest:
                padded = (ends - counts + offsets).flatten()
                unpadded = (queries < counts).flatten().nonzero()[:, 0]
            tokens = slice(self.ends[slots[0]] - self._counts[slots[0]], self.ends[slots[-1]])
            groups.append(_Group(span, tokens, length, mask, padded, unpadded))
        return groups
