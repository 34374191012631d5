"""Telling a whole checkpoint from one that a trainer is writing or deleting. No weights are read."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pipelines.engines.diffusers.lora import PEFT_CONFIG
from pipelines.engines.diffusers.weight_files import CONFIG, SHARD, STEM, lacks_shards, suggest_subfolders
from pipelines.engines.model_files import files_of

_PIPELINE_INDEX = "model_index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_WEIGHTS = (".safetensors", ".gguf", ".onnx", ".npz", ".npy", ".h5", ".msgpack", ".pkl", *_PICKLES)
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab*", "*.tiktoken", "tekken.json")


def unfinished_part(path: Path, key: str) -> str | None:
    """What it lacks as a value of this setting, in words that follow its name."""
    try:
        if path.is_dir():
            return next(_flaws(path, key), None)
        if path.suffix not in _WEIGHTS:
            return "holds no weights"
        return None if _is_whole(path) else "is cut short"
    except FileNotFoundError:
        return "is being deleted"


def _flaws(folder: Path, key: str) -> Iterator[str]:
    index = folder / _PIPELINE_INDEX
    if not index.exists() or key != "dit.model":
        yield from _flaws_of_model(folder, key)
    elif not _is_whole(index):
        yield f"has only part of {index.name}"
    else:
        for name, entry in json.loads(index.read_bytes()).items():
            if isinstance(entry, list) and all(entry) and not name.startswith("_"):
                if not any((folder / name).glob("*")):
                    yield f"has no {name}"
                elif any(
                    file.name == CONFIG or file.suffix in _WEIGHTS for file in (folder / name).iterdir()
                ):
                    yield from (f"{flaw} in {name}" for flaw in _flaws_of_model(folder / name, key))


def _flaws_of_model(folder: Path, key: str) -> Iterator[str]:
    files = [file for file in files_of(folder) if file.parent == folder]
    yield from (f"has only part of {file.name}" for file in files if not _is_whole(file))
    if not (weights := [file for file in files if file.suffix in _WEIGHTS]):
        is_part = key in ("dit.weights", "dit.controlnet")
        if key == "dit.model" and any(folder.glob(f"*/{CONFIG}")):
            yield f"has no {_PIPELINE_INDEX}"
        hint = suggest_subfolders(folder, str(folder)) if is_part else ""
        yield "holds no weights" + f".{hint}" * bool(hint)
    if lacks_shards(weights):
        yield "lacks some of its shards"
    # Each library writes these beside the weights, some of them afterwards.
    if any(SHARD.search(file.name) for file in weights) and not any(folder.glob("*.index*.json")):
        yield "has no index of its shards"
    configs = {STEM: CONFIG, "adapter_model": PEFT_CONFIG}
    if key.endswith(".model"):  # Elsewhere, this is accelerate's name for bare weights.
        configs |= {"model": CONFIG, "pytorch_model": CONFIG}
    for stem, config in configs.items():
        if any(file.name.startswith(stem) for file in weights) and not (folder / config).exists():
            yield f"has no {config}"
    has_tokenizer = any(file for name in _VOCABULARIES for file in folder.glob(name))
    if key == "ar.model" and (folder / CONFIG).exists() and not has_tokenizer:
        yield "has no tokenizer"


def _is_whole(file: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy"):  # It compares the header with the file's length.
                return True
        if file.suffix == ".json":
            json.loads(file.read_bytes())
    except (SafetensorError, ValueError):
        return False
    if file.suffix in _PICKLES:
        with file.open("rb") as content:
            start = content.read(2)
        return len(start) == 2 and (
            start != b"PK" or zipfile.is_zipfile(file)
        )  # A zip's directory comes last.
    return True
