"""`dit.weights` and `dit.controlnet`: each is a model's folder or file, here or on the hub.

Planning a job reads these names too, so no library is imported until it is needed.
"""

import re
from collections import defaultdict
from pathlib import Path

from pipelines.engines.diffusers.lora import HubLora
from prompt_utils.errors import SettingsError

CONFIG = "config.json"
STEM = "diffusion_pytorch_model"
SHARD = re.compile(r"-\d{5}-of-(\d{5})")

_ON_THE_HUB = (
    [f"{STEM}.safetensors", f"{STEM}-*-of-?????.safetensors"],
    [f"{STEM}.bin", f"{STEM}-*-of-?????.bin"],
    [f"{STEM}*.safetensors"],  # A repository may hold only a variant.
)


class HubWeights(HubLora):
    """`owner/repo[@revision][/folder or /file]`. A folder is pinned by its config."""

    def weights(self) -> str:
        is_file = self.file and self.file.endswith((".safetensors", CONFIG))
        return str(self.file) if is_file else Path(self.file or "", CONFIG).as_posix()

    def download(self) -> Path:
        """That file in the hub's cache. A config comes with the weights of its commit."""
        from huggingface_hub import hf_hub_download, snapshot_download

        name = self.weights()
        file = Path(hf_hub_download(self.repo, name, revision=self.revision))
        commit = file.parents[name.count("/")].name
        for patterns in _ON_THE_HUB:
            if file.name != CONFIG or any(_has_all_shards(file.parent, plain) for plain in _ON_THE_HUB[:2]):
                break
            wanted = [name.removesuffix(CONFIG) + pattern for pattern in patterns]
            snapshot_download(self.repo, revision=commit, allow_patterns=wanted)
        return file


def _has_all_shards(folder: Path, patterns: list[str]) -> bool:
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    return bool(files) and not lacks_shards(files)


def lacks_shards(files: list[Path]) -> bool:
    return any(
        len(shards) < int(shard[1])
        for shards in _by_model(files).values()
        if (shard := SHARD.search(shards[0].name))
    )


def _by_model(files: list[Path]) -> dict[str, list[Path]]:
    """A model's shards go together, under the name of the first."""
    models = defaultdict(list)
    for file in sorted(files):
        models[file.with_name(SHARD.sub(r"-of-\1", file.name))].append(file)
    return {shards[0].name: shards for shards in models.values()}


def find_weights(source: str) -> Path:
    """The folder or the file, fetched if it is on the hub."""
    hub = HubWeights.named(source)
    path = hub.download() if hub else Path(source).expanduser()
    return path.parent if path.name == CONFIG else path


def files_of_model(path: Path, variant: str | None, what: str) -> list[Path]:
    """The one file or set of shards that is meant. `what` is the setting, with its value."""
    if path.is_file():
        if path.suffix != ".safetensors":
            raise SettingsError(f"{what} is not a .safetensors file. Name one, or a model's folder.")
        return [path]
    if not path.is_dir():
        raise SettingsError(f"{what} is not a file or folder.")
    models = _by_model([*path.glob("*.safetensors"), *path.glob("*model*.bin")])
    for suffix in (f"{variant}.safetensors", "safetensors", "bin"):
        usual = {name: files for name, files in models.items() if SHARD.sub("", name) == f"{STEM}.{suffix}"}
        if usual:
            models = usual
            break
    if len(models) > 1:
        raise SettingsError(f"{what} holds {', '.join(models)}. Name one file, as in {what}/FILE.")
    if not models:
        raise SettingsError(f"{what} holds no weights.{suggest_subfolders(path, what)}")
    return next(iter(models.values()))


def suggest_subfolders(path: Path, what: str) -> str:
    """A trainer's checkpoint has a folder for each model, and for its moving average."""
    names = sorted({file.parent.name for file in path.glob(f"*/{STEM}*")} - {"vae"})
    return f" Name the model's own folder: {' or '.join(f'{what}/{name}' for name in names)}" * bool(names)
