"""Stops a job that would drop part of what a row asks, unless the user has said which columns to use."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jobs.reader.cells import cell, is_blank, list_in
from jobs.reader.chat_fields import (
    CHAT_COLUMNS,
    NEUTRAL_FIELDS,
    ChatRules,
    given_fields,
    is_begun,
    offers_tools,
)
from jobs.reader.columns import BATCH_MESSAGES, MASK_NAME, normalise
from jobs.reader.formats.table import Record
from jobs.reader.messages import ROLES, ends_in_answer, turns_in
from jobs.reader.roles import Roles
from prompt_utils.errors import RowError, SettingsError

# What an instruction is about, or its possible answers.
MATERIAL = ("context", "passage", "input", "choices", "options")
NESTED_INPUT = "instances.0.input"
LETTERS = "ABCDEFGHIJ"  # Multiple-choice sets also give each option a column.

# These find the few lines of JSON that are worth parsing.
_KEYS = (*MATERIAL, *CHAT_COLUMNS, "instances", "tool_calls", "detail")
_LOWER = "|".join(_KEYS)
_UPPER = "|".join(["B", *map(str.title, MATERIAL), *map(str.upper, MATERIAL)])
_KEY_IN_JSON = re.compile(rf'"(?:(?=[a-z])(?:{_LOWER})|(?=[A-Z])(?:{_UPPER}))"')
_USUAL = "|".join(("role", "content", *NEUTRAL_FIELDS, "custom_id", "body", "method", "url", "type", "text"))
_OTHER_KEY_IN_REQUEST = re.compile(rf'"(?=[\w-]++"\s*:)(?!(?:{_USUAL})")', re.ASCII)
_ASSISTANT = "|".join(name for name, role in ROLES.items() if role == "assistant")
_ANSWER_IN_REQUEST = re.compile(rf'"role"\s*:\s*"(?i:{_ASSISTANT})"')
_MASK_KEY_IN_JSON = re.compile(r"""mask[\w -]{,20}["']?\s*:""", re.IGNORECASE)


class UnusedMask:
    """A Watch for `img2img`, which would repaint the whole picture."""

    def __init__(self, roles: Roles) -> None:
        self._claimed = {name.split(".")[0] for name in roles.claimed}

    def is_in(self, text: str) -> bool:
        return bool(_MASK_KEY_IN_JSON.search(text))

    def is_among(self, header: Sequence[str]) -> bool:
        return any(map(self._is_mask, header))

    def check(self, record: Record) -> None:
        for name, value in record.fields.items():
            if self._is_mask(name) and _is_given(value):
                raise SettingsError(
                    f"{record.place} has {name!r}, and the whole picture would be repainted. To repaint only "
                    f"where the mask is white, set {shlex.quote(f'data.mask_column={name}')}. "
                    "To leave it unused, set data.mask_column=none."
                )

    def _is_mask(self, name: str) -> bool:
        return name not in self._claimed and bool(re.fullmatch(MASK_NAME, normalise(name)))


class UnusedInput:
    """A Watch."""

    def __init__(self, roles: Roles, rules: ChatRules) -> None:
        self._roles, self._rules = roles, rules

    def is_in(self, text: str) -> bool:
        patterns = (_OTHER_KEY_IN_REQUEST, _ANSWER_IN_REQUEST) if '"body' in text else (_KEY_IN_JSON,)
        return any(pattern.search(text) for pattern in patterns)

    def is_among(self, header: Sequence[str]) -> bool:
        others = [name for name in header if name != self._roles.prompt]
        return BATCH_MESSAGES in header or any(
            normalise(name) in _KEYS or name in ("B", "body") for name in others
        )

    def check(self, record: Record) -> None:
        fields, roles = record.fields, self._roles
        conversation = next((name for name in roles.messages if _is_given(cell(fields, name))), None)
        asked_in = conversation or (roles.prompt if offers_tools(fields) else None)
        if asked_in and (dropped := list(_refused_fields(fields, asked_in, self._rules))):
            raise SettingsError(
                f"{record.place} has {', '.join(dropped)}, which this job's engine cannot honour. "
                "To run only the messages, without a closing answer and with the job's own settings, set "
                f"data.prompt_column={asked_in}."
                + " For several replies to each, set samples."
                * ("body.n" in dropped)
            )
        if conversation == BATCH_MESSAGES and _drops_last_turn(fields):
            raise SettingsError(
                f"{record.place} ends in an assistant's turn, which the model would not see. To have it "
                "continued, add body.continue_final_message. To run only the messages before it, with the "
                f"job's own settings, set data.prompt_column={BATCH_MESSAGES}."
            )
        if not conversation and roles.prompt and isinstance(prompt := cell(fields, roles.prompt), str):
            names = [name for name in fields if name != roles.prompt and normalise(name) in MATERIAL]
            names += [NESTED_INPUT, *(LETTERS if "A" in fields and "B" in fields else "")]
            if left := [name for name in names if not all(t in prompt for t in _texts(cell(fields, name)))]:
                added = "".join(
                    f" {name}. {{{name}}}" if name in LETTERS else f" {{{name}}}" for name in left
                )
                raise SettingsError(
                    f"{record.place} has {', '.join(map(repr, left))} beside {roles.prompt!r}, and the model "
                    f"would not see it. To send both, set data.template='{{{roles.prompt}}}{added}'. "
                    f"To send {roles.prompt!r} alone, set data.prompt_column={roles.prompt}."
                )


def _is_given(value: Any) -> bool:
    return not is_blank(value) and value not in ([], {}, "[]") and value is not False


def _refused_fields(fields: Mapping[str, Any], conversation: str, rules: ChatRules) -> Iterator[str]:
    yield from (place for place, name, _ in given_fields(fields, conversation) if rules.refuses(name))
    turns = turns_in(cell(fields, conversation))
    if rules.refuses("tool_calls") and any(turn.get("tool_calls") for turn in turns):
        yield "tool_calls"


def _drops_last_turn(fields: Mapping[str, Any]) -> bool:
    """A dataset's closing answer is a reference. A request has none."""
    return ends_in_answer(turns_in(cell(fields, BATCH_MESSAGES))) and not is_begun(fields)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        try:
            value = list_in(value.strip())
        except RowError:
            value = value.strip()
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from [str(item)] if isinstance(item, int | float) else _texts(item)
