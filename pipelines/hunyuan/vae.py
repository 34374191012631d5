"""The video VAE, on one still image. A clip is [frames, channels, height, width], channels last."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipelines.hunyuan.ops import GroupNorm
from pipelines.hunyuan.weights import Weights

Step = Callable[[Tensor], Tensor]


class Conv:
    """A 3D convolution as a 2D one per time tap, which skips every product with the padding in time."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, frames: int, kernel: int = 3) -> None:
        taps = weights.take("weight", outputs, inputs, kernel, kernel, kernel).unbind(2)
        live = taps if frames > 1 else [taps[kernel // 2]]
        self.taps = [tap.clone(memory_format=torch.channels_last) for tap in live]
        self.bias, self.padding = weights.take("bias", outputs), kernel // 2

    def __call__(self, clip: Tensor) -> Tensor:
        out = F.conv2d(clip, self.taps[len(self.taps) // 2], self.bias, padding=self.padding)
        if len(self.taps) > 1:
            out[1:] += F.conv2d(clip[:-1], self.taps[0], padding=1)
            out[:-1] += F.conv2d(clip[1:], self.taps[2], padding=1)
        return out


def _norm(weights: Weights, channels: int) -> GroupNorm:
    return GroupNorm(weights, channels, eps=1e-6, pool_batch=True)


class Block:
    def __init__(self, weights: Weights, inputs: int, outputs: int, frames: int) -> None:
        self.norm1, self.conv1 = (
            _norm(weights / "norm1", inputs),
            Conv(weights / "conv1", inputs, outputs, frames),
        )
        self.norm2, self.conv2 = (
            _norm(weights / "norm2", outputs),
            Conv(weights / "conv2", outputs, outputs, frames),
        )
        self.skip = Conv(weights / "nin_shortcut", inputs, outputs, frames, 1) if inputs != outputs else None

    def __call__(self, clip: Tensor) -> Tensor:
        out = self.conv1(F.silu(self.norm1(clip), inplace=True))
        out = self.conv2(F.silu(self.norm2(out), inplace=True))
        return out.add_(self.skip(clip) if self.skip else clip)


class Attention:
    """One head over all positions of the single frame that reaches the middle."""

    def __init__(self, weights: Weights, width: int) -> None:
        self.norm = _norm(weights / "norm", width)
        *self.qkv, self.out = (
            Conv(weights / name, width, width, 1, 1) for name in ("q", "k", "v", "proj_out")
        )

    def __call__(self, clip: Tensor) -> Tensor:
        normed = self.norm(clip)
        query, key, value = (conv(normed).flatten(2).mT[None] for conv in self.qkv)
        return clip + self.out(F.scaled_dot_product_attention(query, key, value).mT.reshape(clip.shape))


def _middle(weights: Weights, width: int) -> list[Step]:
    first, second = (Block(weights / name, width, width, 1) for name in ("block_1", "block_2"))
    return [first, Attention(weights / "attn_1", width), second]


def _mean_of_runs(clip: Tensor, channels: int) -> Tensor:
    return clip.unflatten(1, (channels, -1)).mean(2)


class Halve:
    """Moves each cell of `time` x 2 x 2 into the channels."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, frames: int, time: int) -> None:
        self.conv, self.time = Conv(weights / "conv", inputs, outputs // (4 * time), frames), time

    def __call__(self, clip: Tensor) -> Tensor:
        out = self._fold(self.conv(clip))
        return out.add_(_mean_of_runs(self._fold(clip), out.shape[1]))

    def _fold(self, clip: Tensor) -> Tensor:
        _, channels, height, width = clip.shape
        cells = clip.permute(0, 2, 3, 1).reshape(-1, self.time, height // 2, 2, width // 2, 2, channels)
        return cells.permute(0, 2, 4, 1, 3, 5, 6).flatten(3).permute(0, 3, 1, 2)


class Double:
    """Moves the channels out into cells of `time` x 2 x 2."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, frames: int, time: int) -> None:
        self.conv, self.time = Conv(weights / "conv", inputs, outputs * 4 * time, frames), time

    def __call__(self, clip: Tensor) -> Tensor:
        frames, _, height, width = clip.shape
        cells = _add_repeated(self.conv(clip), clip).permute(0, 2, 3, 1).unflatten(3, (self.time, 2, 2, -1))
        pixels = cells.permute(0, 3, 1, 4, 2, 5, 6).reshape(frames * self.time, height * 2, width * 2, -1)
        return pixels.permute(0, 3, 1, 2)


def _add_repeated(out: Tensor, clip: Tensor) -> Tensor:
    out.unflatten(1, (clip.shape[1], -1)).add_(clip[:, :, None])
    return out


class VaeEncoder:
    def __init__(self, weights: Weights, config: Mapping[str, Any]) -> None:
        widths, frames, shrink = (
            config["block_out_channels"],
            config["ffactor_temporal"],
            config["ffactor_spatial"],
        )
        self.config, self.dtype, width = config, weights.dtype, widths[0]
        self.steps: list[Step] = [Conv(weights / "conv_in", config["in_channels"], width, frames)]
        for level, level_width in enumerate(widths):
            for block in range(config["layers_per_block"]):
                self.steps.append(Block(weights / f"down.{level}.block.{block}", width, level_width, frames))
                width = level_width
            if shrink > 1:
                time = 2 if shrink <= frames else 1  # Time is halved at the last levels that halve space.
                outputs = widths[level + 1] if config.get("downsample_match_channel", True) else width
                self.steps.append(Halve(weights / f"down.{level}.downsample", width, outputs, frames, time))
                width, frames, shrink = outputs, frames // time, shrink // 2
        self.steps += _middle(weights / "mid", width)
        self.norm_out = _norm(weights / "norm_out", width)
        self.conv_out = Conv(weights / "conv_out", width, 2 * config["latent_channels"], frames)

    def __call__(self, pixels: Tensor) -> Tensor:
        """[3, height, width] in -1..1 -> the latents' mean and log-variance, stacked."""
        clip = pixels.to(self.dtype).expand(self.config["ffactor_temporal"], -1, -1, -1)
        for step in self.steps:
            clip = step(clip)
        out = self.conv_out(F.silu(self.norm_out(clip)))
        return (out + _mean_of_runs(clip, out.shape[1]))[0].float().unflatten(0, (2, -1))

    def sample(self, moments: Tensor, generator: torch.Generator) -> Tensor:
        mean, log_variance = moments
        noise = torch.randn(mean.shape, generator=generator, device=mean.device)
        latents = mean + torch.exp(log_variance.clamp(-30, 20) / 2) * noise
        return (latents - (self.config.get("shift_factor") or 0)) * self.config["scaling_factor"]


class VaeDecoder:
    def __init__(self, weights: Weights, config: Mapping[str, Any]) -> None:
        widths = config["block_out_channels"][::-1]
        self.config, self.dtype, width, frames = config, weights.dtype, widths[0], 1
        self.conv_in = Conv(weights / "conv_in", config["latent_channels"], width, frames)
        self.steps = _middle(weights / "mid", width)
        for level, level_width in enumerate(widths):
            for block in range(config["layers_per_block"] + 1):
                self.steps.append(Block(weights / f"up.{level}.block.{block}", width, level_width, frames))
                width = level_width
            if 2**level < config["ffactor_spatial"]:
                time = 2 if frames < config["ffactor_temporal"] else 1
                outputs = widths[level + 1] if config.get("upsample_match_channel", True) else width
                self.steps.append(Double(weights / f"up.{level}.upsample", width, outputs, frames, time))
                width, frames = outputs, frames * time
        self.norm_out = _norm(weights / "norm_out", width)
        self.conv_out = Conv(weights / "conv_out", width, config["out_channels"], frames)

    def __call__(self, latents: Tensor) -> Tensor:
        """[channels, rows, columns] -> [3, height, width], about -1..1."""
        latents = latents / self.config["scaling_factor"] + (self.config.get("shift_factor") or 0)
        clip = latents[None].to(self.dtype)
        clip = _add_repeated(self.conv_in(clip), clip)
        for step in self.steps:
            clip = step(clip)
        # The picture is the last frame. Every norm pools all frames, so none can be dropped before this.
        return self.conv_out(F.silu(self.norm_out(clip)[-2:]))[-1].float()
