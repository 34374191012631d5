"""Load all of a checkpoint's weights, in the dtype that its makers run it in, or stop the job."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from pipelines.engines.devices import has_bfloat16
from prompt_utils.errors import SettingsError

# Trainers save a model inside DistributedDataParallel, torch.compile, FSDP or activation checkpointing.
# The last three can wrap single blocks too. Further inside a name, `module` may be a model's own layer.
_INNER_WRAPPERS = "_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module"
_WRAPPERS = {rf"^(?:(?:module|{_INNER_WRAPPERS})\.)+": "", rf"\.(?:(?:{_INNER_WRAPPERS})\.)+": "."}
_HALF_PRECISION = (torch.bfloat16, torch.float16)
_SCALES = re.compile(r"\.weight\.|\.SCB$|_scale(_inv)?$")  # What quantizers store beside a weight.


def unwrapped(name: str) -> str:
    """A weight's name without the parts that a trainer's wrappers added."""
    for pattern, replacement in _WRAPPERS.items():
        name = re.sub(pattern, replacement, name)
    return name


def load_strictly(
    from_pretrained: Any, source: str, *, what: str, stage: str, unused: Sequence[str] = (), **arguments: Any
) -> Any:
    """Call a transformers class's `from_pretrained`, which by itself only logs weights that do not match."""
    model, report = from_pretrained(
        source,
        **arguments
        | {
            "key_mapping": _WRAPPERS | (arguments.get("key_mapping") or {}),
            "ignore_mismatched_sizes": True,  # They are then in the report, by name.
            "output_loading_info": True,
        },
    )
    require_all_weights(report, model, what=what, stage=stage, unused=unused)
    return model


def require_all_weights(
    report: Mapping[str, Any], model: Any, *, what: str, stage: str, unused: Sequence[str] = ()
) -> None:
    """`report` is the library's, less what it declares ignorable. `unused` holds prefixes to skip."""
    missing, misshapen = report["missing_keys"], [name for name, *_ in report["mismatched_keys"]]
    left_over = [name for name in report["unexpected_keys"] if not name.startswith(tuple(unused))]
    faults = {"missing": missing, "of another shape": misshapen, "left over": left_over}
    if not any(faults.values()):
        return
    listed = [f"  {fault}: {name_some(names)}" for fault, names in faults.items() if names]
    if missing or misshapen:
        advice = (
            "It would run on random weights. Use a whole checkpoint, with the config that it was saved with."
        )
    else:
        advice = (
            "The model may have been trained with layers that this class lacks. If it works without them, "
            f"give the start of their names in {stage}.options.unused_weights=[PREFIX,...]."
        )
    raise SettingsError(
        "\n".join([f"{what}: the weights do not match {type(model).__name__}.", *listed, advice])
    )


def name_some(names: Collection[str]) -> str:
    first = sorted(names)[:3]
    return ", ".join(first) + (f" and {len(names) - len(first)} more" if len(names) > len(first) else "")


def read_headers(files: Iterable[Path]) -> dict[str, torch.Tensor]:
    """Each tensor's name, shape and dtype, without its values."""
    return {
        name: tensor
        for file in files
        for name, tensor in load_state_dict(str(file), map_location="meta").items()
    }


def stored_dtype(tensors: Mapping[str, torch.Tensor]) -> torch.dtype:
    """The dtype of most of the weights that are not quantized."""
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        if not _SCALES.search(name):
            counts[tensor.dtype] += tensor.numel()
    return max((torch.float32, *_HALF_PRECISION), key=counts.__getitem__)


def compute_dtype(
    device: torch.device,
    stored: torch.dtype | None,
    quantization: Mapping[str, Any] | None = None,
    half: torch.dtype = torch.bfloat16,
) -> torch.dtype:
    """The dtype to compute in when the user names none. `quantization` is the checkpoint's own config.

    Float32 files hold a trainer's master copy, which its makers run in `half` on an accelerator.
    A model made for bfloat16 can overflow in float16, so a card without bfloat16 keeps float32.
    """
    declared = getattr(torch, str((quantization or {}).get("bnb_4bit_compute_dtype")), None)
    for dtype in (declared, stored):
        if dtype in _HALF_PRECISION:
            return dtype
    if device.type == "cpu" or (half == torch.bfloat16 and not has_bfloat16(device)):
        return torch.float32
    return half
