"""Multiply in float32 on a CPU, but hold the weights as float16 where that loses nothing.

Most checkpoints are stored in 16 bits, and a decoding step reads every weight for only a few tokens.
FBGEMM widens them in registers, so half as many bytes cross the memory bus.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch

_OPS = torch.ops.quantized
_ROWS_AT_ONCE = 1024


class _NarrowLinear(torch.nn.Linear):
    packed: Any

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return _OPS.linear_dynamic_fp16(inputs[None], self.packed)[0]  # It refuses a lone vector.

    @cached_property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """For the few models that read a layer's weight without calling the layer."""
        return _OPS.linear_unpack_fp16(self.packed)[0]


def narrow_linear_layers(model: Any) -> None:
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(_OPS, "linear_prepack_fp16")
    # Quantizers and offloading hooks leave a layer's class as it is, but manage its weight themselves.
    is_plain = not getattr(model, "hf_quantizer", None) and set(getattr(model, "hf_device_map", {})) <= {""}
    if has_fbgemm and is_plain and model.dtype == torch.float32:
        layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
        with ThreadPoolExecutor(torch.get_num_threads()) as packers:
            list(packers.map(_narrow, reversed(layers)))  # The last, the output layer, takes longest.


def drop_unpacked_weights(model: Any) -> None:
    """peft reads each layer's weight once, for its dtype, and the float32 copy would stay."""
    for layer in model.modules():
        if isinstance(layer, _NarrowLinear):
            vars(layer).pop("weight", None)


def _narrow(layer: Any) -> None:
    if all(map(_fits_float16, layer.weight.detach().split(_ROWS_AT_ONCE))):
        layer.packed = _OPS.linear_prepack_fp16(layer.weight, layer.bias)
        del layer.weight
        layer.__class__ = _NarrowLinear


def _fits_float16(rows: torch.Tensor) -> bool:
    """The tiniest bfloat16 values do not, so each row may be off by less than float32 would round it."""
    lost = rows.half().float().sub_(rows).norm(dim=1)
    return bool((lost <= torch.finfo(torch.float32).eps * rows.norm(dim=1)).all())
