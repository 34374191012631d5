"""Multiply 16-bit weights in float32, on a CPU that has no 16-bit arithmetic.

torch emulates it there, several times slower than converting each weight as it is needed. Both ways sum in
float32 and round once, and the weights stay 16-bit in memory.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

_BLOCK = 1 << 20  # Weights converted at a time: few enough to stay in the CPU's cache.


def widen_linear_layers(model: Any) -> None:
    native = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    if model.dtype in native and not native[model.dtype]():
        for layer in model.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(_widened, layer.weight, layer.bias)  # type: ignore[method-assign]


def _widened(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.numel() == weight.shape[1]:  # One token is bound by memory, not by arithmetic.
        return linear(inputs, weight, bias)
    wide = inputs.float()
    step = max(256, _BLOCK // weight.shape[1])
    blocks = [slice(start, start + step) for start in range(0, len(weight), step)]
    parts = [
        linear(wide, weight[rows].float(), None if bias is None else bias[rows].float()) for rows in blocks
    ]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).to(inputs.dtype)
