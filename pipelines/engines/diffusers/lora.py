"""`dit.lora`: each entry is a file, a folder, `owner/repo` or `owner/repo/file`, then maybe `:scale`."""

import re
from collections.abc import Sequence
from pathlib import Path

from diffusers import DiffusionPipeline
from huggingface_hub import hf_hub_download, list_repo_files

from prompt_utils.errors import SettingsError


def replace_loras(pipe: DiffusionPipeline, entries: Sequence[str]) -> None:
    """Adapters are never fused into the weights, so removing them restores the model exactly."""
    if not hasattr(pipe, "load_lora_weights"):
        if entries:
            raise SettingsError(f"dit.lora: {type(pipe).__name__} does not load LoRAs. Remove it.")
        return
    pipe.unload_lora_weights()
    scales = {}
    for number, entry in enumerate(entries):
        name = f"lora_{number}"
        scaled = re.fullmatch(r"(.+):(-?\d*\.?\d+)", entry)
        source, scales[name] = (scaled[1], float(scaled[2])) if scaled else (entry, 1.0)
        try:
            file = _find_file(source)
            pipe.load_lora_weights(str(file.parent), weight_name=file.name, adapter_name=name)
        except Exception as error:  # Each file format and each converter has errors of its own.
            raise SettingsError(f"dit.lora={entry} cannot be loaded: {error}") from error
        if not any(name in adapters for adapters in pipe.get_list_adapters().values()):
            raise SettingsError(f"dit.lora={entry} has no weights for {type(pipe).__name__}.")
    if scales:
        pipe.set_adapters(list(scales), list(scales.values()))


def _find_file(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        return path / _only_weights([file.name for file in path.iterdir()], source)
    if source.startswith(("/", ".", "~")) or len(path.parts) < 2:
        raise FileNotFoundError("there is no such file or folder.")
    repo, file = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    return Path(hf_hub_download(repo, file or _only_weights(list_repo_files(repo), source)))


def _only_weights(names: list[str], source: str) -> str:
    # Given several, diffusers would take whichever is listed first.
    weights = sorted(name for name in names if name.endswith(".safetensors"))
    if len(weights) != 1:
        listed = ", ".join(weights) or "no .safetensors file"
        raise ValueError(f"it holds {listed}. Name one file, as in {source}/FILE.")
    return weights[0]
