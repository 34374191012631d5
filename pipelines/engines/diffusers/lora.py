"""`dit.lora`: each entry is a file, a folder or `owner/repo[@revision][/file]`, then maybe `:scale`.

Planning a job reads these names too, so no library is imported until it is needed.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from prompt_utils.errors import SettingsError

PEFT_CONFIG = "adapter_config.json"  # Beside a PEFT adapter's weights. It holds their strength.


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
    def named(cls, source: str) -> Self | None:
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

    def download(self) -> Path:
        """The weights in the hub's cache, beside the PEFT config of the same commit if there is one."""
        from huggingface_hub import errors, hf_hub_download

        name = self.weights()
        file = Path(hf_hub_download(self.repo, name, revision=self.revision))
        config, commit = Path(name).with_name(PEFT_CONFIG).as_posix(), file.parents[name.count("/")].name
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(self.repo, config, revision=commit)
        return file


def find_file(source: str) -> Path:
    if lora := HubLora.named(source):
        return lora.download()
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
