"""The transformer, over the packed tokens of any number of sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pipelines.hunyuan.config import Config
from pipelines.hunyuan.experts import Experts
from pipelines.hunyuan.ops import fuse, linear
from pipelines.hunyuan.weights import Weights

# (layer, queries [tokens, heads, dim], keys and values [tokens, 2, kv_heads, dim]) -> like the queries
Attend = Callable[[int, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Pass:
    """What the layers need to know about a batch besides its hidden states."""

    attend: Attend
    rotations: dict[torch.device, Tensor]
    wanted: Tensor | None  # The tokens whose output is read, if not all.


def split_heads(qkv: Tensor, rotation: Tensor, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Rotate, then normalise. Each KV head's rows are its queries, its key and its value."""
    cos, sin = rotation[:, :, None, None]
    low, high = qkv[:, :, :-1].float().chunk(2, dim=-1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    normed = F.rms_norm(turned, turned.shape[-1:], eps=eps).to(qkv.dtype) * norm
    return normed[:, :, :-1].flatten(1, 2), torch.stack([normed[:, :, -1], qkv[:, :, -1]], dim=1)


class Layer:
    def __init__(self, weights: Weights, config: Config, index: int, fp8: bool, compiled: bool) -> None:
        hidden, dim, group = config.hidden, config.head_dim, config.heads // config.kv_heads
        attention = weights / "self_attn"
        self.index, self.eps, self.is_last = index, config.eps, index == len(config.layers) - 1
        self.qkv_shape = (config.kv_heads, group + 2, dim)
        self.attention_norm = weights.take("input_layernorm.weight", hidden)
        self.qkv = attention.take("qkv_proj.weight", (config.heads + 2 * config.kv_heads) * dim, hidden)
        query_norm, key_norm = (attention.take(f"{name}_layernorm.weight", dim) for name in ("query", "key"))
        self.head_norm = torch.stack([query_norm] * group + [key_norm])
        self.out = attention.take("o_proj.weight", hidden, config.heads * dim)
        self.experts_norm = weights.take("post_attention_layernorm.weight", hidden)
        self.experts = Experts(weights / "mlp", hidden, config.layers[index], fp8, compiled)
        self.split_heads = fuse(split_heads, compiled)

    def __call__(self, x: Tensor, batch: Pass) -> Tensor:
        qkv = linear(F.rms_norm(x, x.shape[-1:], self.attention_norm, self.eps), self.qkv)
        heads = self.split_heads(
            qkv.unflatten(1, self.qkv_shape), batch.rotations[x.device], self.head_norm, self.eps
        )
        attended = batch.attend(self.index, *heads).flatten(1)
        if self.is_last and batch.wanted is not None:  # The others were needed only as keys and values.
            x, attended = x[batch.wanted], attended[batch.wanted]
        x = x + linear(attended, self.out)
        return x + self.experts(F.rms_norm(x, x.shape[-1:], self.experts_norm, self.eps))


class Decoder:
    """Each device holds one stage: a run of layers. Inputs and outputs live on the first."""

    def __init__(
        self, weights: Weights, config: Config, devices: Sequence[torch.device], fp8: bool, compiled: bool
    ) -> None:
        self.config, self.devices = config, devices
        # The first stage gets the short share, as its device also holds the image parts.
        cuts = [len(config.layers) * stage // len(devices) for stage in range(len(devices) + 1)]
        self.stages = [
            [
                Layer(weights.to(device) / "model.layers" / index, config, index, fp8, compiled)
                for index in range(start, stop)
            ]
            for device, start, stop in zip(devices, cuts, cuts[1:], strict=False)
        ]
        self.embedding = weights.take("model.wte.weight", config.vocabulary, config.hidden)
        self.final_norm = weights.take("model.ln_f.weight", config.hidden)
        self.head = weights.take("lm_head.weight", config.vocabulary, config.hidden)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.embedding[torch.tensor(ids, device=self.embedding.device)]

    def plan(self, attend: Attend, positions: Tensor, wanted: Sequence[int] | None = None) -> Pass:
        """`positions` holds each token's (y, x). Even frequencies turn with y and odd ones with x."""
        dim = self.config.head_dim
        frequencies = 1 / self.config.rope_base ** (torch.arange(0, dim, 2) / dim)
        angles = positions[:, torch.arange(dim // 2) % 2] * frequencies
        rotation = torch.stack([angles.cos(), angles.sin()])
        return Pass(
            attend,
            {device: rotation.to(device) for device in self.devices},
            None if wanted is None else torch.tensor(wanted, device=self.devices[-1]),
        )

    def run_stage(self, stage: int, x: Tensor, batch: Pass) -> Tensor:
        for layer in self.stages[stage]:
            x = layer(x, batch)
        return x

    def __call__(self, x: Tensor, batch: Pass) -> Tensor:
        for stage, device in enumerate(self.devices):
            x = self.run_stage(stage, x.to(device), batch)
        return x.to(self.devices[0])

    def logits(self, x: Tensor, among: Tensor | None = None) -> Tensor:
        head = self.head if among is None else self.head[among]
        return linear(F.rms_norm(x, x.shape[-1:], self.final_norm, self.config.eps), head).float()
