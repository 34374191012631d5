"""Matrix products and convolutions, each by the quickest route that its device has."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pipelines.hunyuan.weights import Weights

Function = TypeVar("Function", bound=Callable[..., Any])
GROUPS = 32  # Of every GroupNorm in the model.
_WIDENED_AT_ONCE = 2**19  # Weights: few enough to stay in the processor's cache.


@cache
def _cpu_lacks(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _should_widen(x: Tensor) -> bool:
    """Without half-precision instructions, a float32 kernel does the same sums many times faster."""
    return x.is_cpu and _cpu_lacks(x.dtype)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) == 1 or not _should_widen(x):  # For one row, reading the weight is all the work.
        return F.linear(x, weight)
    wide, out = x.float(), x.new_empty(len(x), len(weight))
    rows = max(1, _WIDENED_AT_ONCE // weight.shape[1])
    for block, columns in zip(weight.split(rows), out.split(rows, dim=1), strict=True):
        columns.copy_(F.linear(wide, block.float()))
    return out


def wide_bmm(left: Tensor, right: Tensor) -> Tensor:
    """A batched product that is not rounded to its operands' dtype."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def fuse(function: Function, enabled: bool) -> Function:
    """Compile a chain of elementwise operations into one pass over memory."""
    return cast(Function, torch.compile(function, dynamic=True)) if enabled else function


class Linear:
    def __init__(self, weights: Weights, inputs: int, outputs: int) -> None:
        self.weight = weights.take("weight", outputs, inputs)
        self.bias = weights.take("bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Conv2d:
    def __init__(self, weights: Weights, inputs: int, outputs: int, kernel: int = 3) -> None:
        weight = weights.take("weight", outputs, inputs, kernel, kernel)
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias = weights.take("bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if _should_widen(x) else x.dtype
        weight, bias = self.weight.to(dtype), self.bias.to(dtype)
        return F.conv2d(x.to(dtype), weight, bias, padding=weight.shape[-1] // 2).to(x.dtype)


class GroupNorm:
    """Takes channels-last maps, and sums in float32 whatever their dtype.

    PyTorch's own would change their layout on a GPU, and loses digits over a large map on a CPU.
    """

    def __init__(self, weights: Weights, channels: int, eps: float, pool_batch: bool = False) -> None:
        wide = weights.to(dtype=torch.float32)
        self.weight = wide.take("weight", channels).view(GROUPS, -1)
        self.bias = wide.take("bias", channels).view(GROUPS, -1)
        self.eps, self.pool_batch = eps, pool_batch

    def __call__(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        groups = pixels.reshape(1 if self.pool_batch else len(x), -1, *self.weight.shape)
        centred = groups - _group_means(groups)
        scale = self.weight * torch.rsqrt(_group_means(centred.square()) + self.eps)
        return centred.mul_(scale).add_(self.bias).to(x.dtype).view(pixels.shape).permute(0, 3, 1, 2)


def _group_means(groups: Tensor) -> Tensor:
    return groups.mean(1, keepdim=True, dtype=torch.float32).mean(3, keepdim=True)
