"""Rearrange convolutional models so that a CPU computes the same pictures with less work."""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from diffusers.models.upsampling import Upsample2D
from torch import nn
from torch.nn.functional import conv_transpose2d, pad

_AUTOENCODERS = ("AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderTiny")
_LATENTS_AT_ONCE = 2048  # Positions, each some 64 pixels. More would push a decoder's layers out of cache.


def tune_for_cpu(models: Iterable[Any]) -> None:
    for model in models:
        name = type(model).__name__
        if name not in (*_AUTOENCODERS, "UNet2DConditionModel") or getattr(model, "is_quantized", False):
            continue
        model.to(memory_format=torch.channels_last)  # Convolutions then need not reorder their inputs.
        if name in _AUTOENCODERS:
            model.decoder.forward = partial(_in_slices, model.decoder.forward)
            if model.dtype == torch.float32:  # Sums of 16-bit weights would round.
                _fold_upsampling(model.decoder)


def _in_slices(decode: Any, latents: torch.Tensor) -> torch.Tensor:
    rows = max(1, _LATENTS_AT_ONCE // latents[0, 0].numel())
    return torch.cat([decode(part) for part in latents.split(rows)])


def _fold_upsampling(decoder: Any) -> None:
    for module in decoder.modules():
        if type(module) is Upsample2D and module.interpolate and module.use_conv:
            module.interpolate = False
            _read_at_half_size(module.conv)
        elif type(module) is nn.Sequential:
            for index, (first, second) in enumerate(pairwise(module)):
                if type(first) is nn.Upsample and (first.mode, first.scale_factor) == ("nearest", 2):
                    module[index] = nn.Identity()
                    _read_at_half_size(second)


def _read_at_half_size(conv: Any) -> None:
    """Over doubled pixels, a 3x3 kernel sees only 2x2 distinct ones. Summed taps do 4/9 of the work."""
    taps = pad(conv.weight.detach().flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    taps = taps[..., 1:, :] + taps[..., :-1, :]
    taps = (taps[..., 1:] + taps[..., :-1]).contiguous(memory_format=torch.channels_last)
    conv.forward = partial(conv_transpose2d, weight=taps, bias=conv.bias, stride=2, padding=1)
