"""What a row asks for beside its messages: the body of an OpenAI batch line, or a chat dataset's columns."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jobs.reader.cells import cell, cell_json, is_blank
from jobs.reader.columns import BATCH_MESSAGES
from jobs.reader.limits import MAX_SEED
from jobs.reader.messages import fields_in, turns_in
from prompt_utils.conversation import MAX_TOP_LOGPROBS
from prompt_utils.errors import RowError

CHAT_COLUMNS = ("tools", "functions", "continue_final_message", "chat_template_kwargs")
# These do not shape the reply.
NEUTRAL_FIELDS = {
    *("messages", "model", "stream", "stream_options", "user", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "safety_identifier"),
}
_DEFAULTS = {
    "n": 1,
    "tool_choice": "auto",
    "response_format": {"type": "text"},
    **dict.fromkeys(("parallel_tool_calls", "add_generation_prompt"), True),
    **dict.fromkeys(("continue_final_message", "logprobs", "echo"), False),
}
_EMPTY: tuple[Any, ...] = (None, "", [], {}, "[]")
_ALIASES = {"max_completion_tokens": "max_tokens", "top_logprobs": "logprobs"}
_FLAGS = {"true": True, "1": True, "false": None, "0": None}
_BAD_VALUE = (ValueError, TypeError, KeyError, AttributeError)
# No record has a place for what these bring, whatever the engine.
_NEVER_STORED = ("n", "functions", "function_call", "audio", "prompt_logprobs")


@dataclass(frozen=True)
class ChatRules:
    """How a job takes its rows' chat fields."""

    honoured: tuple[str, ...] | None = None  # By its engine. None for all.
    overridden: tuple[str, ...] = ()  # By settings that the user typed.

    def refuses(self, name: str) -> bool:
        is_honoured = self.honoured is None or name in (*self.honoured, "seed")  # A seed is the job's to use.
        return name not in self.overridden and (name in _NEVER_STORED or not is_honoured)


def given_fields(record: Mapping[str, Any], conversation: str) -> Iterator[tuple[str, str, Any]]:
    """Each field that asks for something: where it stands, our name for it, and its value."""
    found = {name: record[name] for name in CHAT_COLUMNS if name in record}
    if conversation == BATCH_MESSAGES:
        flat = {name: value for name, value in record.items() if name.startswith("body.")}
        found |= flat | {f"body.{name}": value for name, value in (record.get("body") or {}).items()}
    if "body.max_completion_tokens" in found:  # It beats `max_tokens`, so it goes last.
        found["body.max_completion_tokens"] = found.pop("body.max_completion_tokens")
    for place, value in found.items():
        name = place.removeprefix("body.")
        is_unset = value in (*_EMPTY, _DEFAULTS.get(name)) or (is_blank(value) and name != "stop")
        is_implied = (name == "add_generation_prompt" and is_begun(record)) or (
            name == "top_logprobs" and not cell(record, "body.logprobs") and not value
        )
        if not (name in NEUTRAL_FIELDS or is_unset or is_implied):
            yield place, _ALIASES.get(name, name), value
    yield from ((name, name, True) for name in fields_in(turns_in(cell(record, conversation))))


def is_begun(record: Mapping[str, Any]) -> bool:
    """Whether a batch line asks for its last turn to be continued."""
    flags = (cell(record, f"{place}continue_final_message") for place in ("body.", ""))
    return any(_FLAGS.get(str(flag).strip().lower()) for flag in flags)


def offers_tools(record: Mapping[str, Any]) -> bool:
    """Beside a plain prompt, a `tools` column may be about something else."""
    try:
        return "tools" in record and bool(_tools(record["tools"]))
    except _BAD_VALUE:
        return False


def read_chat_fields(record: Mapping[str, Any], conversation: str, rules: ChatRules) -> dict[str, Any]:
    """As `prompt_utils.conversation` describes them, and with the line's `seed`."""
    fields: dict[str, Any] = {}
    for place, name, value in given_fields(record, conversation):
        if name in rules.overridden or (name == "logprobs" and value is True and name in fields):
            continue
        try:
            fields[name] = _READERS[name](value) if name in _READERS else value
        except _BAD_VALUE:
            raise RowError(f"bad {name}: {place} cannot be {str(value)[:80]}") from None
    return {name: value for name, value in fields.items() if value is not None}


def _require(is_valid: Any) -> None:
    if not is_valid:
        raise ValueError


def _number(low: float, high: float, kind: type = float) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        value = cell_json(value, "number")  # A spreadsheet holds it as text.
        _require(type(value) in (int, float) and low <= value <= high and kind(value) == value)
        return kind(value)

    return read


def _flag(value: Any) -> bool | None:
    """A spreadsheet holds it as text."""
    return _FLAGS[str(value).strip().lower()]


def _stops(value: Any) -> list[str]:
    stops = value if isinstance(value, list) else [value]
    _require(all(isinstance(stop, str) and stop for stop in stops))
    return stops


def _biases(value: Any) -> dict[str, float]:
    _require(all(re.fullmatch("[0-9]{1,9}", token) for token in value))
    return {token: _number(-100, 100)(bias) for token, bias in value.items() if bias is not None}


def _tools(value: Any) -> list[Any]:
    """A dataset may list the functions without OpenAI's wrapper."""
    listed = (cell_json(tool, "tools") for tool in cell_json(value, "tools"))
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]
    _require(all(isinstance(tool["function"]["name"], str) for tool in tools))
    return tools


def _response_format(value: Any) -> dict[str, Any] | None:
    if value["type"] == "json_schema":
        _require(isinstance(value["json_schema"].get("schema", {}), Mapping))
        return dict(value)
    return {"text": None, "json_object": {"type": "json_object"}}[value["type"]]


_READERS: dict[str, Callable[[Any], Any]] = {
    "seed": _number(0, MAX_SEED, int),
    "max_tokens": _number(1, 2**31, int),
    "temperature": _number(0, 1000),
    "top_p": _number(1e-12, 1),
    "top_k": lambda value: max(0, _number(-1, 2**31, int)(value)),
    "min_p": _number(0, 1),
    "repetition_penalty": _number(1e-12, 1000),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "logit_bias": _biases,
    "logprobs": lambda value: 0 if value is True else _number(0, MAX_TOP_LOGPROBS, int)(value),
    "stop": _stops,
    "tools": _tools,
    "response_format": _response_format,
    "continue_final_message": _flag,
    "chat_template_kwargs": lambda value: {**cell_json(value, "chat_template_kwargs")},
}
