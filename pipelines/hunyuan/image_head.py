"""From latents to tokens and back, at a given time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipelines.hunyuan.config import Config
from pipelines.hunyuan.ops import Conv2d, GroupNorm, Linear
from pipelines.hunyuan.weights import Weights

_FREQUENCIES = 128
_EPS = 1e-5


class TimeEmbedder:
    def __init__(self, weights: Weights, hidden: int) -> None:
        steps = torch.arange(_FREQUENCIES, dtype=torch.float32)
        self.frequencies = torch.exp(-math.log(10000) * steps / _FREQUENCIES).to(weights.device)
        self.first = Linear(weights / "mlp.0", 2 * _FREQUENCIES, hidden)
        self.second = Linear(weights / "mlp.2", hidden, hidden)

    def __call__(self, times: Tensor) -> Tensor:
        angles = times[:, None] * self.frequencies
        waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(self.first.weight.dtype)
        return self.second(F.gelu(self.first(waves)))


class TimedBlock:
    """A residual block whose second norm is scaled and shifted by the time."""

    def __init__(
        self, weights: Weights, embedder: TimeEmbedder, hidden: int, inputs: int, outputs: int
    ) -> None:
        self.embedder = embedder
        self.to_modulation = Linear(weights / "emb_layers.1", hidden, 2 * outputs)
        self.norm1 = GroupNorm(weights / "in_layers.0", inputs, _EPS)
        self.conv1 = Conv2d(weights / "in_layers.2", inputs, outputs)
        self.norm2 = GroupNorm(weights / "out_layers.0", outputs, _EPS)
        self.conv2 = Conv2d(weights / "out_layers.3", outputs, outputs)
        self.skip = Conv2d(weights / "skip_connection", inputs, outputs, 1) if inputs != outputs else None

    def modulations(self, times: Tensor) -> Tensor:
        """One for each time, so that a whole schedule takes one product."""
        return self.to_modulation(F.silu(self.embedder(times)))

    def __call__(self, x: Tensor, modulation: Tensor) -> Tensor:
        scale, shift = modulation[:, None, None].chunk(2)
        y = self.conv1(F.silu(self.norm1(x)))
        y = self.conv2(F.silu(self.norm2(y) * (1 + scale) + shift))
        return y + (self.skip(x) if self.skip else x)


class ImageHead:
    def __init__(self, weights: Weights, config: Config) -> None:
        hidden, width, channels = config.hidden, config.image_head_width, config.vae["latent_channels"]

        def embedder(name: str) -> TimeEmbedder:
            return TimeEmbedder(weights / name, hidden)

        self.dtype = weights.dtype
        self.time_token = embedder("timestep_emb")
        self.guidance_token = embedder("guidance_emb") if config.takes_guidance else None
        self.next_time_token = embedder("timestep_r_emb") if config.takes_next_time else None
        inward, outward = weights / "patch_embed.model", weights / "final_layer.model"
        self.conv_in = Conv2d(inward / 0, channels, width)
        self.block_in = TimedBlock(inward / 1, embedder("time_embed"), hidden, width, hidden)
        self.block_out = TimedBlock(outward / 0, embedder("time_embed_2"), hidden, hidden, width)
        self.norm_out = GroupNorm(outward / "1.0", width, _EPS)
        self.conv_out = Conv2d(outward / "1.2", width, channels)

    def lead_tokens(self, times: Tensor, guidance: float) -> Tensor:
        """[steps, tokens, hidden]: what precedes the image at each step. `times` ends with the final 0."""
        tokens = [self.time_token(times[:-1])]
        if self.guidance_token:
            # The reference rounds this input to bfloat16, and the model was trained so.
            scale = torch.full_like(times[:-1], 1000 * guidance, dtype=torch.bfloat16)
            tokens.append(self.guidance_token(scale.float()))
        if self.next_time_token:
            tokens.append(self.next_time_token(times[1:]))
        return torch.stack(tokens, dim=1)

    def to_tokens(self, latents: Tensor, modulation: Tensor) -> Tensor:
        """[channels, rows, columns] -> [rows * columns, hidden]"""
        maps = self.block_in(self.conv_in(latents[None].to(self.dtype)), modulation)
        return maps.permute(0, 2, 3, 1).flatten(0, 2)

    def to_velocity(self, tokens: Tensor, modulation: Tensor) -> Tensor:
        """[branches, rows, columns, hidden] -> [branches, channels, rows, columns]"""
        maps = self.block_out(tokens.permute(0, 3, 1, 2), modulation)
        return self.conv_out(F.silu(self.norm_out(maps))).float()
