"""Make the calls for one turn of a dialogue, and read their completions.

A turn is mostly one call. It is made again, with more of the reply written for the model or with fewer
stops, when the model did not begin its answer at once.
"""

import math
from dataclasses import replace
from typing import Any

from pipelines.contract import Request
from pipelines.engines.chat.calls import Call, Completion
from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.choices import Choices, first_token
from pipelines.engines.chat.rich_inputs import read_rich_inputs
from pipelines.settings import ArSettings
from prompt_utils.conversation import SAMPLING_FIELDS, ChatFields, schema_of
from prompt_utils.dialogue import Said, Turn
from prompt_utils.errors import SettingsError
from prompt_utils.reasoning import Tags

_MOST_LEAD_INS = 4  # Tokens or empty thoughts that may come before the choices are weighed.


class TurnDecoding:
    def __init__(self, checkpoint: Checkpoint, ar: ArSettings, max_tokens: int) -> None:
        self._checkpoint = checkpoint
        self._chat = checkpoint.chat
        self._ar = ar
        self._max_tokens = max_tokens
        self._choices = Choices(ar.choices, checkpoint.tokenizer) if ar.choices else None
        self._added = set(checkpoint.tokenizer.added_tokens_decoder)
        self._opening_id = first_token(self._chat.markup.opening, checkpoint.tokenizer)
        self._has_thought_unasked = False

    def call(self, turn: Turn, request: Request, seed: int) -> Call:
        checkpoint, fields = self._checkpoint, request.chat_fields
        ids = self._chat.encode(turn.text) if turn.text else []
        max_tokens = fields.get("max_tokens", self._max_tokens)
        call = Call(seed, max_tokens, checkpoint.stop_ids, ids, turn.text, request.images)
        call.sampling, call.top_logprobs = self._sampling(fields), fields.get("logprobs", self._ar.logprobs)
        read_rich_inputs(request.rich_inputs, call, checkpoint.text_config)
        if request.images:
            call.processor_kwargs = {
                **self._ar.options.get("mm_processor_kwargs", {}),
                **call.processor_kwargs,
            }
        call.stop_ids, call.stop = self._stops(turn)
        if turn.last:
            call.json_schema = schema_of(fields) or self._ar.json_schema
            if self._choices:
                if clash := fields.keys() & {"response_format", "logprobs", "stop"}:
                    raise SettingsError(f"A row has {min(clash)}, and ar.choices writes no reply for it.")
                call.logprob_token_ids, call.max_tokens = self._choices.ids, 1
        return call

    def _sampling(self, fields: ChatFields) -> dict[str, Any]:
        own = {name: fields[name] for name in SAMPLING_FIELDS if name in fields}
        narrowing = {name: own[name] for name in ("top_p", "top_k") if name in own}
        if narrowing and "temperature" not in own:  # They turn sampling on, as the job's settings do.
            own["temperature"] = self._checkpoint.generation_for(replace(self._ar, **narrowing)).temperature
        return own

    def watched(self, turn: Turn, call: Call) -> Call:
        """Also stop where an unwanted thought opens. That saves time, and changes no reply."""
        if turn.may_think or call.json_schema or call.logprob_token_ids or not self._can_prefill(call):
            return call
        if self._opening_id in self._added:
            return replace(call, stop_ids=call.stop_ids | {self._opening_id})
        # A stop string costs a little at every token, and most models never think.
        if self._has_thought_unasked:
            return replace(call, stop=(*call.stop, self._chat.markup.opening))
        return call

    def retry(self, turn: Turn, done: Completion) -> Call | None:
        """The next call for the same turn, or None if `done` is its reply."""
        call = replace(done.call, attempt=done.call.attempt + 1)
        if call.logprob_token_ids:
            return self._step_towards_answer(call, done.ids[0])
        call.stop_ids, call.stop = self._stops(turn)
        text = self._text(turn, done)
        if not turn.may_think and call.text == turn.text and self._can_prefill(call) and self._opens(text):
            self._has_thought_unasked = True
            return self._prefill(call, text.removesuffix(text.lstrip()) + self._chat.markup.empty_thought)
        if done.cut or not done.ids or done.ids[-1] in call.stop_ids:
            return None
        if self._find_stop(turn, text) is not None:
            return None
        if done.call.attempt == 0 and (done.call.stop_ids, done.call.stop) != (call.stop_ids, call.stop):
            return call  # The answer only quoted the tag.
        # A stop string matched before the answer began. It is looked for again once the reply is whole.
        return replace(call, stop=()) if done.call.stop else None

    def hear(self, turn: Turn, done: Completion) -> Said:
        if self._choices and done.call.logprob_token_ids:
            if weighed := self._choices.weigh(done.logprobs):
                return Said(weighed[0], probabilities=weighed[1])
            return Said("", unweighed=self._choices.explain(done.logprobs, done.ids[0]))
        text = self._text(turn, done)
        end = self._find_stop(turn, text)
        return Said(text[:end], done.cut and end is None)

    def token_logprobs(self, done: Completion) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._checkpoint.spell(token), "id": token, "logprob": logprob}

        return [
            entry(token, chosen) | {"top": [entry(*rival) for rival in top if math.isfinite(rival[1])]}
            for token, (chosen, top) in zip(done.ids, done.scores, strict=True)
        ]

    def _stops(self, turn: Turn) -> tuple[frozenset[int], tuple[str, ...]]:
        ids, strings = self._checkpoint.stop_ids, turn.stop
        if not turn.stop_tag:
            return ids, strings
        tag_ids = self._checkpoint.tokenizer.encode(turn.stop_tag, add_special_tokens=False)
        return (ids | {*tag_ids}, strings) if len(tag_ids) == 1 else (ids, (*strings, turn.stop_tag))

    def _find_stop(self, turn: Turn, text: str) -> int | None:
        """Stop strings end the answer, or the thought if that is all that the turn writes."""
        _, stops = self._stops(turn)
        if not stops:
            return None
        start = 0
        if not turn.stop_tag:
            whole = self._chat.whole_reply(turn.text, text)
            answer = whole[self._chat.markup.split(whole).answer_at :]
            start = len(text) - len(answer.lstrip() if self._chat.thinks else answer)
        return min((at for stop in stops if (at := text.find(stop, start)) >= 0), default=None)

    def _step_towards_answer(self, call: Call, likeliest: int) -> Call | None:
        """Let the model have the newline, tag or asterisks that it puts before its answer, but no thought."""
        is_answer = likeliest in call.logprob_token_ids or likeliest in call.stop_ids
        if is_answer or call.attempt > _MOST_LEAD_INS or not self._can_prefill(call):
            return None
        if likeliest == self._opening_id and isinstance(self._chat.markup, Tags):
            return self._prefill(call, self._chat.markup.empty_thought)
        text = self._checkpoint.tokenizer.decode([likeliest]) or " "  # SentencePiece drops a lone space.
        is_placeholder = likeliest in self._checkpoint.placeholder_ids
        if is_placeholder or (text.strip().strip("*") and likeliest not in self._added):
            return None
        if call.images:  # The model's processor reads the text.
            return self._prefill(call, text)
        return replace(call, text=call.text + text, ids=[*call.ids, likeliest])

    def _can_prefill(self, call: Call) -> bool:
        """A row's own ids are the whole prompt, and an encoder's input is no part of the reply."""
        return bool(call.text) and not self._checkpoint.config.is_encoder_decoder

    def _prefill(self, call: Call, text: str) -> Call:
        return replace(call, text=call.text + text, ids=self._chat.encode(call.text + text))

    def _opens(self, text: str) -> bool:
        begun = text.lstrip()
        if self._opening_id in self._added and begun == self._checkpoint.tokenizer.decode([self._opening_id]):
            return True  # It was stopped at the first token of a longer tag.
        return begun.startswith(self._chat.markup.opening)

    def _text(self, turn: Turn, done: Completion) -> str:
        ended = bool(done.ids) and done.ids[-1] in self._checkpoint.stop_ids
        # Many families mark a tool call with special tokens.
        return self._checkpoint.decode(done.ids[:-1] if ended else done.ids, keep_special=bool(turn.tools))
