"""The general path: `generate` on batches of similar length. It serves any architecture."""

import inspect
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from pipelines.engines.chat.calls import Call, Completion
from pipelines.engines.chat.checkpoint import Checkpoint, room_for_reply
from pipelines.engines.devices import without_cudnn_attention
from pipelines.engines.halving import BatchLimit, MemoryWatch
from pipelines.engines.transformers import pictures
from pipelines.engines.transformers.rows import TOO_BIG, Row, TokenSampler
from prompt_utils.errors import RowError


class _Unbatchable(Exception):
    """The rows are fine, but must run apart."""


class PaddedDecoder:
    def __init__(
        self, model: Any, checkpoint: Checkpoint, sampler: TokenSampler, batch: int, window: int
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._sampler = sampler
        self._batch = BatchLimit(batch)
        self._window = max(window, batch)
        self._waiting: list[Call] = []
        # Left padding shifts a row's tokens, unless the model is told their positions and heeds them.
        self._pads = model.config.is_encoder_decoder or (
            "position_ids" in inspect.signature(model.forward).parameters
            and not getattr(checkpoint.text_config, "attn_temperature_tuning", False)
        )

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def room(self) -> int:
        return 0 if self._waiting else self._window

    def add(self, call: Call) -> None:
        self._waiting.append(call)

    def step(self) -> list[Completion]:
        self._waiting.sort(key=lambda call: (_kind(call), len(call.ids)))
        calls = [call for call in self._waiting[: self._batch.size] if _kind(call) == _kind(self._waiting[0])]
        del self._waiting[: len(calls)]
        return self._run(calls)

    def _run(self, calls: list[Call]) -> list[Completion]:
        """Halve a batch that fails, until only the rows at fault do."""
        try:
            with MemoryWatch(), without_cudnn_attention():
                return self._generate(calls)
        except (RowError, _Unbatchable) as error:
            problem = str(error)
        else:  # Memory ran out.
            problem = TOO_BIG
            if len(calls) == 1:
                self._batch.restore()
            else:
                self._batch.halve(len(calls))
        if len(calls) == 1:
            return [Completion(calls[0], error=problem)]
        half = len(calls) // 2
        return self._run(calls[:half]) + self._run(calls[half:])

    @torch.inference_mode()
    def _generate(self, calls: list[Call]) -> list[Completion]:
        inputs = self._collate(calls)
        rows = [self._start(call, inputs, at) for at, call in enumerate(calls)]
        if not (self._pads or inputs["attention_mask"].all()):
            raise _Unbatchable
        longest, context = max(row.budget for row in rows), self._checkpoint.context
        if (
            len(rows) > 1
            and context
            and max(row.start or row.prompt_tokens for row in rows) + longest > context
        ):
            raise _Unbatchable  # Carrying on for the others would take a row past the context.

        def pick(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            live = [at for at, row in enumerate(rows) if row.completion is None]
            if live:
                self._sampler.advance([rows[at] for at in live], logits[live], self._checkpoint.decode)
            tokens = [[self._pad if row.completion else row.ids[-1]] for row in rows]
            return torch.zeros_like(logits).scatter_(1, torch.tensor(tokens, device=logits.device), 1.0)

        def finished(ids: torch.Tensor, logits: Any, **_: Any) -> torch.Tensor:
            return torch.tensor([row.completion is not None for row in rows], device=ids.device)

        self._model.generate(
            **pictures.move(inputs, self._model),
            max_new_tokens=longest,
            pad_token_id=self._pad,
            logits_processor=[pick],
            stopping_criteria=[finished],
        )
        return [row.completion for row in rows if row.completion]

    @property
    def _pad(self) -> int:
        return self._checkpoint.tokenizer.pad_token_id or 0

    def _collate(self, calls: list[Call]) -> Any:
        if calls[0].images:
            if len(calls) > 1 and self._checkpoint.tokenizer.pad_token is None:
                raise _Unbatchable
            return pictures.process(self._checkpoint.chat, calls)
        side = "right" if self._model.config.is_encoder_decoder else "left"
        if calls[0].embeds is None:
            name, filler, rows = (
                "input_ids",
                self._pad,
                [torch.tensor(call.ids, dtype=torch.long) for call in calls],
            )
        else:
            name, filler, rows = "inputs_embeds", 0, [call.embeds for call in calls]
        masks = [torch.ones(len(row), dtype=torch.long) for row in rows]
        return {
            name: pad_sequence(rows, True, filler, side),
            "attention_mask": pad_sequence(masks, True, 0, side),
        }

    def _start(self, call: Call, inputs: Any, at: int) -> Row:
        real = inputs["attention_mask"][at].bool()
        length, context = int(real.sum()), self._checkpoint.context
        prompt = inputs["input_ids"][at][real].tolist() if "input_ids" in inputs else []
        budget = room_for_reply(length, context, call.max_tokens)
        if self._model.config.is_encoder_decoder:
            starts = self._model.generation_config
            first = (
                starts.bos_token_id
                if starts.decoder_start_token_id is None
                else starts.decoder_start_token_id
            )
            row = self._sampler.start(call, prompt, room_for_reply(1, context, call.max_tokens), [first])
        else:
            row = self._sampler.start(call, prompt, budget)
        row.prompt_tokens = length
        return row


def _kind(call: Call) -> tuple[bool, int, str]:
    """Only calls of one kind can share a batch."""
    return call.embeds is None, len(call.images), repr(call.processor_kwargs)
