"""Read a chat model's weights through transformers, all of them or none."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_files

from pipelines.engines.chat.checkpoint import Checkpoint, explain_load_error
from pipelines.engines.weights import load_strictly, read_headers
from pipelines.settings import ArSettings
from prompt_utils.errors import SettingsError


def weight_headers(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The names, shapes and dtypes in its safetensors files, which are fetched. Empty for other formats."""
    files = [checkpoint.file("model.safetensors")]
    try:
        if not files[0] and (index := checkpoint.file("model.safetensors.index.json")):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            files = cached_files(checkpoint.name, shards, revision=checkpoint.source["revision"])
        return read_headers(Path(file) for file in files if file)
    except Exception as error:  # The errors of safetensors have no narrower base.
        raise explain_load_error(checkpoint.name, error) from error


def load_model(checkpoint: Checkpoint, ar: ArSettings, **arguments: Any) -> Any:
    if checkpoint.sees:
        loader = transformers.AutoModelForImageTextToText
    elif checkpoint.config.is_encoder_decoder:
        loader = transformers.AutoModelForSeq2SeqLM
    else:
        loader = transformers.AutoModelForCausalLM
    unused = ar.options.get("unused_weights", ())
    arguments.setdefault("use_kernels", False)  # Recent transformers fetch and run kernels from the Hub.
    try:
        return load_strictly(
            loader.from_pretrained,
            str(ar.model),
            what=f"ar.model={ar.model}",
            stage="ar",
            unused=unused,
            **checkpoint.source | arguments,
        )
    except SettingsError:
        raise
    except (OSError, ValueError, TypeError, ImportError) as error:
        if arguments.get("device_map") == "auto" and "disk" in str(error):
            raise MemoryError(str(error)) from error  # The layers that found no room on the cards.
        raise explain_load_error(ar.model, error) from error
