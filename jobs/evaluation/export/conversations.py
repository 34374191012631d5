"""What a model was asked and what it answered, as the turns that chat templates and TRL take."""

import json
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from jobs.evaluation.inputs import Inputs, takes_images
from jobs.evaluation.records import Record
from jobs.reader.builder import RowBuilder
from jobs.reader.chat_fields import ChatRules
from jobs.reader.columns import PROMPTLESS_INPUTS
from jobs.reader.formats import table
from jobs.reader.hashing import text_hash
from jobs.reader.rows import Row
from jobs.reader.settings import DataSettings
from jobs.store import Run
from prompt_utils.conversation import Conversation, Message, parts_of, text_of, variables_of
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset

FLAW_COLUMNS = ("text", "recaption", "tool_calls", "finish_reason", "warnings")
_ROWS_SAMPLED = 1000


class Conversations:
    """Finds each record's conversation again, and gives it only if it has the hash that the record holds."""

    def __init__(self, run: Run) -> None:
        self._run, self._inputs, self._takes_images = run, Inputs(run), takes_images(run)
        system = run.manifest.settings.get("ar.system_prompt")
        self._system = [{"role": "system", "content": system}] if system else []

    def row(self, record: Record) -> Row | None:
        """None if it cannot be told what the model was given."""
        if record["input_hash"] is None:  # Version 1 stored none.
            row = self._inputs.row_of(record) or self._rebuilt(record)
            return row if row and row.prompt == record["prompt"] and not row.error else None
        plain = Row(record["row"], record["id"], record["prompt"], record["source"], "")
        for find in (lambda: plain, lambda: self._inputs.row(record["row"]), lambda: self._rebuilt(record)):
            if (row := find()) and text_hash(row, record["sample"]) == record["input_hash"].partition(":")[0]:
                return row
        return None

    def asked(self, record: Record, row: Row, images: int = 0) -> Conversation:
        turns = list(row.messages or [{"role": "user", "content": record["prompt"]}])
        if images and not Conversation(turns).images:
            turns[-1] = {**turns[-1], "content": [{"type": "image"}] * images + parts_of(turns[-1])}
        turns = turns if turns[0]["role"] == "system" else [*self._system, *turns]
        fields = row.chat_fields
        return Conversation(
            list(map(self._for_templates, turns)), fields.get("tools", ()), variables_of(fields)
        )

    def answered(self, record: Record, asked: Conversation) -> list[Message]:
        """The whole conversation. A begun answer and what the model added to it are one turn."""
        turns, answer = list(asked.messages), answer_of(self._run, record) or ""
        turn: dict[str, Any] = {"role": "assistant", "content": answer}
        if asked.is_begun:
            begun = turns.pop()
            turn = {
                **begun,
                "content": text_of(begun) + _space_before(answer, record["reply"] or "") + answer,
            }
        if record["think"]:
            turn["reasoning_content"] = record["think"]
        if record["tool_calls"]:
            turn["tool_calls"] = json.loads(record["tool_calls"])
        return [*turns, self._for_templates(turn)]

    def _for_templates(self, message: Message) -> Message:
        turn = {name: value for name, value in message.items() if name != "reasoning"}
        # Beside pictures every turn is in parts, since TRL puts them all into the first that is plain text.
        parts = [{"type": "image"} if part["type"] == "image" else part for part in parts_of(message)]
        turn["content"] = parts if self._takes_images else text_of(message)
        if thought := message.get("reasoning_content") or message.get("reasoning"):
            turn |= {"reasoning_content": thought, "thinking": thought}  # Templates read one or the other.
        if "tool_calls" in turn:
            turn["tool_calls"] = list(map(_with_parsed_arguments, turn["tool_calls"]))
        return turn

    def _rebuilt(self, record: Record) -> Row | None:
        """From `source`, for a run that has been moved away from its input."""
        return self._builder.build(record["row"], _as_read(record)) if self._builder else None

    @cached_property
    def _builder(self) -> RowBuilder | None:
        manifest = self._run.manifest
        data, prompt = DataSettings(**manifest.data), manifest.settings.get("prompt")
        sample = list(map(_as_read, islice(self._run.records(["source"]), _ROWS_SAMPLED)))
        draws = _is_image_task(self._run)
        takes_whole_rows = (prompt, data.prompt_column, data.template) == (None, None, None) and not draws
        chat = ChatRules(overridden=tuple(manifest.overridden_fields)) if takes_whole_rows else None
        with suppress(SettingsError):
            return RowBuilder("", sample, data, prompt, False, draws, chat=chat)
        return None


def answer_of(run: Run, record: Record) -> str | None:
    """In an image task, the model answers with its rewrite."""
    answer: str | None = record["recaption" if _is_image_task(run) else "text"]
    return answer


def writes_answers(run: Run) -> bool:
    settings = run.manifest.settings
    return not _is_image_task(run) or "recaption" in settings["bot_task"]


def request_flaw(run: Run, row: Row) -> str | None:
    """Why a trainer cannot be given what the model was."""
    if not row.rich_inputs.keys().isdisjoint(PROMPTLESS_INPUTS):
        return "asked with token ids or embeddings"
    if run.misread(row):
        return "an older release sent the model only part of the row"
    if Conversation([turn for turn in row.messages or () if turn["role"] == "tool"]).images:
        return "a tool's turn holds a picture"  # TRL finds no place for it, and stops the training.
    return None


def reply_flaw(run: Run, record: Record) -> str | None:
    """Why a model should not be taught this reply."""
    causes = [warning.partition(":")[0] for warning in record["warnings"] or ()]
    if record["finish_reason"] == "length" or any(cause.endswith(" cut off") for cause in causes):
        return "cut off at the token limit"
    if record["finish_reason"] == "content_filter":
        return "stopped by a content filter"
    if "unread tool call" in causes:
        return "a tool call could not be read"
    return None if record["tool_calls"] or (answer_of(run, record) or "").strip() else "empty"


def is_plain(conversation: Conversation) -> bool:
    """Whether it is only roles and their texts."""
    are_texts = (
        turn.keys() == {"role", "content"} and isinstance(turn["content"], str)
        for turn in conversation.messages
    )
    return all(are_texts) and not (conversation.tools or conversation.variables)


def _is_image_task(run: Run) -> bool:
    return find_preset(run.manifest.settings["modality"], "auto").draws


def _as_read(record: Record) -> table.Record:
    return table.Record(json.loads(record["source"]), record["source"], "")


def _space_before(answer: str, reply: str) -> str:
    """An answer that follows a thought is stored without the space that joined it to its beginning."""
    before = reply[: max(reply.rfind(answer), 0)]
    return before[len(before.rstrip()) :]


def _with_parsed_arguments(call: Message) -> Message:
    """OpenAI's arguments are JSON text, and templates expect the object. A server may give broken ones."""
    with suppress(ValueError):
        arguments = json.loads(call["function"]["arguments"] or "{}")
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call
