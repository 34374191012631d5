"""Put a chat model on its devices, in the dtype that it is meant to run in."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.weights import load_model, weight_headers
from pipelines.engines.devices import find_devices, free_memory, require_main_memory, weights_must_fit
from pipelines.engines.transformers.narrowing import narrow_linear_layers
from pipelines.engines.transformers.widening import widen_linear_layers
from pipelines.engines.weights import compute_dtype, stored_dtype
from pipelines.settings import Task

_NOT_FOR_LOADING = ("sampling", "mm_processor_kwargs", "unused_weights")


def load(checkpoint: Checkpoint, task: Task, plain_layers: bool = False) -> Any:
    """`plain_layers`: its weights will be replaced, so no layer may pack its own."""
    ar = task.ar
    assert ar is not None
    devices = find_devices(task.platform, ar.devices, "ar.devices")
    options = {name: value for name, value in ar.options.items() if name not in _NOT_FOR_LOADING}
    # Options such as `variant` and `cache_dir` can name other files.
    headers = {} if options.keys() & {"variant", "cache_dir", "subfolder"} else weight_headers(checkpoint)
    dtype = getattr(torch, ar.dtype) if ar.dtype else _default_dtype(checkpoint, headers, devices[0])
    arguments: dict[str, Any] = {"dtype": dtype}
    if len(devices) > 1:
        arguments |= {"device_map": "auto", "max_memory": {each.index: free_memory(each) for each in devices}}
    elif task.platform != "cpu":
        arguments["device_map"] = devices[0]

    with weights_must_fit(f"ar.model={ar.model}", _advice(devices, dtype)):
        if task.platform == "cpu":
            require_main_memory(_size(headers, dtype))
        model = load_model(checkpoint, ar, **arguments | options)
        if "disk" in getattr(model, "hf_device_map", {}).values() and "offload_folder" not in options:
            raise MemoryError("Some of its layers would be read from disk for every token.")
        if task.platform == "cpu" and not plain_layers:
            speed_up_on_cpu(model)
    for layer in model.modules():
        # bitsandbytes saves float32 as a 4-bit layer's compute dtype unless it was told another.
        if type(layer).__name__ == "Linear4bit":
            layer.compute_dtype = dtype
    # Our sampler applies the checkpoint's generation settings, so `generate` must not apply them again.
    starts = {
        name: getattr(checkpoint.generation, name) for name in ("bos_token_id", "decoder_start_token_id")
    }
    model.generation_config = transformers.GenerationConfig(**starts)
    return model


def speed_up_on_cpu(model: Any) -> None:
    narrow_linear_layers(model)
    if torch.backends.mkldnn.is_available():
        widen_linear_layers(model)


def _default_dtype(
    checkpoint: Checkpoint, headers: Mapping[str, torch.Tensor], device: torch.device
) -> torch.dtype:
    stored = checkpoint.config.dtype or checkpoint.text_config.dtype or stored_dtype(headers)
    return compute_dtype(device, stored, checkpoint.quantization)


def _advice(devices: list[torch.device], dtype: torch.dtype) -> str:
    ways = ["set ar.dtype=bfloat16"] if dtype == torch.float32 else []
    if devices[0].type != "cpu":
        one_more = ",".join(map(str, range(len(devices) + 1)))
        ways.append(f"spread it over more cards, as with ar.devices=[{one_more}]")
    return f"{', or '.join([*ways, 'choose a smaller or quantized checkpoint'])}.".capitalize()


def _size(headers: Mapping[str, torch.Tensor], dtype: torch.dtype) -> int:
    """In bytes, once loaded. Quantized weights stay as they are stored."""
    return sum(
        tensor.numel()
        * (dtype.itemsize if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.itemsize)
        for tensor in headers.values()
    )
