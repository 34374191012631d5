"""Conversations, from the shapes that chat datasets and the OpenAI API use to the engines' one."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jobs.reader.cells import cell, cell_json
from jobs.reader.rows import ImageRef
from prompt_utils.errors import RowError
from prompt_utils.tool_calls import tool_call

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    "tool": "tool",
}
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image_url", "image", "url", "path", "value")
IMAGE_TAG = "<image>"
# The line break beside a tag only sets it apart from the text.
_TAG = re.compile(rf"{IMAGE_TAG}\n|\n{IMAGE_TAG}$|{IMAGE_TAG}")

Turn = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Turn]
    images: list[ImageRef]

    @property
    def prompt(self) -> str:
        return "\n".join(_texts(_last_question(self.messages)))

    @property
    def has_tool_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)

    @property
    def text(self) -> str:
        return "".join(text for message in self.messages for text in _texts(message))


def read_conversation(
    turns: list[Any],
    system: str | None,
    row_images: Sequence[ImageRef],
    find: Callable[[Any], list[ImageRef]],
    is_begun: bool = False,
) -> Conversation:
    """Tags, and image parts that name no picture, take the row's own. Any left open the last user turn.

    `is_begun`: the last turn is the start of the answer, which the model continues.
    """
    if not all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns):
        raise RowError("malformed prompt: a list must hold messages, each with a role and content")
    turns = list(turns)
    if is_begun and (_role(turns[-1]) != "assistant" or turns[-1].get("tool_calls")):
        raise RowError("malformed messages: continue_final_message needs a last turn of the assistant's text")
    # A dataset's closing assistant turn is the reference answer, which the model must not see.
    while not is_begun and ends_in_answer(turns):
        turns.pop()
    if "user" not in map(_role, turns) or _role(turns[-1]) == "system":
        raise RowError("malformed messages: there is no user turn to answer")

    reader = _TurnReader(list(row_images), find, reads_tags=bool(row_images))
    messages = [reader.message(turn) for turn in turns]
    if system and not (messages[0]["role"] == "system" and system in _texts(messages[0])):
        messages.insert(0, {"role": "system", "content": system})
    if reader.spare:
        last = _last_question(messages)
        last["content"] = [{"type": "image", "picture": image} for image in reader.spare] + _parts(last)
    parts = (part for message in messages for part in _parts(message))
    return Conversation(messages, [part.pop("picture") for part in parts if part["type"] == "image"])


def turns_in(value: Any) -> list[Turn]:
    """Those of a cell, for a first look. If it is malformed, its row says so when it is read."""
    try:
        turns = cell_json(value, "messages")
    except RowError:
        return []
    return [turn for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []


def ends_in_answer(turns: Sequence[Turn]) -> bool:
    return bool(turns) and _role(turns[-1]) == "assistant"


def fields_in(turns: Sequence[Turn]) -> Iterator[str]:
    """What they hold that not every engine can use. Every engine shows a picture in high detail."""
    if any(turn.get("name") and _role(turn) != "tool" for turn in turns):
        yield "messages.name"
    parts = (part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"])
    if any(isinstance(part, dict) and _detail(part) not in (None, "high") for part in parts):
        yield "image_url.detail"


@dataclass
class _TurnReader:
    spare: list[ImageRef]
    find: Callable[[Any], list[ImageRef]]
    reads_tags: bool  # In a row with no pictures, a tag is text.
    calls: list[Turn] = field(default_factory=list)  # The tool calls so far.
    answered: int = 0  # How many of them a tool's turn has followed.

    def message(self, turn: Turn) -> Turn:
        role, content = _role(turn), _either(turn, "content", "value")
        if role is None:
            name = _either(turn, "role", "from")
            raise RowError(f"malformed messages: the role {name!r} is not system, user, assistant or tool")
        others = self._tool_fields(turn, role) | ({"name": turn["name"]} if turn.get("name") else {})
        if content is None and "tool_calls" in others:
            content = ""
        if isinstance(content, list):
            content = [piece for part in content for piece in self._part(part)]
        elif not isinstance(content, str):
            raise RowError(f"malformed messages: a {role} turn has no content")
        elif self.reads_tags and IMAGE_TAG in content:
            content = self._tagged(content)
        return {"role": role, "content": content, **others}

    def _tool_fields(self, turn: Turn, role: str) -> Turn:
        """In OpenAI's form. transformers' datasets have no ids, and their arguments are objects."""
        if role == "tool":
            if self.answered == len(self.calls):
                raise RowError("malformed messages: a tool's turn follows no tool call")
            call_id = turn.get("tool_call_id") or self.calls[self.answered]["id"]
            self.answered += 1
            return {"tool_call_id": call_id}
        if not turn.get("tool_calls"):
            return {}
        self.answered = len(self.calls)
        try:
            for call in turn["tool_calls"]:
                function = call["function"]
                given = function.get("arguments") or {}
                arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                written = tool_call(len(self.calls), function["name"], arguments)
                self.calls.append(written | {"id": call.get("id") or written["id"]})
        except (KeyError, TypeError, AttributeError):
            raise RowError("malformed messages: each of tool_calls needs a function with a name") from None
        # A model that thinks is shown the thought that led to its call.
        thought = {name: turn[name] for name in ("reasoning_content", "reasoning") if turn.get(name)}
        return {"tool_calls": self.calls[self.answered :], **thought}

    def _part(self, part: Any) -> list[Turn]:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind in TEXT_PARTS and isinstance(text := _either(part, "text", "value"), str):
            return self._tagged(text) if self.reads_tags and IMAGE_TAG in text else [_text_part(text)]
        if kind not in IMAGE_PARTS:
            raise RowError(f"malformed messages: a part of type {kind!r} holds neither text nor an image")
        image = _image_part(self.find([part.get(key) for key in IMAGE_KEYS]) or self.spare)
        return [image | {"detail": detail} if (detail := _detail(part)) else image]

    def _tagged(self, text: str) -> list[Turn]:
        first, *others = _TAG.split(text)
        parts = [_text_part(first)]
        for piece in others:
            parts += [_image_part(self.spare), _text_part(piece)]
        return [part for part in parts if part.get("text") != ""]


def _last_question(messages: list[Turn]) -> Turn:
    return next(message for message in reversed(messages) if message["role"] == "user")


def _either(mapping: Turn, usual: str, other: str) -> Any:
    """ShareGPT has `from` and `value`. In Parquet, a row may have both pairs, with one of them null."""
    return mapping[usual] if mapping.get(usual) is not None else mapping.get(other)


def _role(turn: Turn) -> str | None:
    return ROLES.get(str(_either(turn, "role", "from")).lower())


def _detail(part: Turn) -> Any:
    detail = cell(part, "image_url.detail") or part.get("detail")
    return None if detail in ("", "auto") else detail


def _text_part(text: str) -> Turn:
    return {"type": "text", "text": text}


def _image_part(pictures: list[ImageRef]) -> Turn:
    if not pictures:
        raise RowError("missing image: the row has more image parts or <image> tags than images")
    return {"type": "image", "picture": pictures.pop(0)}


def _parts(message: Turn) -> list[Turn]:
    content = message["content"]
    return [_text_part(content)] if isinstance(content, str) else content


def _texts(message: Turn) -> Iterator[str]:
    return (part["text"] for part in _parts(message) if part["type"] == "text")
