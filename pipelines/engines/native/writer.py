"""The text stage: rows join and leave one batch at every step."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipelines.contract import Thought
from pipelines.engines.native.rows import Row
from pipelines.engines.native.script import Script
from pipelines.engines.sampling import Sampler, says_stop, seeded
from pipelines.hunyuan.attention import Cache
from pipelines.hunyuan.decoder import Decoder
from pipelines.hunyuan.prompt import Prompt, prefill
from pipelines.hunyuan.slots import Slots

_TOKENS_PER_ROW = 4096  # Half a gigabyte of cache at the released sizes.


@dataclass
class Draft:
    row: Row
    prompt: Prompt
    generator: torch.Generator
    budget: int
    unforced: dict[int, tuple[int, ...]]  # The transitions that have not happened yet.
    due: deque[int] = field(default_factory=deque)
    written: list[int] = field(default_factory=list)

    @property
    def last(self) -> int:
        return (self.written or self.prompt.ids)[-1]

    def add(self, token: int) -> None:
        self.written.append(token)
        self.due += self.unforced.pop(token, ())


class Writer:
    def __init__(self, decoder: Decoder, script: Script, opening: Cache, keeps_caches: bool) -> None:
        ar, template = script.task.ar, script.template
        assert ar
        self.decoder, self.script, self.template, self.keeps_caches = decoder, script, template, keeps_caches
        self.decoding, self.stops = script.decoding, ar.stop or ()
        self.max_tokens = script.setting(ar.max_tokens, "max_new_tokens", 512)
        self.sampler = Sampler(**script.sampling)
        self.ratio_ids = torch.tensor(template.vocabulary.ratio_ids, device=decoder.devices[0])
        self.slots = Slots(decoder, opening)
        self.writing: list[Draft] = []  # In the order of their slots.
        self.entering: list[Draft] = []

    def stream(self, rows: Iterator[Row], batch_size: int) -> Iterator[Row]:
        for row in rows:
            if not row.result.error:
                with row.failing_alone():
                    draft = self._draft(row)
            if row.result.error:
                yield row
                continue
            while not self._has_memory_for(draft, batch_size):
                yield from self._step()
            self.entering.append(draft)
            while len(self.writing) + len(self.entering) >= batch_size:
                yield from self._step()
        while self.writing or self.entering:
            yield from self._step()

    def _has_memory_for(self, newcomer: Draft, batch_size: int) -> bool:
        """Every slot is as long as the longest, so long rows make the batch smaller."""
        drafts = [*self.writing, *self.entering, newcomer]
        longest = max(len(draft.prompt.ids) + draft.budget for draft in drafts)
        return len(drafts) == 1 or len(drafts) * longest <= batch_size * _TOKENS_PER_ROW

    def _step(self) -> Iterator[Row]:
        self._choose(self._forward())
        return self._retire()

    def _draft(self, row: Row) -> Draft:
        tokens = self.script.to_write(row.request)
        prompt = Prompt(tokens.ids, dict(zip(tokens.image_starts, row.pictures, strict=True)))
        budget = min(self.max_tokens, self.script.max_length - len(tokens.ids))
        return Draft(
            row, prompt, seeded(row.request.seed, self.ratio_ids.device), budget, dict(self.decoding.forced)
        )

    def _forward(self) -> Tensor:
        """The last hidden state of every draft, those that were entering included."""
        hidden = [self.slots.step([draft.last for draft in self.writing])] if self.writing else []
        if self.entering:
            prompts = [
                Prompt((*draft.prompt.ids, *draft.written), draft.prompt.pictures) for draft in self.entering
            ]
            caches, last = prefill(self.decoder, prompts, [draft.row.cache for draft in self.entering])
            for cache in caches:
                self.slots.add(cache)
            hidden.append(last)
            self.writing += self.entering
            self.entering = []
        return torch.cat(hidden)

    def _choose(self, hidden: Tensor) -> None:
        """A forced token needs no logits, and a ratio needs only those of the ratio tokens."""
        drafts = self.writing
        sizing = [slot for slot, draft in enumerate(drafts) if self._is_sizing(draft)]
        free = [slot for slot, draft in enumerate(drafts) if not draft.due and slot not in sizing]
        tokens = {slot: draft.due.popleft() for slot, draft in enumerate(drafts) if draft.due}
        if sizing:
            best = self.decoder.logits(hidden[sizing], among=self.ratio_ids).argmax(-1)
            tokens |= zip(sizing, self.ratio_ids[best].tolist(), strict=True)
        if free:
            sampled = self.sampler(
                self.decoder.logits(hidden[free]), [drafts[slot].generator for slot in free]
            )
            tokens |= zip(free, sampled.tolist(), strict=True)
        for slot, token in tokens.items():
            drafts[slot].add(token)

    def _is_sizing(self, draft: Draft) -> bool:
        return not draft.due and draft.last == self.decoding.ratio_after

    def _retire(self) -> Iterator[Row]:
        ratio_ids = self.template.vocabulary.ratio_ids
        for slot, draft in reversed(list(enumerate(self.writing))):
            if not (reason := self._finish_reason(draft)):
                continue
            row, draws = draft.row, self.template.preset.draws
            lacks_size = draws and draft.last not in ratio_ids
            if lacks_size or self.keeps_caches:
                row.cache = self.slots.cache(slot)
            self.slots.remove(slot)
            self.writing[slot] = self.writing[-1]
            self.writing.pop()
            if not row.result.finish_reason:
                self._record(draft, reason)
            if lacks_size:  # It was cut short: close it, and send it round once more.
                draft.written = self.template.closed(draft.written)
                draft.due.clear()
                self.entering.append(draft)
                continue
            if draws:
                row.result.size = self.template.buckets.sizes[ratio_ids.index(draft.last)]
                row.thought = Thought(row.result.think, row.result.recaption, row.result.size)
            if not self.keeps_caches:
                row.cache = self.slots.shared
            yield row

    def _finish_reason(self, draft: Draft) -> str | None:
        if draft.last in self.decoding.stop_ids or says_stop(draft.written, 0, self.stops, self._text):
            return "stop"
        is_free = not (draft.due or self._is_sizing(draft))
        return "length" if is_free and len(draft.written) >= draft.budget else None

    def _record(self, draft: Draft, reason: str) -> None:
        result, end = draft.row.result, self.template.vocabulary["<|endoftext|>"]
        raw = self._text(draft.written[:-1] if draft.last == end else draft.written)
        result.reply = raw[: min((raw.index(stop) for stop in self.stops if stop in raw), default=None)]
        reply = self.template.parse(result.reply, cut=reason == "length")
        result.think, result.recaption, result.text = reply.think, reply.recaption, reply.text
        result.finish_reason, result.warnings = reason, reply.warnings
        result.prompt_tokens, result.output_tokens = len(draft.prompt.ids), len(draft.written)

    def _text(self, ids: Sequence[int]) -> str:
        return self.template.vocabulary.decode(ids)
