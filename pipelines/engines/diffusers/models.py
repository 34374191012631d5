"""The models that a job puts into its pipeline: the denoiser of `dit.weights`, and `dit.controlnet`."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import SafetensorError

from pipelines.engines.diffusers.components import load_model
from pipelines.engines.diffusers.options import Options
from pipelines.engines.diffusers.state_dicts import as_diffusers_folder
from pipelines.engines.diffusers.weight_files import CONFIG, files_of_model, find_weights
from pipelines.settings import DitSettings
from prompt_utils.errors import SettingsError


@dataclass(frozen=True)
class DenoiserLoader:
    """A pipeline's call for its denoiser. Made again, it gives the same dtype and quantization."""

    cls: Any
    folder: Path
    arguments: Mapping[str, Any]

    def load(self, dit: DitSettings) -> Any:
        arguments = copy.deepcopy(dict(self.arguments))  # A quantizer changes its config.
        if dit.weights is None:
            what, unused = f"dit.model={dit.model}, {self.folder.name}", Options.of(dit).unused_weights
            return load_model(self.cls, self.folder, what, unused, **arguments)
        with _blaming(what := f"dit.weights={dit.weights}"):
            path = find_weights(dit.weights)
            return _load(self.cls, self._config_for(path, what), path, what, dit, arguments)

    def _config_for(self, path: Path, what: str) -> dict[str, Any]:
        """The base's, since the pipeline was built around it. Only how the weights are stored may differ."""
        base, own = _config_in(self.folder), _config_in(path)
        parameters = inspect.signature(self.cls).parameters
        defaults = json.loads(
            json.dumps({name: each.default for name, each in parameters.items()}, default=str)
        )
        before = defaults | {"_class_name": self.cls.__name__} | base
        changes = [
            f"  {name}: {before[name]!r} in dit.model, {own[name]!r} here"
            for name in ("_class_name", *defaults)
            # Diffusers' releases write an option that is off as null or as false.
            if name in own and (own[name] or None) != (before[name] or None)
            if own[name] != f"FSDP{before[name]}"  # FSDP2 gives the model a class of its own.
        ]
        if changes:
            advice = "Set dit.model to its own base, or name its .safetensors file to ignore the config."
            raise SettingsError(
                "\n".join([f"{what} has another config than the base:", *changes[:8], advice])
            )
        base.pop("quantization_config", None)
        return base | {name: own[name] for name in ["quantization_config"] if own.get(name)}


def controlnet_class(dit: DitSettings) -> Any:
    with _blaming(what := f"dit.controlnet={dit.controlnet}"):
        name = str(_config_in(find_weights(str(dit.controlnet))).get("_class_name"))
    if "ControlNet" not in name or not hasattr(diffusers, name):
        raise SettingsError(f"{what} is not a folder whose {CONFIG} names a ControlNet class of diffusers.")
    return getattr(diffusers, name)


def load_controlnet(dit: DitSettings, dtype: torch.dtype) -> Any:
    with _blaming(what := f"dit.controlnet={dit.controlnet}"):
        path = find_weights(str(dit.controlnet))
        return _load(controlnet_class(dit), _config_in(path), path, what, dit, {"dtype": dtype})


def _load(
    cls: Any, config: Mapping[str, Any], path: Path, what: str, dit: DitSettings, arguments: dict[str, Any]
) -> Any:
    options = Options.of(dit)
    files = files_of_model(path, options.load.get("variant"), what)
    with as_diffusers_folder(cls, config, files, what, options.unused_weights) as folder:
        arguments |= {"variant": None, "use_safetensors": True}
        return load_model(cls, folder, what, options.unused_weights, **arguments)


def _config_in(path: Path) -> dict[str, Any]:
    return dict(json.loads((path / CONFIG).read_bytes())) if (path / CONFIG).is_file() else {}


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except SettingsError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise SettingsError(f"{what} cannot be loaded: {str(error).strip()}") from error
