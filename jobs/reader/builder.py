"""Turns a record into the row that a job runs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from jobs.reader.cells import (
    cell,
    cell_json,
    cell_text,
    is_blank,
    number,
    require_no_sheet_error,
    require_unicode,
    storable,
)
from jobs.reader.chat_fields import ChatRules, offers_tools, read_chat_fields
from jobs.reader.columns import CONVERSATION_NAMES, PROMPTLESS_INPUTS, Template, normalise
from jobs.reader.formats.table import Record
from jobs.reader.image_cells import PictureFinder, without_credentials, without_pictures
from jobs.reader.images import is_picture_name
from jobs.reader.limits import MAX_PROMPT_CHARS, MAX_SEED, MAX_SIDE, MAX_STEPS
from jobs.reader.messages import IMAGE_TAG, read_conversation
from jobs.reader.roles import Columns, choose_roles
from jobs.reader.rows import ImageRef, Row
from jobs.reader.settings import DataSettings
from pipelines.contract import RICH_INPUTS, Overrides
from prompt_utils.errors import RowError
from prompt_utils.redaction import redact_urls

_RICH_INPUTS = frozenset(RICH_INPUTS)


class RowBuilder:
    def __init__(
        self,
        name: str,
        sample: Sequence[Record],
        data: DataSettings,
        prompt: str | None,
        takes_images: bool,
        draws: bool,
        *,
        header: Sequence[str] | None = None,
        is_sheet: bool = False,
        allowed: Sequence[str] | None = None,
        chat: ChatRules | None = None,
    ) -> None:
        """`prompt` is that of every row, and `allowed` the only folders whose pictures a row may name.

        Without `chat`, nothing beside a conversation's messages is read.
        """
        self._chat = chat
        names = header or list(dict.fromkeys(key for record in sample for key in record.fields))
        columns = Columns(name, names, sample, header is not None)
        self.roles = roles = choose_roles(columns, data, prompt, takes_images, draws)
        self.columns = self._describe(columns, prompt is not None)
        self._prompt, self._takes_images, self._draws = prompt, takes_images, draws
        self._finder = PictureFinder(data, allowed)
        # Where a spreadsheet's error would reach the model as text.
        texts = [*self.prompt_columns, *roles.system, roles.values.get("negative_prompt")]
        self._formula_columns = [column for column in texts if is_sheet and column is not None]
        # Most rows are a text prompt, with none of these beside it.
        self._special = _RICH_INPUTS.union(
            ["tools"], *({name, name.split(".")[0]} for name in [*roles.messages, *roles.system])
        )
        is_plain = not (
            takes_images or roles.conditions or roles.values or roles.prompt in CONVERSATION_NAMES
        )
        self._plain_column = roles.prompt if is_plain and roles.prompt else ""

    @property
    def prompt_columns(self) -> list[str]:
        return list(filter(None, [self.roles.prompt, *(name for _, name in self.roles.template or ())]))

    def _describe(self, columns: Columns, has_prompt: bool) -> dict[str, str]:
        roles = self.roles
        described = {
            "prompt": roles.prompt or ("(data.template)" if roles.template else "(prompt=)" * has_prompt),
            "messages": ", ".join(n for n in roles.messages if n != roles.prompt and columns.has_value(n)),
            "system": ", ".join(filter(columns.has_value, roles.system)),
            "id": ", ".join(roles.id) or ("(row number)" if columns.sample[0].key is None else "(name)"),
            "image": ", ".join(roles.images),
        }
        return {role: name for role, name in described.items() if name} | roles.conditions | roles.values

    def build(self, index: int, record: Record) -> Row:
        source, fields = without_credentials(without_pictures(record.source)), record.fields
        row = Row(index, self._id(index, record), "", source, record.place)
        row.earlier, row.file, row.page = record.earlier, record.file, record.page
        text = self._plain_column and fields.get(self._plain_column)
        try:
            if record.error:
                raise RowError(record.error)
            if _is_plain_text(text) and row.id.isascii() and self._special.isdisjoint(fields):
                row.prompt = text
            else:
                self._fill(row, record)
        except RowError as error:
            row.error = storable(redact_urls(str(error)))
            row.id, row.prompt = storable(row.id), storable(row.prompt[:MAX_PROMPT_CHARS])
        if not (row.source.isascii() and row.place.isascii()):
            row.source, row.place = storable(row.source), storable(row.place)
            row.file = row.file and storable(row.file)
        return row

    def _id(self, index: int, record: Record) -> str:
        columns = self.roles.id
        if len(columns) == 1:
            value = record.fields.get(columns[0])
            return redact_urls((value if type(value) is str else cell_text(record, columns[0])) or str(index))
        if not columns:
            return str(index) if record.key is None else redact_urls(record.key)
        parts = [cell_text(record, column) or "" for column in columns]
        return redact_urls("/".join(parts)) if any(parts) else str(index)

    def _fill(self, row: Row, record: Record) -> None:
        fields = record.fields
        if not _RICH_INPUTS.isdisjoint(fields):
            given = (name for name in RICH_INPUTS if not is_blank(fields.get(name)))
            row.rich_inputs = {name: cell_json(fields[name], name) for name in given}
        for name in self._formula_columns:
            require_no_sheet_error(record, name)
        (column, prompt), system = self._text_or_turns(record), self._system(record)
        if isinstance(prompt, str) and self._chat and offers_tools(fields):
            column, prompt = self.roles.prompt, [{"role": "user", "content": prompt}]
        asked = read_chat_fields(fields, column, self._chat) if column and self._chat else {}
        seed = asked.pop("seed", None)
        row.chat_fields = asked
        if isinstance(prompt, str):
            row.prompt = prompt
        if self._takes_images:
            row.images = self._images(record)
        if isinstance(prompt, str) and ((system and prompt.strip()) or (row.images and IMAGE_TAG in prompt)):
            prompt = [{"role": "user", "content": prompt}]
        text = prompt if isinstance(prompt, str) else self._converse(row, record, prompt, system)

        if len(text) > MAX_PROMPT_CHARS:
            raise RowError(
                f"prompt too long: {len(text):,} characters, and the limit is {MAX_PROMPT_CHARS:,}"
            )
        if not (text.isascii() and row.id.isascii()):
            require_unicode(text + row.id)
        if row.chat_fields:
            require_unicode(json.dumps([row.chat_fields, row.messages], ensure_ascii=False, default=str))
        if not row.prompt.strip() and self._needs_text(row):
            column = self.roles.prompt
            raise RowError(f"empty prompt: the row has no text in {column!r}" if column else "empty prompt")
        if self._takes_images and not row.images and not row.rich_inputs:
            raise RowError("missing image: the row names none")
        row.conditions = {role: self._condition(role, record) for role in self.roles.conditions}
        if self.roles.values:
            self._override(row, record)
        if row.seed is None:
            row.seed = seed

    def _text_or_turns(self, record: Record) -> tuple[str | None, str | list[Any]]:
        """With the column that it is in, if it is a conversation."""
        roles, fields = self.roles, record.fields
        if roles.template is not None:
            return None, fill_template(roles.template, record)
        if roles.prompt is None:
            return None, self._prompt or ""
        column, value = roles.prompt, cell(fields, roles.prompt)
        for name in roles.messages:
            turns = cell(fields, name) if "." in name else fields.get(name)
            # A text task runs the whole conversation, of which a prompt beside it is only a part.
            if not is_blank(turns) and (is_blank(value) or (not self._draws and _is_conversation(turns))):
                column, value = name, turns
                break
        is_named_so = column in roles.messages or column in CONVERSATION_NAMES
        if is_named_so and (
            _is_conversation(value) or (normalise(column) == "messages" and not is_blank(value))
        ):
            value = cell_json(value, "messages")
        if isinstance(value, str):
            return None, value
        if isinstance(value, list):
            return column, value or ""
        if isinstance(value, Mapping | bool):
            raise RowError(f"malformed prompt: {column!r} holds neither text nor a list of messages")
        return None, cell_text(record, column) or ""

    def _system(self, record: Record) -> str | None:
        for name in self.roles.system:
            if (name in record.fields or "." in name) and not is_blank(text := cell_text(record, name)):
                return text
        return None

    @staticmethod
    def _needs_text(row: Row) -> bool:
        asks_with_a_picture = row.messages is not None and row.images
        return not (asks_with_a_picture or any(name in row.rich_inputs for name in PROMPTLESS_INPUTS))

    def _converse(self, row: Row, record: Record, turns: list[Any], system: str | None) -> str:
        is_begun = "continue_final_message" in row.chat_fields
        conversation = read_conversation(
            turns,
            system,
            row.images,
            lambda value: [*self._finder.pictures_in(value, record.folder)],
            is_begun,
        )
        if conversation.has_tool_calls:
            if self._draws:
                raise RowError("unsupported input: a turn has tool_calls, which an image model would not see")
            row.chat_fields = {**row.chat_fields, "tool_calls": True}
        row.prompt = conversation.prompt
        if conversation.images and not self._takes_images:
            raise RowError("unexpected image: the messages hold one, so use modality=img2text or img2img")
        row.messages, row.images = conversation.messages, conversation.images
        return conversation.text

    def _images(self, record: Record) -> Sequence[ImageRef]:
        cells = [cell(record.fields, column) for column in self.roles.images]
        key = record.key if is_picture_name(record.key or "") else None
        return self._finder.pictures_in(cells or key, record.folder)

    def _condition(self, role: str, record: Record) -> ImageRef:
        column = self.roles.conditions[role]
        value = cell(record.fields, column)
        pictures = [] if is_blank(value) else self._finder.pictures_in(value, record.folder)
        if not pictures:
            raise RowError(f"missing {role} picture: the row has none in {column!r}")
        if len(pictures) > 1:
            raise RowError(
                f"too many images: {column!r} holds {len(pictures)}, and a row takes one {role} picture"
            )
        return pictures[0].as_mask() if role == "mask" else pictures[0]

    def _override(self, row: Row, record: Record) -> None:
        cells = {role: cell(record.fields, column) for role, column in self.roles.values.items()}
        given = {role: value for role, value in cells.items() if not is_blank(value)}

        def whole(role: str, low: int, high: int) -> int | None:
            return int(number(given[role], role, low, high)) if role in given else None

        width, height = whole("width", 1, MAX_SIDE), whole("height", 1, MAX_SIDE)
        if (width is None) != (height is None):
            raise RowError("bad size: the row has only one of width and height")
        guidance = negative = None
        if "guidance" in given:
            guidance = float(number(given["guidance"], "guidance", 0, 1000, whole=False))
        if "negative_prompt" in given:
            negative = cell_text(record, self.roles.values["negative_prompt"])
            require_unicode(negative or "")
        size = (width, height) if width and height else None
        row.seed = whole("seed", 0, MAX_SEED)
        row.overrides = Overrides(size, whole("steps", 1, MAX_STEPS), guidance, negative)


def fill_template(template: Template, record: Record) -> str:
    pieces = []
    for text, column in template:
        value = "" if column is None else cell_text(record, column)
        if value is None:
            raise RowError(f"missing value: data.template needs {column!r}")
        pieces += [text, value]
    return "".join(pieces)


def _is_conversation(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("[") and value[1:20].lstrip().startswith("{")
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_plain_text(value: Any) -> TypeGuard[str]:
    """Whether it is a prompt that every check in `_fill` is sure to pass."""
    return type(value) is str and value[:1].isalnum() and value.isascii() and len(value) <= MAX_PROMPT_CHARS
