"""The cache of the rows that are writing, laid out so that one step is a few products for all of them."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pipelines.hunyuan.attention import Cache
from pipelines.hunyuan.decoder import Decoder
from pipelines.hunyuan.ops import wide_bmm

_GROWTH = 128  # Tokens per slot.


class Slots:
    """A row sees the start of one `shared` cache, which is read once per step, and then its own slot."""

    def __init__(self, decoder: Decoder, shared: Cache) -> None:
        self.decoder, self.shared = decoder, shared
        self.ids: list[list[int]] = []
        self.borrowed: list[int] = []  # How many of each row's tokens lie in the shared cache.
        self.common = [torch.cat(shared.layer(layer)) for layer in range(len(decoder.config.layers))]
        # For each layer: [2, slots, kv_heads, capacity, dim]
        self.own = [layer.new_zeros(2, 0, layer.shape[2], 0, layer.shape[3]) for layer in self.common]

    def add(self, cache: Cache) -> None:
        """Put a row in the next slot."""
        slot, borrowed = len(self.ids), len(self.shared.reusable_for(cache.ids).ids)
        length = len(cache.ids) - borrowed
        self._make_room(slot + 1, length)
        for layer, own in enumerate(self.own):
            own[:, slot].zero_()  # What is masked is still multiplied, so it must be finite.
            own[:, slot, :, :length] = torch.cat(cache.layer(layer))[borrowed:].permute(1, 2, 0, 3)
        self.ids.append(list(cache.ids))
        self.borrowed.append(borrowed)

    def cache(self, slot: int) -> Cache:
        ids = tuple(self.ids[slot])
        piece = [
            own[:, slot, :, : len(ids) - self.borrowed[slot]].permute(2, 0, 1, 3).clone() for own in self.own
        ]
        return Cache(ids, (*self.shared.reusable_for(ids[: self.borrowed[slot] + 1]).pieces, piece))

    def remove(self, slot: int) -> None:
        """The last row takes its place."""
        last = len(self.ids) - 1
        for own in self.own:
            own[:, slot] = own[:, last]
        self.ids[slot], self.borrowed[slot] = self.ids[last], self.borrowed[last]
        del self.ids[last], self.borrowed[last]

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Append one token to each row, and return the hidden states that follow."""
        positions, borrowed = torch.tensor([len(ids) for ids in self.ids]), torch.tensor(self.borrowed)
        places = positions - borrowed
        rows, shared, longest = len(tokens), len(self.shared.ids), max(self._lengths()) + 1
        self._make_room(rows, longest)
        unseen = torch.cat(
            [torch.arange(shared) >= borrowed[:, None], torch.arange(longest) > places[:, None]], 1
        )
        layout = (torch.arange(rows), places, unseen[:, None, None])
        layouts = {device: [tensor.to(device) for tensor in layout] for device in self.decoder.devices}

        def attend(layer: int, queries: Tensor, key_values: Tensor) -> Tensor:
            slots, places, unseen = layouts[queries.device]
            self.own[layer][:, slots, :, places] = key_values
            return _attend(queries, self.common[layer], self.own[layer][:, :rows, :, :longest], unseen)

        for ids, token in zip(self.ids, tokens, strict=True):
            ids.append(token)
        return self.decoder(
            self.decoder.embed(tokens), self.decoder.plan(attend, positions[:, None].expand(-1, 2))
        )

    def _lengths(self) -> list[int]:
        return [len(ids) - borrowed for ids, borrowed in zip(self.ids, self.borrowed, strict=True)]

    def _make_room(self, slots: int, tokens: int) -> None:
        """Growing one way trims the other, so that one long row does not cost memory after it has left."""
        _, have_slots, _, capacity, _ = self.own[0].shape
        if slots > have_slots or tokens > capacity:
            more_tokens = max([tokens, *self._lengths()]) + _GROWTH - capacity
            change = (0, 0, 0, more_tokens, 0, 0, 0, slots - have_slots)
            for layer, own in enumerate(self.own):  # One at a time, so that the cache is never held twice.
                self.own[layer] = F.pad(own, change)


def _attend(queries: Tensor, common: Tensor, own: Tensor, unseen: Tensor) -> Tensor:
    """One softmax over both caches."""
    rows, _, dim = queries.shape
    common_keys, common_values = common.permute(1, 2, 0, 3)
    own_keys, own_values = own.flatten(1, 2)

    def times_common(left: Tensor, right: Tensor) -> Tensor:
        return wide_bmm(left.transpose(0, 1).flatten(1, 2), right).unflatten(1, (rows, -1)).transpose(0, 1)

    def times_own(left: Tensor, right: Tensor) -> Tensor:
        return wide_bmm(left.flatten(0, 1), right).unflatten(0, (rows, -1))

    grouped = queries.unflatten(1, (len(common_keys), -1))  # [rows, kv_heads, group, dim]
    scores = torch.cat([times_common(grouped, common_keys.mT), times_own(grouped, own_keys.mT)], dim=-1)
    shares = scores.div_(math.sqrt(dim)).masked_fill_(unseen, -torch.inf).softmax(-1).to(queries.dtype)
    on_common, on_own = shares.tensor_split([len(common)], dim=-1)
    attended = times_own(on_own, own_values) + times_common(on_common, common_values)
    return attended.flatten(1, 2).to(queries.dtype)
