"""The weights of a pipeline's components: their files, their dtype, and loading all of them."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from diffusers import ModelMixin
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from pipelines.engines import weights

DENOISERS = ("transformer", "unet")

_MADE_FOR_FLOAT16 = re.compile("UNet|PixArt|HunyuanDiT|AuraFlow")  # Later denoisers use bfloat16.
# A text encoder is often a whole model's checkpoint, loaded by the class that leaves off its head.
_HEADS = ("lm_head.", "text_projection.")
_FROM_PRETRAINED = ModelMixin.from_pretrained.__func__  # Which `strict_loading` replaces.


def default_dtype(folder: Path, variant: str | None, device: torch.device) -> torch.dtype:
    """The denoiser decides, since few pipelines work with components that differ."""
    denoiser = next((folder / name for name in DENOISERS if (folder / name).is_dir()), None)
    if denoiser is None:
        return torch.float32
    config = json.loads((denoiser / "config.json").read_bytes())
    return weights.compute_dtype(
        device,
        weights.stored_dtype(weights.read_headers(_weight_files(denoiser, variant))),
        config.get("quantization_config"),
        torch.float16 if _MADE_FOR_FLOAT16.search(config.get("_class_name", "")) else torch.bfloat16,
    )


def loaded_bytes(folders: Sequence[Path], variant: str | None, dtype: torch.dtype) -> int:
    return sum(
        tensor.numel() * (dtype.itemsize if tensor.is_floating_point() else tensor.itemsize)
        for folder in folders
        for tensor in weights.read_headers(_weight_files(folder, variant)).values()
    )


@contextmanager
def strict_loading(model: str, unused: Sequence[str], load_denoiser: Callable[..., Any]) -> Iterator[None]:
    """Inside this block, each component loads all of its weights or raises SettingsError.

    A pipeline's `from_pretrained` has no argument for this, and discards its components' reports.
    `load_denoiser` is given the class, the folder and the arguments with which the denoiser would load.
    """
    load_encoder = PreTrainedModel.from_pretrained.__func__

    def name_of(folder: str) -> str:
        return f"dit.model={model}, {Path(folder).name}"

    def from_transformers(cls: type, folder: str, **arguments: Any) -> Any:
        arguments["use_kernels"] = False  # Transformers would fetch code from the hub, and run it.
        blame: dict[str, Any] = {"what": name_of(folder), "stage": "dit", "unused": (*_HEADS, *unused)}
        return weights.load_strictly(load_encoder.__get__(cls), folder, **blame, **arguments)

    def from_diffusers(cls: type, folder: str, **arguments: Any) -> Any:
        if Path(folder).name in DENOISERS:
            return load_denoiser(cls, Path(folder), arguments)
        return load_model(cls, Path(folder), name_of(folder), unused, **arguments)

    with (
        patch.object(PreTrainedModel, "from_pretrained", classmethod(from_transformers)),
        patch.object(ModelMixin, "from_pretrained", classmethod(from_diffusers)),
    ):
        yield


def load_model(cls: type, folder: Path, what: str, unused: Sequence[str], **arguments: Any) -> Any:
    """One of diffusers' own models, with all of its weights."""
    with _without_wrappers(folder, arguments.get("variant")) as plain:
        loaded, report = _FROM_PRETRAINED(cls, str(plain), **arguments, output_loading_info=True)
    weights.require_all_weights(report, loaded, what=what, stage="dit", unused=unused)
    return loaded


def _weight_files(folder: Path, variant: str | None) -> list[Path]:
    """As diffusers chooses them: the variant's where this component has it, and safetensors first."""
    for wanted in (variant or "", ""):
        for pattern in ("*.safetensors", "*model*.bin"):
            files = sorted(folder.glob(pattern))
            if files := [file for file in files if file.stem.partition(".")[2].split("-")[0] == wanted]:
                return files
    return []


@contextmanager
def _without_wrappers(folder: Path, variant: str | None) -> Iterator[Path]:
    """The folder, or a temporary copy with plain names. Diffusers cannot rename weights as it loads."""
    files = _weight_files(folder, variant)
    if all(name == weights.unwrapped(name) for name in weights.read_headers(files)):
        yield folder
        return
    with TemporaryDirectory(prefix="genbatch-") as copy:
        shutil.copy(folder / "config.json", copy)
        for file in files:
            save = save_file if file.suffix == ".safetensors" else torch.save
            save(_renamed(load_state_dict(str(file))), Path(copy, file.name))
        for file in folder.glob("*.index*.json"):
            index = json.loads(file.read_bytes())
            Path(copy, file.name).write_text(
                json.dumps(index | {"weight_map": _renamed(index["weight_map"])})
            )
        yield Path(copy)


def _renamed(by_name: Mapping[str, Any]) -> dict[str, Any]:
    return {weights.unwrapped(name): value for name, value in by_name.items()}
