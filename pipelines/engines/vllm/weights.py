"""Check a checkpoint's weights before vLLM starts, which leaves a missing linear layer at random values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from pipelines.engines.chat.adapter import Adapter
from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.weights import load_model, weight_headers
from pipelines.engines.weights import unwrapped
from pipelines.settings import ArSettings
from prompt_utils.errors import SettingsError

_FORMAT = "genbatch"
# With one of these options, vLLM reads other files than transformers would, or builds another model.
_READS_OTHERWISE = {"load_format", "config_format", "download_dir", "hf_overrides", "hf_config_path"}


def check_weights(checkpoint: Checkpoint, ar: ArSettings) -> dict[str, Any]:
    """Returns the arguments of `LLM` that these weights need."""
    if ar.options.keys() & _READS_OTHERWISE or checkpoint.is_in_mistral_format:
        return {}
    headers = weight_headers(checkpoint)
    # transformers cannot build a quantized model without the quantizer's library.
    if headers and not checkpoint.quantization and _transformers_has_its_class(checkpoint):
        load_model(checkpoint, ar, device_map="meta")  # It matches names and shapes, and reads no values.
    unused = list(ar.options.get("unused_weights", ()))
    if not unused and all(unwrapped(name) == name for name in headers):
        return {}
    return {
        "load_format": _FORMAT,
        "model_loader_extra_config": {"unused_weights": unused},
        "worker_extension_cls": f"{__name__}.{RegistersLoader.__name__}",
    }


def check_adapter(checkpoint: Checkpoint, ar: ArSettings, adapter: Adapter) -> None:
    """vLLM passes over layers that the model lacks, and gives all layers one rank and strength."""
    config = adapter.config
    if adapter.changes_base or config.use_dora or config.rank_pattern or config.alpha_pattern:
        raise SettingsError(
            f"vLLM runs only plain LoRAs of one rank, unlike ar.lora={ar.lora}. Use ar.engine=transformers."
        )
    reads_alike = not (ar.options.keys() & _READS_OTHERWISE or checkpoint.is_in_mistral_format)
    if reads_alike and not checkpoint.quantization and _transformers_has_its_class(checkpoint):
        adapter.attach(load_model(checkpoint, ar, device_map="meta"))


def _transformers_has_its_class(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if checkpoint.sees else MODEL_FOR_CAUSAL_LM_MAPPING
    return type(config) in classes and classes[type(config)].__name__ in (config.architectures or ())


class RegistersLoader:
    """Each of vLLM's workers imports its extension class, and so registers the loader below."""


@register_model_loader(_FORMAT)
class UnwrappingLoader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        self._unused = tuple(load_config.model_loader_extra_config["unused_weights"])
        super().__init__(replace(load_config, load_format="hf", model_loader_extra_config={}))

    def get_all_weights(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        for name, tensor in super().get_all_weights(*args, **kwargs):
            if not unwrapped(name).startswith(self._unused):
                yield unwrapped(name), tensor
