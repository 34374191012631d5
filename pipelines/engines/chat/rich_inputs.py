"""Check a row's own ids, embeddings and processor arguments, which would crash a whole batch if wrong."""

from collections.abc import Mapping
from typing import Any

import torch

from pipelines.engines.chat.calls import Call
from prompt_utils.errors import RowError


def read_rich_inputs(given: Mapping[str, Any], call: Call, text_config: Any) -> None:
    if "prompt_token_ids" in given:
        call.ids = _token_ids(given["prompt_token_ids"], text_config.vocab_size)
    if "prompt_embeds" in given:
        if call.ids or call.images:
            raise RowError("bad prompt_embeds: they are the whole prompt, so they go with no ids or images")
        call.embeds = _embeddings(given["prompt_embeds"], text_config.hidden_size)
    if kwargs := given.get("mm_processor_kwargs"):
        if not isinstance(kwargs, Mapping):
            raise RowError("bad mm_processor_kwargs: expected a mapping of names to values")
        if not call.images:
            raise RowError("bad mm_processor_kwargs: without an image this engine would drop them")
        call.processor_kwargs = kwargs


def _token_ids(ids: Any, vocabulary: int) -> list[int]:
    if not (
        isinstance(ids, list | tuple) and all(type(token) is int and 0 <= token < vocabulary for token in ids)
    ):
        raise RowError(f"bad prompt_token_ids: expected a list of whole numbers from 0 to {vocabulary - 1}")
    return list(ids)


def _embeddings(values: Any, width: int) -> torch.Tensor:
    problem = RowError(f"bad prompt_embeds: expected one list of {width} finite numbers for each token")
    try:
        embeds = torch.as_tensor(values, dtype=torch.float32)
    except (TypeError, ValueError):
        raise problem from None
    if embeds.ndim != 2 or embeds.shape[1] != width or not embeds.isfinite().all():
        raise problem
    return embeds
