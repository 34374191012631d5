"""Where the model's parts get their tensors."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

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


class SafetensorsFolder:
    """A checkpoint's weight files, whether one or many."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}
        files = set(folder.glob("*.safetensors"))
        if (folder / INDEX_FILE).is_file():  # It tells this release's shards from leftovers.
            files = {
                folder / name
                for name in json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()
            }
        for file in sorted(files):
            try:
                with safe_open(file, "pt") as tensors:
                    self.files |= dict.fromkeys(tensors.keys(), file)
            except (SafetensorError, OSError) as error:
                raise SettingsError(f"{file} cannot be read ({error}). Download it again.") from error

    def __call__(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if name not in self.files:
            raise SettingsError(f"{self.folder} has no tensor {name}. Check that its download is complete.")
        with safe_open(self.files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise SettingsError(
                f"{name} in {self.folder} has shape {tuple(tensor.shape)}, but config.json implies {shape}. "
                "Use the weights and config.json of one release."
            )
        if tensor.itemsize < 2:
            raise SettingsError(
                f"{name} in {self.folder} is quantized. Use the original weights, with quantization=fp8."
            )
        return tensor
