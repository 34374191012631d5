"""A conversation and the rest of a chat request, as the reader writes them and every chat engine reads them.

A message is OpenAI's, except that a picture is a `{"type": "image"}` part. A row's chat fields are those
of an OpenAI request, except that `max_tokens` is the only limit, `stop` is a list, and `logprobs` is the
number of rivals.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = Mapping[str, Any]
ChatFields = Mapping[str, Any]

MAX_TOP_LOGPROBS = 20  # OpenAI's limit, and vLLM's.
# The fields that choose each token. transformers, vLLM and the servers agree on these names.
SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
)
# The fields that show in the messages: tool calls and tool turns, and a last turn that is a begun answer.
TURN_FIELDS = ("tool_calls", "continue_final_message")
TEMPLATE_FIELDS = ("tools", "chat_template_kwargs", "reasoning_effort")


@dataclass(frozen=True, slots=True)
class Conversation:
    """All that a chat template is given."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # The template's own.

    @property
    def is_begun(self) -> bool:
        """Whether the model continues the last turn."""
        return bool(self.messages[-1]["role"] == "assistant")

    @property
    def images(self) -> int:
        return sum(part["type"] == "image" for message in self.messages for part in parts_of(message))


def parts_of(message: Message) -> list[Message]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def text_of(message: Message) -> str:
    return "".join(part.get("text", "") for part in parts_of(message))


def variables_of(fields: ChatFields) -> dict[str, Any]:
    effort = {"reasoning_effort": fields["reasoning_effort"]} if "reasoning_effort" in fields else {}
    return effort | fields.get("chat_template_kwargs", {})


def schema_of(fields: ChatFields) -> str | None:
    """The JSON schema that `response_format` asks for, as text."""
    wanted = fields.get("response_format")
    return json.dumps(wanted.get("json_schema", {}).get("schema", {"type": "object"})) if wanted else None
