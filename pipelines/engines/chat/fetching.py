"""Fetching a chat model once, though its repository may hold the weights in several formats."""

from fnmatch import fnmatch
from pathlib import Path

from pipelines.settings import Task

_OTHER_RUNTIMES = ["original/*", "metal/*", "onnx/*", "*.onnx", "*.h5", "*.msgpack", "*.ot", "*.tflite"]
_SAME_WEIGHTS = ["pytorch_model*.bin", "consolidated*", "*.gguf"]
FORMAT_OPTIONS = ("load_format", "config_format", "tokenizer_mode", "use_safetensors", "variant", "gguf_file")


def fetch(task: Task) -> Path:
    from huggingface_hub import snapshot_download

    assert task.ar is not None
    model, revision = str(task.ar.model), task.ar.revision
    folder = Path(
        snapshot_download(model, revision=revision, ignore_patterns=_OTHER_RUNTIMES + _SAME_WEIGHTS)
    )
    names = [file.name for file in folder.iterdir()]
    # Without transformers' tokenizer, a checkpoint is read in Mistral's format, from the consolidated files.
    has_usual_files = "tokenizer_config.json" in names and any(
        fnmatch(n, "model*.safetensors") for n in names
    )
    if not has_usual_files or task.ar.options.keys() & FORMAT_OPTIONS:
        snapshot_download(model, revision=revision, ignore_patterns=_OTHER_RUNTIMES)
    return folder
