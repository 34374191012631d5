"""Run a vision model's processor, and only once for the same images."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pipelines.engines.chat.calls import Call
from prompt_utils.chat import ChatFormat
from prompt_utils.errors import RowError

_REMEMBERED = 256


def unknown_arguments(chat: ChatFormat, names: Iterable[str]) -> str:
    """Those that the processor would drop with only a log line."""
    return ", ".join(
        name
        for name in names
        if not chat.processor or name not in chat.processor.image_processor.valid_kwargs.__annotations__
    )


def process(chat: ChatFormat, calls: Sequence[Call]) -> Any:
    """The model's inputs, padded on the left, for calls that have images and the same processor arguments."""
    first = calls[0]
    if not first.text:
        raise RowError(
            "prompt_token_ids with an image: this engine would tokenise them again. Use ar.engine=vllm."
        )
    if unknown := unknown_arguments(chat, first.processor_kwargs):
        raise RowError(f"bad mm_processor_kwargs: this model's image processor would drop {unknown}")
    arguments = {**first.processor_kwargs, "return_tensors": "pt"}
    if not chat.adds_special_tokens(first.text):
        arguments["add_special_tokens"] = False
    if len(calls) > 1:
        arguments |= {"padding": True, "padding_side": "left"}
    try:
        return chat.processor(
            text=[call.text for call in calls], images=[list(call.images) for call in calls], **arguments
        )
    except Exception as error:  # Each model's processor has its own ways to reject an input.
        raise RowError(f"the model's processor refuses the row: {error}") from error


@dataclass(slots=True)
class Pictured:
    """A prompt with its image placeholders expanded."""

    ids: list[int]
    digest: bytes  # Equal placeholders stand for the same pixels only under an equal digest.
    images_end: int  # The ids from here on are text.
    inputs: Any = None  # The processor's output, if it had to run.


class Expander:
    """Expands a further question on the same images by reusing the first one's ids for them."""

    def __init__(self, chat: ChatFormat, image_token_id: int) -> None:
        self._chat = chat
        self._image_token_id = image_token_id
        self._placeholder = chat.tokenizer.convert_tokens_to_ids(chat.image_token)
        self._added = set(chat.tokenizer.added_tokens_decoder)
        self._heads: dict[tuple[bytes, tuple[int, ...]], list[int]] = {}

    def __call__(self, call: Call) -> Pictured:
        digest = _digest(call)
        split = _after_last(call.ids, self._placeholder)
        key, tail = (digest, tuple(call.ids[:split])), call.ids[split:]
        inputs = None
        if key in self._heads and call.text:
            ids = self._heads[key] + tail
        else:
            inputs = process(self._chat, [call])
            ids = inputs["input_ids"][0].tolist()
            head = ids[: len(ids) - len(tail)]
            # After an added token, no text can merge with what came before.
            if split and head + tail == ids and head[-1] in self._added:
                self._heads[key] = head
                if len(self._heads) > _REMEMBERED:
                    del self._heads[next(iter(self._heads))]
        return Pictured(ids, digest, _after_last(ids, self._image_token_id) or len(ids), inputs)


def move(inputs: Any, model: Any) -> dict[str, Any]:
    def moved(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    return {name: moved(value) for name, value in inputs.items()}


def _after_last(ids: list[int], token: int) -> int:
    return len(ids) - ids[::-1].index(token) if token in ids else 0


def _digest(call: Call) -> bytes:
    shapes = [image.size for image in call.images]
    digest = hashlib.sha256(json.dumps([shapes, dict(call.processor_kwargs)], sort_keys=True).encode())
    for image in call.images:
        digest.update(image.tobytes())
    return digest.digest()
