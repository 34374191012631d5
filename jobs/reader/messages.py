"""Conversations, from the shapes that chat datasets and the OpenAI API use to the engines' one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jobs.reader.rows import ImageRef
from prompt_utils.errors import RowError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image_url", "image", "url", "path")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    images: list[ImageRef]

    @property
    def prompt(self) -> str:
        return "\n".join(_texts(self.messages[-1]))

    @property
    def text(self) -> str:
        return "".join(text for message in self.messages for text in _texts(message))


def read_conversation(
    turns: list[Any], row_images: Sequence[ImageRef], pictures: Callable[[Any], list[ImageRef]]
) -> Conversation:
    """Image parts that name no picture take the row's own, which otherwise open the last user turn."""
    if not all(isinstance(turn, dict) and "role" in turn for turn in turns):
        raise RowError("malformed prompt: a list must hold messages, each with a role and content")
    turns = list(turns)
    # A dataset's closing assistant turn is the reference answer, which the model must not see.
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns or turns[-1]["role"] != "user":
        raise RowError("malformed messages: there is no user turn to answer")

    spare = list(row_images)
    messages = [_message(turn, spare, pictures) for turn in turns]
    if spare:
        last = messages[-1]
        last["content"] = [{"type": "image", "picture": image} for image in spare] + _parts(last)
    parts = (part for message in messages for part in _parts(message))
    return Conversation(messages, [part.pop("picture") for part in parts if part["type"] == "image"])


def _message(
    turn: dict[str, Any], spare: list[ImageRef], pictures: Callable[[Any], list[ImageRef]]
) -> dict[str, Any]:
    role, content = ROLES.get(str(turn["role"])), turn.get("content")
    if role is None:
        raise RowError(f"malformed messages: the role {turn['role']!r} is not one of {', '.join(ROLES)}")
    if isinstance(content, list):
        content = [_part(part, spare, pictures) for part in content]
    elif not isinstance(content, str):
        raise RowError(f"malformed messages: a {role} turn has no content")
    return {"role": role, "content": content}


def _part(part: Any, spare: list[ImageRef], pictures: Callable[[Any], list[ImageRef]]) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in TEXT_PARTS and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in IMAGE_PARTS:
        raise RowError(f"malformed messages: a part of type {kind!r} holds neither text nor an image")
    found = pictures([part.get(key) for key in IMAGE_KEYS]) or spare
    if not found:
        raise RowError("missing image: the messages have more image parts than the row has images")
    return {"type": "image", "picture": found.pop(0)}


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _texts(message: dict[str, Any]) -> Iterator[str]:
    return (part["text"] for part in _parts(message) if part["type"] == "text")
