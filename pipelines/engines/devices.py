"""Find a stage's devices, and see how much room they have."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import psutil
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch.nn.attention import SDPBackend, sdpa_kernel

from prompt_utils.errors import SettingsError


def find_devices(platform: str, indices: Sequence[int] | None, setting: str) -> list[torch.device]:
    if platform == "cpu":
        return [torch.device("cpu")]
    kind = "cuda" if platform == "rocm" else platform
    count = getattr(torch, kind).device_count() if hasattr(torch, kind) else 0
    indices = list(indices or [0])
    if max(indices) >= count:
        raise SettingsError(
            f"{setting}={indices} on platform={platform}, but this worker sees {count} such devices."
        )
    return [torch.device(kind, index) for index in indices]


def free_memory(device: torch.device) -> int:
    """In bytes. Main memory is shared with other programs, so only half of it counts."""
    if device.type in ("cpu", "mps"):
        return psutil.virtual_memory().available // 2
    backend = torch.get_device_module(device)
    backend.empty_cache()
    return int(backend.mem_get_info(device)[0])


def has_bfloat16(device: torch.device) -> bool:
    """NVIDIA cards before Ampere only emulate it."""
    return (
        device.type != "cuda" or bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8
    )


def without_cudnn_attention() -> AbstractContextManager[object]:
    """PyTorch prefers cuDNN's kernel on an H100 or a B200, and it is unfit for decoding.

    It builds a plan for each new length, so at every step. On a B200 it can also give wrong results.
    """
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE]
    return sdpa_kernel([*fused, SDPBackend.MATH])


def is_out_of_memory(error: BaseException) -> bool:
    """Only some of torch's allocators raise its own error class."""
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or any(words in str(error) for words in ("out of memory", "allocate memory"))
        or (isinstance(error, RuntimeError) and should_reduce_batch_size(error))
    )


@contextmanager
def weights_must_fit(what: str, advice: str) -> Iterator[None]:
    """Running out of memory inside this block stops the job with `advice`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SettingsError) or not is_out_of_memory(error):
            raise
        raise SettingsError(f"{what} does not fit in memory. {advice}\n{error}".strip()) from None


def require_main_memory(needed: int) -> None:
    """Linux kills a process that takes too much main memory, so there would be no error to catch."""
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > total:
        raise MemoryError(
            f"The weights take {needed / 1e9:.1f} GB, and this machine has {total / 1e9:.1f} GB."
        )
