"""A checkpoint's chat template, and what it does with a conversation, which we learn by trying it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from prompt_utils.conversation import Conversation, Message, parts_of
from prompt_utils.errors import RowError
from prompt_utils.reasoning import Example
from prompt_utils.tool_calls import EXAMPLE_TOOL

# Templates' switches for thinking: the text that shows that a template has one, its name, on and off.
_SWITCHES = (
    ("enable_thinking", "enable_thinking", True, False),
    ("thinking_budget", "thinking_budget", -1, 0),
    ("thinking", "thinking", True, False),
    ("'none'", "reasoning_effort", "high", "none"),
    ('"none"', "reasoning_effort", "high", "none"),
)
_ROLES = ("system", "user", "assistant")
_QUESTION, _THOUGHT, _ANSWER = "probe-question", "probe-thought", "probe-answer"
_ASKED = ({"role": "user", "content": _QUESTION},)
_ANY_DAY = date(2000, 1, 1)
# A row's variables go to `apply_chat_template` beside its own arguments, which they may not replace.
_ARGUMENTS = {
    *("chat_template", "conversation", "messages", "tools", "tokenize", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}


class ChatTemplate:
    """`owner` is the tokenizer or processor that holds it. `image_token` stands for an image in a string."""

    def __init__(self, owner: Any, prefers_parts: bool, image_token: str) -> None:
        self._owner = owner
        self._image_token = image_token
        named = owner.chat_template
        self.source = str(named.get("default", "") if isinstance(named, Mapping) else named)
        self._source_for_tools = str(
            named.get("tool_use", self.source) if isinstance(named, Mapping) else named
        )
        self._switch: dict[bool | None, dict[str, Any]] = {}
        self._takes_parts = dict.fromkeys(_ROLES, prefers_parts)
        self._find_content_types(prefers_parts)
        self._switch = self._find_switch()
        self.dropped_turn = lru_cache(maxsize=256)(self._dropped_turn)

    @property
    def has_switch(self) -> bool:
        return bool(self._switch)

    @cached_property
    def writes_tools(self) -> bool:
        return "probe_tool" in self._try(_ASKED, tools=[EXAMPLE_TOOL])

    @cached_property
    def writes_tool_calls(self) -> bool:
        function = {"name": "probe_tool", "arguments": json.dumps({"city": "probe-city"})}
        call = {"id": "call00000", "type": "function", "function": function}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        answered = {"role": "tool", "tool_call_id": "call00000", "name": "probe_tool", "content": _ANSWER}
        text = self._try([*_ASKED, called, answered], tools=[EXAMPLE_TOOL])
        return "probe-city" in text and _ANSWER in text

    def apply(
        self, conversation: Conversation, thinking: bool | None, today: date, prompts: bool = True
    ) -> str:
        """`thinking=None` leaves the template's default. `prompts`: end where the model's turn begins."""
        if taken := conversation.variables.keys() & _ARGUMENTS:
            raise RowError(
                f"bad chat_template_kwargs: {', '.join(sorted(taken))} is no variable of a template"
            )
        variables = {**conversation.variables, **self._switch.get(thinking, {})}
        if conversation.tools:
            variables["tools"] = list(conversation.tools)
        if prompts and conversation.is_begun:
            variables["continue_final_message"], prompts = True, False
        source = self._source_for_tools if conversation.tools else self.source
        if "strftime_now" in source:
            variables["chat_template"] = _on_day(source, today)
        shaped = [self._shape(message) for message in conversation.messages]
        try:
            text: str = self._owner.apply_chat_template(
                shaped, tokenize=False, add_generation_prompt=prompts, **variables
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"the chat template refuses this conversation: {error}") from None
        return text

    def preamble(self) -> str:
        """What it writes before a lone question, such as a system prompt of its own."""
        return self._try(_ASKED).partition(_QUESTION)[0]

    def generation_prompt(self, thinking: bool | None) -> str:
        """What it writes after the last question."""
        return self._try(_ASKED, thinking).partition(_QUESTION)[2]

    def before_answer(self) -> str:
        """What it writes between a question and an answer that has no thought."""
        return self._answered({}).rpartition(_ANSWER)[0]

    def example(self) -> Example | None:
        """None if it writes no thoughts. Templates take one under any of three keys."""
        written = self._answered(dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT))
        before, found, after = written.partition(_THOUGHT)
        between, answered, _ = after.partition(_ANSWER)
        return Example(self.generation_prompt(True), before, between) if found and answered else None

    def _answered(self, fields: Message) -> str:
        answer = {"role": "assistant", "content": _ANSWER, **fields}
        return self._try([*_ASKED, answer], True, prompts=False).partition(_QUESTION)[2]

    def _try(
        self,
        messages: Sequence[Message],
        thinking: bool | None = None,
        prompts: bool = True,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> str:
        try:
            return self.apply(Conversation(messages, tools), thinking, _ANY_DAY, prompts)
        except RowError:
            return ""

    def _shape(self, message: Message) -> Message:
        parts = parts_of(message)
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": list(map(_with_parsed_arguments, calls))}
        if self._takes_parts.get(message["role"], any(part["type"] == "image" for part in parts)):
            return {**message, "content": parts}
        return {**message, "content": "".join(part.get("text", self._image_token) for part in parts)}

    def _find_content_types(self, prefers_parts: bool) -> None:
        """Given the other type, a template may fail, drop the text or print a Python list, role by role."""
        for role, roles in (
            ("user", ["user"]),
            ("system", ["system", "user"]),
            ("assistant", ["user", "assistant", "user"]),
        ):
            # The last is for a template that shows neither, and may still take the preferred one.
            for as_parts in prefers_parts, not prefers_parts, prefers_parts:
                self._takes_parts[role] = as_parts
                text = self._try(_numbered(roles))
                mark = _mark(roles.index(role))
                if mark in text and f"'{mark}'" not in text and f'"{mark}"' not in text:
                    break

    def _find_switch(self) -> dict[bool | None, dict[str, Any]]:
        for sign, name, on, off in _SWITCHES:
            if sign in self.source and name in self.source:
                self._switch = {True: {name: on}, False: {name: off}}
                thinking, plain = self._try(_ASKED, True), self._try(_ASKED, False)
                if thinking and plain and thinking != plain:
                    return self._switch
        return {}

    def _dropped_turn(self, roles: tuple[str, ...]) -> int | None:
        """The first turn that it leaves out of a conversation with these roles."""
        text = self._try(_numbered(roles))
        return next((at for at in range(len(roles)) if text and _mark(at) not in text), None)


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, and templates expect the object."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except ValueError as error:
        raise RowError(f"malformed messages: a tool call's arguments are not JSON: {error}") from None
    return {**call, "function": {**call["function"], "arguments": arguments}}


@lru_cache(maxsize=8)
def _on_day(source: str, day: date) -> str:
    """The template with its own `strftime_now`, since transformers lets no function be passed in."""
    directives = sorted(set(re.findall(r"%-?[aAbBcCdDeFgGhHIjklmMpRSTuUVwWxXyYzZ]", source)))
    filled = "".join(f" | replace({each!r}, {day.strftime(each)!r})" for each in directives)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n" + source


def _mark(turn: int) -> str:
    return f"probe-{turn}-turn"


def _numbered(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": _mark(at)} for at, role in enumerate(roles)]
