"""Run a model on many rows' tokens laid end to end, by standing in for its attention function."""

import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from pipelines.engines.devices import is_out_of_memory, without_cudnn_attention
from pipelines.engines.kv_store import KVStore, Step

logger = logging.getLogger(__name__)

# Vision models that put images among the decoder's own tokens, and read the text after them causally.
_PLAIN_VISION_MODELS = {
    *("gemma3", "hunyuan_vl", "idefics3", "llava", "smolvlm"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
}
_NAME = "genbatch_packed"
_attend: ContextVar[Callable[..., Any]] = ContextVar(_NAME, default=sdpa_attention_forward)
AttentionInterface.register(_NAME, lambda *args, **kwargs: _attend.get()(*args, **kwargs))
AttentionMaskInterface.register(_NAME, sdpa_mask)


class _Unpackable(Exception):
    pass


class PackedModel:
    def __init__(self, model: Any) -> None:
        """Raises if the model needs more of its attention than causal softmax over stored keys and values."""
        self.model = model
        self.reads_images = model.config.model_type in _PLAIN_VISION_MODELS
        # A model takes a mask of four dimensions as it is, and builds none of its own.
        self._no_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=model.device)
        self._windows = _windows(model)
        self._templates: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._inspect()

    @classmethod
    def adopt(cls, model: Any) -> "PackedModel | None":
        """None for a model that only `generate` can run. Outside our passes, the model attends as before."""
        config = model.config.get_text_config(decoder=True)
        if model.config.is_encoder_decoder or config._attn_implementation != "sdpa":
            return None
        # Only the decoder's: a vision tower keeps its own attention.
        part = next((name for name in model.config.sub_configs if getattr(model.config, name) is config), "")
        model.set_attn_implementation({part: _NAME})
        try:
            return cls(model)
        except Exception as error:  # An architecture can object to packing in any way at all.
            if is_out_of_memory(error):
                raise
            logger.info("%s runs through generate: %r", type(model).__name__, error)
            model.set_attn_implementation({part: "sdpa"})
            return None

    def new_store(self) -> KVStore:
        return KVStore(self._templates)

    def forward(
        self, step: Step, ids: Sequence[int], positions: Sequence[int], wanted: Sequence[int]
    ) -> torch.Tensor:
        """The logits after the tokens at `wanted`."""
        layers = count()

        def attend(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
            query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
            output = step.attend(
                next(layers), query, key, value, options.get("scaling"), options.get("sliding_window")
            )
            return output[None], None

        return self._run_packed(attend, ids, positions, wanted)

    def read_images(self, inputs: dict[str, Any], store: KVStore, slot: int) -> int:
        """Read a prompt the model's own way, into a slot. Returns how far its positions lag its tokens."""
        layers = iter(store.layers)

        def attend(module: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
            for stored, new in zip(next(layers), (key, value), strict=True):
                stored[slot, :, : new.shape[2]] = new[0]
            return sdpa_attention_forward(module, query, key, value, *args, **options)

        positions = self.model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
        self._run(attend, **inputs, position_ids=positions, logits_to_keep=1)
        return int(inputs["input_ids"].shape[1] - 1 - positions.flatten()[-1])

    def _run_packed(
        self, attend: Any, ids: Sequence[int], positions: Sequence[int], wanted: Sequence[int]
    ) -> Any:
        tokens, places = torch.tensor([[ids], [positions]], device=self.model.device)
        keep = torch.tensor(wanted, dtype=torch.long)
        inputs = {"input_ids": tokens, "position_ids": places, "attention_mask": self._no_mask}
        return self._run(attend, **inputs, logits_to_keep=keep).logits[0]

    def _run(self, attend: Any, **inputs: Any) -> Any:
        previous = _attend.set(attend)
        try:
            with torch.inference_mode(), without_cudnn_attention():
                return self.model(**inputs, use_cache=False)
        finally:
            _attend.reset(previous)

    def _inspect(self) -> None:
        """Run three tokens, to learn each layer's shapes and what it asks of attention.

        With attention stubbed out, a token's logits may depend only on its own id and position. The first
        and last tokens are alike, so any difference passed between rows some other way.
        """

        def attend(module: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
            mask = args[0] if args else options.pop("attention_mask")
            extras = [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]
            if extras or (mask is not None and mask.shape != self._no_mask.shape):
                raise _Unpackable(f"its attention takes {extras or 'a mask of its own'}")
            if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
                raise _Unpackable("its attention is not causal")
            if options.get("sliding_window") != self._windows[module.layer_idx]:
                raise _Unpackable("only its mask knows its sliding window")
            self._templates.append((key[:0], value[:0]))
            return value.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(
                1, 2
            ).contiguous(), None

        logits = self._run_packed(attend, [5, 6, 5], [0, 1, 0], [0, 2]).float()
        if len(self._templates) < len(self._windows) or len(logits) != 2:
            raise _Unpackable("it does not use the attention function or logits_to_keep")
        if (logits[0] - logits[1]).abs().max() > 64 * torch.finfo(self.model.dtype).eps * logits.abs().max():
            raise _Unpackable("its tokens meet outside attention")


def _windows(model: Any) -> list[int | None]:
    """Each layer's sliding window."""
    config = model.config.get_text_config(decoder=True)
    layers = DynamicCache(config=model.config).layers
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if not model.is_backend_compatible() or kinds or not layers:
        raise _Unpackable("it has layers of another kind")
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        raise _Unpackable("it caches more than keys and values")
    if "longrope" in str(getattr(config, "rope_parameters", None)):
        raise _Unpackable("its rotary frequencies follow the longest row")
    return [getattr(layer, "sliding_window", None) for layer in layers]
