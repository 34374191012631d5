"""The bodies of requests. Fields that OpenAI's API lacks have the names that vLLM and SGLang share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any

from pipelines.contract import Request
from pipelines.engines.chat.talk import Talk, dialogue_for
from pipelines.settings import ArSettings, DitSettings, StageSettings, Task
from prompt_utils.conversation import TURN_FIELDS, Conversation, Message, parts_of, text_of
from prompt_utils.dialogue import Said
from prompt_utils.reasoning import Markup, Tags

Body = dict[str, Any]

# The options that are not sent, with their defaults in seconds.
CLIENT_OPTIONS = {"timeout": 1800.0, "retry_seconds": 300.0}
_IN_MESSAGES = (*TURN_FIELDS, "messages.name", "image_url.detail")


class ServerFormat:
    """The server applies the chat template. One with no reasoning parser leaves these tags in the text."""

    markup: Markup = Tags("<think>", "</think>")

    def __init__(self, thinks: bool) -> None:
        self.thinks = thinks

    def render(self, conversation: Conversation, today: date, thinking: bool | None = None) -> str:
        return ""

    def whole_reply(self, prompt: str, reply: str) -> str:
        return reply


def chat_body(ar: ArSettings, talk: Talk, picture_urls: Sequence[str]) -> Body:
    """For the talk's latest turn."""
    turn, own = talk.turns[-1], talk.request.chat_fields
    assert turn.conversation
    fields: Body = {
        name: getattr(ar, name) for name in ("max_tokens", "temperature", "top_p", "top_k", "logprobs")
    }
    if ar.json_schema:
        schema = {"name": "reply", "schema": json.loads(ar.json_schema)}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    fields |= _options(ar) | {name: value for name, value in own.items() if name not in _IN_MESSAGES}
    fields |= {
        "model": ar.model,
        "messages": _messages(turn.conversation.messages, picture_urls),
        "seed": talk.seed,
    }
    fields["max_completion_tokens"] = fields.pop("max_tokens")
    fields["stop"] = [*turn.stop, *filter(None, [turn.stop_tag])] or None
    if fields["top_k"] == 0:
        fields["top_k"] = -1  # SGLang refuses 0.
    if fields["logprobs"] is not None:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if turn.conversation.is_begun:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if turn.thinking is not None:
        fields["chat_template_kwargs"] = (fields.get("chat_template_kwargs") or {}) | _switches(turn.thinking)
    if not turn.last:
        fields |= {"response_format": None, "tool_choice": "none" if fields.get("tools") else None}
    return _sent(fields, ar)


def probe_body(ar: ArSettings, max_tokens: int = 1, **fields: Any) -> Body:
    """A short request of our own, which shows how the server treats one."""
    messages = [{"role": "user", "content": "What is 17 times 23? Give only the number."}]
    fields |= {"model": ar.model, "messages": messages, "max_completion_tokens": max_tokens, "seed": 0}
    return _sent(fields, ar)


def thinking_fields(body: Body | None = None) -> Body:
    """The fields of a request that turn thinking on or off. With no request, those that turn it on."""
    if body is None:
        return {"chat_template_kwargs": _switches(True), "reasoning_effort": None}
    variables = body.get("chat_template_kwargs") or {}
    switches = {name: value for name, value in variables.items() if "think" in name or "reason" in name}
    return {"chat_template_kwargs": switches or None, "reasoning_effort": body.get("reasoning_effort")}


def image_body(dit: DitSettings, request: Request) -> Body:
    own, thought = request.overrides, request.thought
    size = own.size or dit.fixed_size or (thought.size if thought else None)
    fields = {
        "model": dit.model,
        "prompt": (thought and thought.recaption) or request.prompt,
        "size": f"{size[0]}x{size[1]}" if size else None,
        "seed": request.seed,
        "num_inference_steps": own.steps or dit.steps,
        "guidance_scale": dit.guidance if own.guidance is None else own.guidance,
        "negative_prompt": dit.negative_prompt if own.negative_prompt is None else own.negative_prompt,
        "strength": dit.strength,
        "response_format": "b64_json",
        "output_format": "png",  # SGLang's default is JPEG.
    }
    return _sent(fields | _options(dit), dit)


def preview_chat(task: Task, request: Request) -> str:
    assert task.ar is not None
    talk, said, bodies = Talk(dialogue_for(task, ServerFormat(thinks=False)), request), None, []
    while talk.next_turn(said):
        bodies.append(chat_body(task.ar, talk, ["[the picture]"] * len(request.images)))
        said = Said("[the model's thought]")
    note = "\n[a model that thinks by itself gets one turn]" if len(bodies) > 1 else ""
    return "\n\n[next turn]\n".join(json.dumps(body, ensure_ascii=False, indent=2) for body in bodies) + note


def preview_image(task: Task, request: Request) -> str:
    assert task.dit is not None
    return json.dumps(image_body(task.dit, request), ensure_ascii=False, indent=2)


def _switches(thinking: bool) -> dict[str, bool]:
    """Templates name their switch in either way, and pass over the other."""
    return {"enable_thinking": thinking, "thinking": thinking}


def _options(stage: StageSettings) -> Body:
    given = {**stage.options, **stage.options.get("sampling", {})}
    return {name: value for name, value in given.items() if name not in (*CLIENT_OPTIONS, "sampling")}


def _sent(fields: Mapping[str, Any], stage: StageSettings) -> Body:
    """An option that is null keeps its field from a server that refuses it."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and stage.options.get(name, value) is not None
    }


def _messages(messages: Iterable[Message], picture_urls: Sequence[str]) -> list[Message]:
    urls = iter(picture_urls)

    def picture(part: Message) -> Message:
        detail = {"detail": part["detail"]} if "detail" in part else {}
        return {"type": "image_url", "image_url": {"url": next(urls), **detail}}

    def content(message: Message) -> Any:
        parts = parts_of(message)
        if all(part["type"] == "text" for part in parts):
            return text_of(message)  # Some servers take nothing else, and vLLM would add line breaks.
        return [part if part["type"] == "text" else picture(part) for part in parts]

    return [{**message, "content": content(message)} for message in messages]
