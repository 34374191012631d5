"""Carry each request through its turns, while a decoder batches the turns of many."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from pipelines.contract import Request, Result
from pipelines.engines.chat.calls import Call, Completion, Decoder
from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.choices import Choices
from pipelines.engines.chat.rich_inputs import read_rich_inputs
from pipelines.settings import Task
from prompt_utils.control_tokens import reveal
from prompt_utils.dialogue import Dialogue, Exchange, Said, Turn
from prompt_utils.errors import RowError


@dataclass(slots=True)
class _Talk:
    request: Request
    exchange: Exchange
    result: Result
    turns: int = 0


class Session:
    """One task on one checkpoint."""

    def __init__(self, checkpoint: Checkpoint, task: Task) -> None:
        assert task.ar is not None
        self._checkpoint = checkpoint
        self._ar = ar = task.ar
        self.generation = checkpoint.generation_for(ar)
        self._choices = Choices(ar.choices, checkpoint.tokenizer) if ar.choices else None
        constrained = bool(ar.choices or ar.json_schema)
        self._dialogue = Dialogue(
            checkpoint.chat, task.preset, task.system_prompt or ar.system_prompt, constrained
        )

    def stream(self, requests: Iterable[Request], decoder: Decoder) -> Iterator[Result]:
        pending = iter(requests)
        talks: dict[Call, _Talk] = {}

        def advance(talk: _Talk, said: Said | None) -> Iterator[Result]:
            try:
                call = self._next_call(talk, said)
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
                    yield from advance(talk, self._hear(done, talk.result))

    def preview(self, request: Request) -> str:
        talk = self._start(request)
        turns = []
        said = None
        while call := self._next_call(talk, said):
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
        return _Talk(request, exchange, Result(request.key))

    def _next_call(self, talk: _Talk, said: Said | None) -> Call | None:
        """None once the exchange is over, and `talk.result` is complete."""
        try:
            turn = next(talk.exchange) if said is None else talk.exchange.send(said)
        except StopIteration as end:
            result = talk.result
            reply, result.reply = end.value
            result.think, result.recaption, result.text = reply.think, reply.recaption, reply.text
            result.warnings = reply.warnings
            return None
        # With one seed for both turns, the second would lean to the words of the first.
        call = self._call(turn, talk.request, talk.request.seed ^ talk.turns)
        talk.turns += 1
        return call

    def _call(self, turn: Turn, request: Request, seed: int) -> Call:
        checkpoint = self._checkpoint
        ids = checkpoint.chat.encode(turn.text) if turn.text else []
        call = Call(seed, self.generation.max_new_tokens, checkpoint.stop_ids, ids, turn.text, request.images)
        read_rich_inputs(request.rich_inputs, call, checkpoint.text_config)
        if request.images:
            call.processor_kwargs = {
                **self._ar.options.get("mm_processor_kwargs", {}),
                **call.processor_kwargs,
            }
        if turn.last:
            call.stop = tuple(self._ar.stop or ())
            call.json_schema = self._ar.json_schema
            if self._choices:
                call.weigh, call.max_tokens = self._choices.ids, 1
        if turn.stop_tag:
            tag_ids = checkpoint.tokenizer.encode(turn.stop_tag, add_special_tokens=False)
            if len(tag_ids) == 1:
                call.stop_ids |= {*tag_ids}
            else:
                call.stop = (*call.stop, turn.stop_tag)
        return call

    def _hear(self, done: Completion, result: Result) -> Said:
        result.prompt_tokens = (result.prompt_tokens or 0) + done.prompt_tokens
        result.output_tokens = (result.output_tokens or 0) + len(done.ids)
        if self._choices and done.call.weigh:
            best, result.probabilities = self._choices.weigh(done.scores)
            said = Said(best)
        else:
            ended = bool(done.ids) and done.ids[-1] in self._checkpoint.stop_ids
            text = self._checkpoint.decode(done.ids[:-1] if ended else done.ids)
            end = min((text.find(stop) for stop in done.call.stop if stop in text), default=None)
            said = Said(text[:end], done.cut and end is None)
        result.finish_reason = "length" if said.cut else "stop"
        return said
