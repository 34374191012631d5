"""Carry each request through its turns, while a decoder batches the turns of many."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pipelines.contract import Request, Result
from pipelines.engines.chat.calls import Call, Completion, Decoder
from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.turns import TurnDecoding
from pipelines.settings import Task
from prompt_utils.control_tokens import reveal
from prompt_utils.dialogue import Dialogue, Exchange, Said, Turn
from prompt_utils.errors import RowError, SettingsError

# Qwen's vision models spell greedy decoding as sampling at a temperature or top-p below this.
_AS_GOOD_AS_ZERO = 0.005


@dataclass(slots=True)
class _Talk:
    request: Request
    exchange: Exchange
    result: Result
    turns: list[Turn]


class Session:
    """One task on one checkpoint."""

    def __init__(self, checkpoint: Checkpoint, task: Task) -> None:
        assert task.ar is not None
        ar = task.ar
        self._checkpoint = checkpoint
        self.generation = checkpoint.generation_for(ar)
        if task.needs_variety:
            _require_variety(task, self.generation)
        self._decoding = TurnDecoding(checkpoint, ar, self.generation.max_new_tokens)
        constrained = bool(ar.choices or ar.json_schema)
        self._dialogue = Dialogue(
            checkpoint.chat, task.preset, task.began, task.system_prompt or ar.system_prompt, constrained
        )

    def stream(self, requests: Iterable[Request], decoder: Decoder) -> Iterator[Result]:
        pending = iter(requests)
        talks: dict[Call, _Talk] = {}

        def advance(talk: _Talk, done: Completion | None) -> Iterator[Result]:
            try:
                call = self._next_call(talk, done)
                if call is None:
                    yield talk.result
                    return
                decoder.add(call)
                talks[call] = talk
            except RowError as error:
                yield Result(talk.request.key, error=str(error))

        while True:
            pulled = 0
            for request in islice(pending, max(decoder.room, 0)):
                pulled += 1
                yield from advance(self._start(request), None)
            if not talks and not pulled:
                return
            for done in decoder.step() if talks else ():
                talk = talks.pop(done.call)
                if done.error:
                    yield Result(talk.request.key, error=done.error)
                else:
                    yield from advance(talk, done)

    def preview(self, request: Request) -> str:
        talk = self._start(request)
        turns = []
        said = None
        while call := self._next_turn(talk, said):
            name = self._checkpoint.tokenizer.decode
            stops = [f"{name([token])} ({token})" for token in sorted(call.stop_ids)] + [
                *map(repr, call.stop)
            ]
            prompt = reveal(call.text) or name(call.ids) or "[the row's prompt_embeds]"
            turns.append(f"{prompt}\n[stops at: {', '.join(stops)}]")
            said = Said("[the model's thought]")
        return "\n\n[next turn]\n".join(turns) or request.prompt

    def _start(self, request: Request) -> _Talk:
        if request.rich_inputs.keys() & {"prompt_token_ids", "prompt_embeds"}:
            exchange = self._dialogue.play_verbatim()
        else:
            exchange = self._dialogue.play(request.prompt, request.messages, len(request.images))
        return _Talk(request, exchange, Result(request.key), [])

    def _next_call(self, talk: _Talk, done: Completion | None) -> Call | None:
        """None once the exchange is over, and `talk.result` is complete."""
        if done and (again := self._decoding.retry(talk.turns[-1], done)):
            return again
        call = self._next_turn(talk, self._hear(talk, done) if done else None)
        return self._decoding.watched(talk.turns[-1], call) if call else None

    def _next_turn(self, talk: _Talk, said: Said | None) -> Call | None:
        try:
            turn = next(talk.exchange) if said is None else talk.exchange.send(said)
        except StopIteration as end:
            result = talk.result
            reply, result.reply = end.value
            result.think, result.recaption, result.text = reply.think, reply.recaption, reply.text
            result.warnings = reply.warnings
            return None
        # With one seed for both turns, the second would lean to the words of the first.
        seed = talk.request.seed ^ len(talk.turns)
        talk.turns.append(turn)
        return self._decoding.call(turn, talk.request, seed)

    def _hear(self, talk: _Talk, done: Completion) -> Said:
        said, result = self._decoding.hear(talk.turns[-1], done), talk.result
        result.prompt_tokens = (result.prompt_tokens or 0) + done.prompt_tokens
        result.output_tokens = (result.output_tokens or 0) + len(done.ids)
        result.probabilities = said.probabilities
        result.finish_reason = "length" if said.cut else "stop"
        return said


def _require_variety(task: Task, generation: Any) -> None:
    assert task.ar is not None
    otherwise = "For equal samples on purpose, set ar.temperature=0."
    if task.ar.choices and not task.preset.sections:
        raise SettingsError(
            "ar.choices draws nothing at random, so a row's samples would all be equal. "
            f"Set samples=1. {otherwise}"
        )
    mends = ["ar.temperature=0.7"] if generation.temperature < _AS_GOOD_AS_ZERO else []
    mends += ["ar.top_k=50"] if generation.top_k == 1 else []
    mends += ["ar.top_p=0.9"] if generation.top_p is not None and generation.top_p < _AS_GOOD_AS_ZERO else []
    if mends:
        example = " ".join(dict.fromkeys(["ar.temperature=0.7", *mends]))
        raise SettingsError(
            f"ar.model={task.ar.model} decodes greedily here, so a row's samples would all be equal. "
            f"Make it sample, as with {example}, or set samples=1. {otherwise}"
        )
