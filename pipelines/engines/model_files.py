"""The local files that a stage loads, and hashes of them."""

import hashlib
import json
import os
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import xxhash

from pipelines.engines.diffusers.lora import PEFT_CONFIG, split_scale
from pipelines.engines.diffusers.weight_files import find_weights
from pipelines.settings import DitSettings, StageSettings

# Logs and results that are dropped beside a checkpoint do not make it another model.
_USUAL_FILES = (
    *("*.safetensors", "*model*.bin", "*lora*.bin", "*.gguf", "*.model", "*.tiktoken", "*.jinja", "*.py"),
    *("*config.json", "*index.json", "*token*.json", "chat_template*", "vocab*", "merges.txt"),
)
_OTHER_FILES = (
    *("*.pt", "*.pth", "*.ckpt", "*.bin", "*.onnx", "*.onnx_data", "*.npz", "*.npy", "*.h5", "*.msgpack"),
    *("*.pkl", "*config.yaml", "tekken.json", "params.json"),
)
_TRAINER_STATE = (
    *("optimizer*", "scheduler.*", "scaler.*", "rng_state*", "random_states*", "training_args*"),
    *("sampler*.bin", "dl_state_dict*", "custom_checkpoint_*"),
)
_WINDOWS, _WINDOW_BYTES = 256, 4096
_WHOLE_BYTES = 32 << 20


def local_model(stage: StageSettings) -> Path | None:
    """A server's name for its model is no file here, even if it looks like one."""
    return Path(stage.model) if stage.model and not stage.base_url and os.path.exists(stage.model) else None


def local_loras(stage: StageSettings) -> list[Path]:
    lora = getattr(stage, "lora", None) or ()
    paths = map(
        os.path.expanduser, [lora] if isinstance(lora, str) else [split_scale(entry)[0] for entry in lora]
    )
    return [Path(path) for path in paths if os.path.exists(path)]


def local_added_models(stage: StageSettings) -> dict[str, Path]:
    """`dit.weights` and `dit.controlnet`, unless they name the hub."""
    named = stage.added_models if isinstance(stage, DitSettings) else {}
    return {
        name: find_weights(source)
        for name, source in named.items()
        if os.path.exists(os.path.expanduser(source))
    }


def files_of(path: Path, patterns: Sequence[str] = (*_USUAL_FILES, *_OTHER_FILES)) -> list[Path]:
    """Those of a folder and of its pipeline's components, or the single file."""
    if not path.is_dir():
        # A PEFT adapter takes its strength from the config beside it.
        config = path.with_name(PEFT_CONFIG)
        return [path, config] if patterns is not _USUAL_FILES and config.is_file() else [path]
    index = path / "model_index.json"
    components = json.loads(index.read_bytes()) if index.is_file() else ()
    folders = [path, *(path / name for name in components if (path / name).is_dir())]
    files = (file for parent in folders for file in parent.iterdir() if file.is_file())
    return sorted(
        file
        for file in files
        if _matches(file, patterns) and (_matches(file, _USUAL_FILES) or not _matches(file, _TRAINER_STATE))
    )


def _matches(file: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in patterns)


def sampled_digest(path: Path) -> str:
    """Tells models apart at once, to name their runs. Stored runs depend on this recipe."""
    digest = hashlib.sha256()
    for file in files_of(path, _USUAL_FILES):
        size = file.stat().st_size
        digest.update(os.fsencode(f"{file.relative_to(path)} {size} "))
        with file.open("rb", buffering=0) as content:
            if size <= _WHOLE_BYTES:
                digest.update(content.read())
                continue
            for window in range(_WINDOWS):
                content.seek((size - _WINDOW_BYTES) * window // (_WINDOWS - 1))
                digest.update(content.read(_WINDOW_BYTES))
    return digest.hexdigest()[:16]


def whole_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()
