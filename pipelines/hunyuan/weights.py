"""Where the model's parts get their tensors."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipelines.engines.weights import unwrapped
from prompt_utils.errors import SettingsError

INDEX_FILE = "model.safetensors.index.json"
# Given a tensor's name, its shape and the device that wants it.
Source = Callable[[str, tuple[int, ...], torch.device], Tensor]


@dataclass(frozen=True)
class Weights:
    """The tensors under one name prefix, delivered to one device in one dtype."""

    source: Source
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> "Weights":
        return replace(self, device=device or self.device, dtype=dtype or self.dtype)

    def take(self, name: str, *shape: int) -> Tensor:
        # A copy, so that the file's mapping is released and only one tensor is ever held twice.
        return self.source(self.prefix + name, shape, self.device).to(self.device, self.dtype, copy=True)


class StoredTensor(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class SafetensorsFolder:
    """A checkpoint's weight files, whether one or many. Names are those without a trainer's wrappers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stored: dict[str, StoredTensor] = {}
        files = set(folder.glob("*.safetensors"))
        if (folder / INDEX_FILE).is_file():  # It tells this release's shards from leftovers.
            files = {
                folder / name
                for name in json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()
            }
        for file in sorted(files):
            try:
                self._read_header(file)
            except (SafetensorError, OSError) as error:
                raise SettingsError(f"{file} cannot be read ({error}). Download it again.") from error

    @property
    def is_quantized(self) -> bool:
        return any(tensor.dtype not in ("F64", "F32", "F16", "BF16") for tensor in self.stored.values())

    def __call__(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        with safe_open(self.stored[name].file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(self.stored[name].key)
        return tensor

    def _read_header(self, file: Path) -> None:
        with safe_open(file, "pt") as tensors:
            for key in tensors.offset_keys():
                name, header = unwrapped(key), tensors.get_slice(key)
                if other := self.stored.get(name):
                    raise SettingsError(
                        f"{name} is in both {other.file} and {file}. Keep one set of weights."
                    )
                self.stored[name] = StoredTensor(file, key, tuple(header.get_shape()), header.get_dtype())
