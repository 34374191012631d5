"""What a row asked, in words: its prompt, the turns around it, and its reference answer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jobs.evaluation.export.conversations import Conversations
from jobs.evaluation.points import as_text
from jobs.evaluation.records import Record
from jobs.reader.cells import cell, is_blank
from jobs.reader.columns import BATCH_MESSAGES, CONVERSATION_NAMES, normalise
from jobs.reader.messages import ends_in_answer, read_conversation, turns_in
from jobs.reader.rows import Row
from jobs.store import Run
from prompt_utils.conversation import Conversation, Message, parts_of
from prompt_utils.errors import RowError

_REFERENCE_NAMES = ("reference", "references", "answer", "answers", "ground_truth", "target", "solution")


class Questions:
    def __init__(self, run: Run, scored_against: Sequence[str]) -> None:
        """`scored_against` has the input columns that scorers were given as the reference."""
        self._conversations, self._scored_against = Conversations(run), scored_against

    def of_record(self, record: Record) -> dict[str, Any]:
        row = self._conversations.row(record)
        return self._describe(record["id"], record["prompt"], record["source"], row.messages if row else None)

    def of_row(self, row: Row) -> dict[str, Any]:
        return self._describe(row.id, row.prompt, row.source, row.messages)

    def _describe(
        self, name: str, prompt: str, source: str, turns: Sequence[Message] | None
    ) -> dict[str, Any]:
        columns = json.loads(source)
        reference = self._reference(columns, prompt)
        if reference is None and turns and not Conversation(turns).is_begun:
            reference = _closing_answer(columns)
        return {
            "id": name,
            "prompt": prompt,
            "source": source,
            "turns": list(map(_turn, turns)) if turns and len(turns) > 1 else None,
            "reference": reference,
        }

    def _reference(self, columns: Mapping[str, Any], prompt: str) -> str | None:
        named = (name for name in columns if normalise(name) in _REFERENCE_NAMES)
        for name in (*self._scored_against, *named):
            if not is_blank(value := cell(columns, name)) and value != prompt:
                return "\n".join(map(as_text, value if isinstance(value, list) else [value]))
        return None


def describe_calls(calls: Iterable[Message]) -> list[str]:
    """A server's calls are stored as they came, and one may be of another kind than a function's."""
    return [
        f"{name}({as_text(cell(call, 'function.arguments') or '')})"
        if (name := cell(call, "function.name"))
        else as_text(call)
        for call in calls
    ]


def _turn(message: Message) -> dict[str, str]:
    parts = [part.get("text", "[picture]") for part in parts_of(message)]
    lines = filter(None, [*parts, *describe_calls(message.get("tool_calls", ()))])
    return {"role": message["role"], "text": "\n".join(lines)}


def _closing_answer(columns: Mapping[str, Any]) -> str | None:
    """A dataset's last turn of the assistant, which the model was not shown."""
    for name in (*(n for n in columns if normalise(n) in (*CONVERSATION_NAMES, "prompt")), BATCH_MESSAGES):
        if ends_in_answer(turns := turns_in(cell(columns, name))):
            with suppress(RowError):
                # The reader leaves a closing answer out, unless a question follows it.
                read = read_conversation([turns[-1], {"role": "user", "content": ""}], None, (), lambda _: [])
                return _turn(read.messages[0])["text"]
    return None
