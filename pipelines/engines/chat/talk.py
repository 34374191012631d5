"""One request's way through the turns of its dialogue, whatever decodes them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pipelines.contract import Request, Result
from pipelines.settings import Task
from prompt_utils.dialogue import Dialogue, Format, Said, Turn


def dialogue_for(task: Task, chat: Format) -> Dialogue:
    ar = task.ar
    assert ar is not None
    system_prompt, constrained = task.system_prompt or ar.system_prompt, bool(ar.choices or ar.json_schema)
    return Dialogue(chat, task.preset, task.began, system_prompt, constrained, ar.instruction, ar.stop or ())


class Talk:
    def __init__(self, dialogue: Dialogue, request: Request) -> None:
        self.request, self.result = request, Result(request.key)
        self.turns: list[Turn] = []
        if request.rich_inputs.keys() & {"prompt_token_ids", "prompt_embeds"}:
            self._exchange = dialogue.play_verbatim(request.chat_fields)
        else:
            self._exchange = dialogue.play(
                request.prompt, request.messages, len(request.images), request.chat_fields
            )

    @property
    def seed(self) -> int:
        """The latest turn's. With one seed for both, the second would lean to the first's words."""
        return self.request.seed ^ (len(self.turns) - 1)

    def next_turn(self, said: Said | None) -> Turn | None:
        """`said` answers the latest turn. None once the exchange is over, and `result` is complete."""
        result = self.result
        if said:
            result.probabilities = said.probabilities
            result.finish_reason = "length" if said.cut else "stop"
        try:
            self.turns.append(next(self._exchange) if said is None else self._exchange.send(said))
        except StopIteration as end:
            reply, result.reply = end.value
            result.think, result.recaption, result.text = reply.think, reply.recaption, reply.text
            result.warnings = reply.warnings
            if reply.tool_calls:
                result.tool_calls = json.dumps(reply.tool_calls, ensure_ascii=False)
                result.finish_reason = "length" if said and said.cut else "tool_calls"
            return None
        return self.turns[-1]

    def count(self, prompt_tokens: int, output_tokens: int) -> None:
        self.result.prompt_tokens = (self.result.prompt_tokens or 0) + prompt_tokens
        self.result.output_tokens = (self.result.output_tokens or 0) + output_tokens

    def add_logprobs(self, tokens: Sequence[Mapping[str, Any]]) -> None:
        self.result.token_logprobs = [*(self.result.token_logprobs or ()), *tokens]
