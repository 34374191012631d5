"""The mixture of experts: tokens are sorted by expert, and each projection is one grouped product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipelines.hunyuan.config import MoeConfig
from pipelines.hunyuan.ops import fuse, linear
from pipelines.hunyuan.weights import Weights

FP8 = torch.float8_e4m3fn


def swiglu(x: Tensor) -> Tensor:
    plain, gate = x.chunk(2, dim=-1)
    return F.silu(gate).mul_(plain)


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in FP8, and the float32 scale that restores it."""
    scales = rows.abs().amax(-1).float().clamp(min=1e-12) / torch.finfo(FP8).max
    return (rows / scales[..., None]).to(FP8), scales


def _by_expert(rows: Tensor, ends: Tensor) -> list[tuple[int, Tensor]]:
    groups = rows.tensor_split(ends[:-1].tolist())
    return [(expert, group) for expert, group in enumerate(groups) if len(group)]


class Projection:
    """One weight matrix of every expert."""

    def __init__(self, weights: Weights, name: str, experts: int, inputs: int, outputs: int) -> None:
        self.weight = torch.stack(
            [weights.take(f"{i}.{name}.weight", outputs, inputs) for i in range(experts)]
        )

    def __call__(self, x: Tensor, ends: Tensor, order: Tensor | None = None) -> Tensor:
        """Project `x[order]`, where expert `i` takes the rows from `ends[i - 1]` to `ends[i]`."""
        rows = x if order is None else x.index_select(0, order)
        if x.is_cuda and _is_aligned(self.weight):
            return F.grouped_mm(rows, self.weight.mT, offs=ends)
        return torch.cat([linear(group, self.weight[expert]) for expert, group in _by_expert(rows, ends)])


class Fp8Projection:
    """The same in half the memory, with a scale for each output channel and for each token."""

    def __init__(self, plain: Projection, compiled: bool) -> None:
        values, scales = zip(*map(quantize, plain.weight), strict=True)
        self.weight, self.scales = torch.stack(values), torch.stack(scales)
        self.quantize = fuse(quantize, compiled)
        self.has_kernel = (
            plain.weight.dtype == torch.bfloat16
            and _is_hopper(self.weight.device)
            and _is_aligned(self.weight)
        )

    def __call__(self, x: Tensor, ends: Tensor, order: Tensor | None = None) -> Tensor:
        rows, scales = self.quantize(x)  # Before `order` repeats each token for each of its experts.
        if order is not None:
            rows, scales = (
                rows.view(torch.uint8).index_select(0, order).view(FP8),
                scales.index_select(0, order),
            )
        if self.has_kernel:
            return torch._scaled_grouped_mm(
                rows, self.weight.mT, scales, self.scales, ends, out_dtype=x.dtype
            )
        # Products of raw FP8 values would overflow float16.
        dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
        products = [
            linear(group, self.weight[expert].to(dtype)) * self.scales[expert]
            for expert, group in _by_expert(rows.to(dtype), ends)
        ]
        return torch.cat(products).mul_(scales[:, None]).to(x.dtype)


def _is_aligned(weight: Tensor) -> bool:
    """Grouped products take only sides that are multiples of 16 bytes, as those of every release are."""
    return all(side * weight.itemsize % 16 == 0 for side in weight.shape[1:])


def _is_hopper(device: torch.device) -> bool:
    """The only cards for which PyTorch has a grouped FP8 product with these scales."""
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    )


class Experts:
    def __init__(self, weights: Weights, hidden: int, config: MoeConfig, fp8: bool, compiled: bool) -> None:
        def projection(name: str, inputs: int, outputs: int) -> Projection | Fp8Projection:
            plain = Projection(weights / "experts", name, config.experts, inputs, outputs)
            return Fp8Projection(plain, compiled) if fp8 else plain

        shared_width = config.width * config.shared_experts
        self.top_k = config.top_k
        self.router = weights.to(dtype=torch.float32).take("gate.wg.weight", config.experts, hidden)
        self.expert_ids = torch.arange(config.experts, device=weights.device)
        self.up = projection("gate_and_up_proj", hidden, 2 * config.width)
        self.down = projection("down_proj", config.width, hidden)
        self.shared_up = weights.take("shared_mlp.gate_and_up_proj.weight", 2 * shared_width, hidden)
        self.shared_down = weights.take("shared_mlp.down_proj.weight", hidden, shared_width)
        self.swiglu = fuse(swiglu, compiled)

    def __call__(self, x: Tensor) -> Tensor:
        """Nothing here waits for the device: even the experts' row counts stay on it."""
        logits, chosen = F.linear(x.float(), self.router).topk(self.top_k)
        shares = logits.softmax(-1).to(x.dtype)  # Equals the full softmax, rescaled over the chosen.
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, self.expert_ids, right=True, out_int32=True)
        outputs = self.down(self.swiglu(self.up(x, ends, order // self.top_k)), ends)
        # One kernel gathers, weighs and sums each token's rows, in a fixed order.
        routed = F.embedding_bag(
            order.argsort().view_as(chosen), outputs, mode="sum", per_sample_weights=shares
        )
        return routed.add_(linear(self.swiglu(linear(x, self.shared_up)), self.shared_down))
