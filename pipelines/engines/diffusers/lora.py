"""`dit.lora`: each entry is a file, a folder or `owner/repo[@revision][/file]`, then maybe `:scale`.

Planning a job reads these names too, so no library is imported until it is needed.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from prompt_utils.errors import SettingsError

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline


def split_scale(entry: str) -> tuple[str, str]:
    """The source, and the `:scale` that follows it, if any."""
    scaled = re.fullmatch(r"(.+)(:-?\d*\.?\d+)", entry)
    return (scaled[1], scaled[2]) if scaled else (entry, "")


@dataclass(frozen=True)
class HubLora:
    repo: str
    revision: str | None
    file: str | None

    @classmethod
    def named(cls, source: str) -> "HubLora | None":
        """None for a local path, whether or not it exists."""
        parts = Path(source).parts
        if source.startswith(("/", ".", "~")) or len(parts) < 2 or os.path.exists(source):
            return None
        repo, _, revision = "/".join(parts[:2]).partition("@")
        return cls(repo, revision or None, "/".join(parts[2:]) or None)

    def weights(self) -> str:
        """The file that was named, or the repository's only one."""
        from huggingface_hub import list_repo_files, snapshot_download

        if self.file:
            return self.file
        try:
            names = list_repo_files(self.repo, revision=self.revision)
        except Exception:  # This call has no cache. The next one has, and says what is wrong if that fails.
            cached = Path(
                snapshot_download(self.repo, revision=self.revision, allow_patterns="*.safetensors")
            )
            names = [str(file.relative_to(cached)) for file in cached.rglob("*")]
        return _only_weights(names, self.repo)


def replace_loras(pipe: "DiffusionPipeline", entries: Sequence[str]) -> None:
    """Adapters are never fused into the weights, so removing them restores the model exactly."""
    if not hasattr(pipe, "load_lora_weights"):
        if entries:
            raise SettingsError(f"dit.lora: {type(pipe).__name__} does not load LoRAs. Remove it.")
        return
    pipe.unload_lora_weights()
    scales = {}
    for number, entry in enumerate(entries):
        name = f"lora_{number}"
        source, scale = split_scale(entry)
        scales[name] = float(scale.removeprefix(":") or 1)
        try:
            file = _find_file(source)
            pipe.load_lora_weights(str(file.parent), weight_name=file.name, adapter_name=name)
        except SettingsError:
            raise
        except Exception as error:  # Each file format and each converter has errors of its own.
            raise SettingsError(f"dit.lora={entry} cannot be loaded: {error}") from error
        if not any(name in adapters for adapters in pipe.get_list_adapters().values()):
            raise SettingsError(f"dit.lora={entry} has no weights for {type(pipe).__name__}.")
    if scales:
        pipe.set_adapters(list(scales), list(scales.values()))


def _find_file(source: str) -> Path:
    from huggingface_hub import hf_hub_download

    if lora := HubLora.named(source):
        return Path(hf_hub_download(lora.repo, lora.weights(), revision=lora.revision))
    path = Path(source).expanduser()
    if path.is_dir():
        return path / _only_weights(os.listdir(path), source)
    if not path.is_file():
        raise FileNotFoundError("there is no such file or folder.")
    return path


def _only_weights(names: Iterable[str], source: str) -> str:
    # Given several, diffusers would take whichever is listed first.
    weights = sorted(name for name in names if name.endswith(".safetensors"))
    if len(weights) != 1:
        listed = ", ".join(weights) or "no .safetensors file"
        raise SettingsError(f"dit.lora={source} holds {listed}. Name one file, as in {source}/FILE.")
    return weights[0]
