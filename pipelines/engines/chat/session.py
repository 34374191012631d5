"""Carry each request through its turns, while a decoder batches the turns of many."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pipelines.contract import Request, Result
from pipelines.engines.chat.calls import Call, Completion, Decoder
from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.talk import Talk, dialogue_for
from pipelines.engines.chat.turns import TurnDecoding
from pipelines.settings import Task
from prompt_utils.control_tokens import reveal
from prompt_utils.dialogue import Said
from prompt_utils.errors import RowError, SettingsError

# Qwen's vision models spell greedy decoding as sampling at a temperature or top-p below this.
_AS_GOOD_AS_ZERO = 0.005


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
        self._dialogue = dialogue_for(task, checkpoint.chat)

    def stream(self, requests: Iterable[Request], decoder: Decoder) -> Iterator[Result]:
        pending = iter(requests)
        talks: dict[Call, Talk] = {}

        def advance(talk: Talk, done: Completion | None) -> Iterator[Result]:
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
                yield from advance(Talk(self._dialogue, request), None)
            if not talks and not pulled:
                return
            for done in decoder.step() if talks else ():
                talk = talks.pop(done.call)
                if done.error:
                    yield Result(talk.request.key, error=done.error)
                else:
                    yield from advance(talk, done)

    def preview(self, request: Request) -> str:
        talk = Talk(self._dialogue, request)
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

    def _next_call(self, talk: Talk, done: Completion | None) -> Call | None:
        """None once the exchange is over, and `talk.result` is complete."""
        if done and (again := self._decoding.retry(talk.turns[-1], done)):
            return again
        call = self._next_turn(talk, self._hear(talk, done) if done else None)
        return self._decoding.watched(talk.turns[-1], call) if call else None

    def _next_turn(self, talk: Talk, said: Said | None) -> Call | None:
        turn = talk.next_turn(said)
        return self._decoding.call(turn, talk.request, talk.seed) if turn else None

    def _hear(self, talk: Talk, done: Completion) -> Said:
        talk.count(done.prompt_tokens, len(done.ids))
        if done.call.top_logprobs is not None:
            talk.add_logprobs(self._decoding.token_logprobs(done))
        return self._decoding.hear(talk.turns[-1], done)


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
