"""Encode each prompt only once, and as if it were alone.

A prompt encoded in a batch may be padded to its longest mate, which can change its picture. So most
pipelines' `encode_prompt` runs per row, and only embeddings of one shape are stacked into a batch.
"""

import copy
import inspect
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from diffusers import DiffusionPipeline

from pipelines.engines.diffusers.memo import Memo, content_of, tensors_in
from pipelines.engines.diffusers.tokens import Reading, TokenWatch

_TEXT_ARGUMENT = re.compile(r"(negative_)?prompt(_\d)?")
_EMBEDDING_BYTES = 256 * 2**20
# These pad every prompt to one length, and their encoders are too small for one prompt to keep a device busy.
_ENCODES_TOGETHER = re.compile(
    "(StableDiffusion|StableDiffusionXL|SanaSprint)(ControlNet)?(Img2Img|Inpaint)?Pipeline"
)

_Encoded = tuple[Any, list[Reading]]


class Unbatchable(Exception):
    """This pipeline can draw these rows only one at a time."""


class UnevenPrompts(Exception):
    """The rows of a batch have embeddings of different shapes. Those with equal labels fit together."""

    def __init__(self, labels: list[Hashable]) -> None:
        self.labels = labels


class Encoders:
    """Takes the place of the pipeline's own encoding methods."""

    def __init__(self, pipe: DiffusionPipeline) -> None:
        self.tokens = TokenWatch(pipe)
        self.per_row = hasattr(pipe, "encode_prompt")
        self._together = bool(_ENCODES_TOGETHER.fullmatch(type(pipe).__name__))
        self._readings: list[list[Reading]] = []
        self._template_tokens = getattr(pipe, "prompt_template_encode_start_idx", None)
        self._prompts = Memo(
            _EMBEDDING_BYTES, lambda result: 1024 + sum(t.nbytes for t in tensors_in(result))
        )
        self._memos = [self._prompts]
        self._loras: list[str] = []  # Those that were on the text encoders for what is remembered.
        if self.per_row:
            self._original = pipe.encode_prompt
            self._signature = inspect.signature(pipe.encode_prompt)
            pipe.encode_prompt = self._encode_batch
        if not self.per_row or "negative_prompt" in self._signature.parameters:
            # Each new prompt brings the negative one along. Two places keep it from being encoded again.
            for name, component in pipe.components.items():
                if name.startswith("text_encoder") and component is not None:
                    self._remember(component, "forward", 2)
        if hasattr(getattr(pipe, "vae", None), "encode"):
            self._remember(pipe.vae, "encode", 4)  # A row's samples share its input images.

    def begin(self, rows: int) -> None:
        self.tokens.take()
        self._readings = [[] for _ in range(rows)]

    def readings(self) -> list[list[Reading]]:
        """What the tokenizers read for each row of the call that has just ended."""
        elsewhere = self.tokens.take()
        return [own + elsewhere for own in self._readings]

    def forget(self) -> None:
        for memo in self._memos:
            memo.clear()

    def forget_unless_made_with(self, loras: list[str]) -> None:
        if loras != self._loras:
            self.forget()
            self._loras = loras

    def _remember(self, model: Any, method: str, capacity: int) -> None:
        self._memos.append(Memo(capacity))
        setattr(model, method, self._memos[-1].wrap(getattr(model, method)))

    def _encode_batch(self, *args: Any, **kwargs: Any) -> Any:
        shared = self._signature.bind(*args, **kwargs).arguments
        count = len(self._readings)
        prompts = {name: value for name, value in shared.items() if _TEXT_ARGUMENT.fullmatch(name)}
        texts = {
            name: each for name, each in prompts.items() if isinstance(each, list) and len(each) == count
        }
        # A second prompt from `dit.options` is one string, which the pipeline would not repeat for a batch.
        together = self._together and not any(prompts[name] for name in prompts.keys() - texts.keys())

        def arguments_of(*rows: int) -> dict[str, Any]:
            return shared | {name: [value[row] for row in rows] for name, value in texts.items()}

        def encode(missing: list[int]) -> list[_Encoded]:
            if together and len(missing) > 1:
                return self._encode_rows(arguments_of(*missing), len(missing))
            return [self._encode_row(arguments_of(row)) for row in missing]

        settings = content_of(shared | dict.fromkeys(prompts))
        keys = [
            (settings, *(content_of(each[row] if name in texts else each) for name, each in prompts.items()))
            for row in range(count)
        ]
        rows, read = zip(*self._prompts.get(keys, encode), strict=True)
        for readings, more in zip(self._readings, read, strict=True):
            readings += more
        if count == 1 or not texts:
            return copy.deepcopy(rows[0])  # The pipeline may change it in place.
        labels: list[Hashable] = [tuple(tensor.shape for tensor in tensors_in(row)) for row in rows]
        if len(set(labels)) > 1:
            raise UnevenPrompts(labels)
        return _stack(rows)

    def _encode_rows(self, arguments: dict[str, Any], count: int) -> list[_Encoded]:
        parts, readings = self._original(**arguments), self.tokens.take()
        return [
            (tuple(None if part is None else part[[row]] for part in parts), readings[row::count])
            for row in range(count)
        ]

    def _encode_row(self, arguments: dict[str, Any]) -> _Encoded:
        embeddings = self._original(**arguments)
        readings = self.tokens.take()
        if self._template_tokens is not None:
            # The Qwen-Image family drops its template's tokens, then cuts the embeddings a second time.
            kept = next(tensors_in(embeddings)).shape[-2] + self._template_tokens
            readings = [reading.capped(kept) for reading in readings]
        return embeddings, readings


def _stack(rows: Sequence[Any]) -> Any:
    """What `encode_prompt` would return for the batch, given what it returned for each row."""
    first = rows[0]
    if first is None:
        return None
    if isinstance(first, tuple):
        return tuple(_stack(parts) for parts in zip(*rows, strict=True))
    if isinstance(first, list) and len(first) <= 1:
        return [copy.deepcopy(item) for row in rows for item in row]
    if isinstance(first, torch.Tensor) and len(first) == 1:
        return torch.cat(list(rows))
    if isinstance(first, torch.Tensor) and first.ndim == 2 and all(torch.equal(first, row) for row in rows):
        return first.clone()  # Token positions, which have no batch dimension.
    raise Unbatchable("This pipeline's embeddings cannot be stacked into a batch.")
