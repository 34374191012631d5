"""Turns a record into the row that a job runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from jobs.reader.columns import PROMPTLESS_INPUTS, Template, choose_roles
from jobs.reader.formats.table import Record
from jobs.reader.images import is_picture_name, pictures_in, without_pictures
from jobs.reader.limits import MAX_PROMPT_CHARS, MAX_SEED, MAX_SIDE, MAX_STEPS
from jobs.reader.messages import read_conversation
from jobs.reader.rows import ImageRef, Row
from jobs.reader.settings import DataSettings
from pipelines.contract import RICH_INPUTS, Overrides
from prompt_utils.errors import RowError

_RICH_INPUTS = frozenset(RICH_INPUTS)


class RowBuilder:
    def __init__(
        self,
        name: str,
        sample: list[Record],
        data: DataSettings,
        prompt: str | None,
        takes_images: bool,
        draws: bool,
        header: list[str] | None = None,
        is_sheet: bool = False,
    ) -> None:
        """`prompt` is that of every row."""
        columns = header or list(dict.fromkeys(key for record in sample for key in record.fields))
        roles = choose_roles(
            name,
            columns,
            data,
            has_prompt=prompt is not None,
            takes_images=takes_images,
            is_nested=lambda path: any(cell(record.fields, path) is not None for record in sample),
        )
        is_keyed = sample[0].key is not None and not data.id_column
        described = {
            "prompt": roles.prompt
            or ("(data.template)" if roles.template else "(prompt=)" if prompt else ""),
            "id": "(name)" if is_keyed else ", ".join(roles.id) or "(row number)",
            "image": ", ".join(roles.images),
        }
        self.columns = {role: name for role, name in described.items() if name} | roles.values
        self.roles, self.data, self.prompt, self.takes_images = roles, data, prompt, takes_images
        # Where a spreadsheet's error would reach the model as text.
        texts = [
            roles.prompt,
            roles.values.get("negative_prompt"),
            *(name for _, name in roles.template or ()),
        ]
        self._formula_columns = [column for column in texts if is_sheet and column is not None]

    def build(self, index: int, record: Record) -> Row:
        row = Row(index, self._id(index, record), "", without_pictures(record.source), record.place)
        row.earlier, row.file, row.page = record.earlier, record.file, record.page
        try:
            if record.error:
                raise RowError(record.error)
            self._fill(row, record)
        except RowError as error:
            row.error = storable(str(error))
            row.id, row.prompt = storable(row.id), storable(row.prompt[:MAX_PROMPT_CHARS])
        if not (row.source.isascii() and row.place.isascii()):
            row.source, row.place = storable(row.source), storable(row.place)
        return row

    def _id(self, index: int, record: Record) -> str:
        if record.key is not None and not self.data.id_column:
            return record.key
        if len(self.roles.id) == 1:
            return cell_text(record, self.roles.id[0]) or str(index)
        parts = [cell_text(record, column) or "" for column in self.roles.id]
        return "/".join(parts) if any(parts) else str(index)

    def _fill(self, row: Row, record: Record) -> None:
        fields = record.fields
        if not _RICH_INPUTS.isdisjoint(fields):
            given = (name for name in RICH_INPUTS if not is_blank(fields.get(name)))
            row.rich_inputs = {name: cell_json(fields[name], name) for name in given}
        for name in self._formula_columns:
            require_no_sheet_error(record, name)
        prompt = self._prompt(record)
        if isinstance(prompt, str):
            row.prompt = prompt
        if self.takes_images:
            row.images = self._images(record)
        text = row.prompt if isinstance(prompt, str) else self._converse(row, record, prompt)

        if len(text) > MAX_PROMPT_CHARS:
            raise RowError(
                f"prompt too long: {len(text):,} characters, and the limit is {MAX_PROMPT_CHARS:,}"
            )
        if not (text.isascii() and row.id.isascii()):
            require_unicode(text + row.id)
        if not row.prompt.strip() and self._needs_text(row):
            column = self.roles.prompt
            raise RowError(f"empty prompt: the row has no text in {column!r}" if column else "empty prompt")
        if self.takes_images and not row.images and not row.rich_inputs:
            raise RowError("missing image: the row names none")
        if self.roles.values:
            self._override(row, record)

    def _prompt(self, record: Record) -> str | list[Any]:
        """Text, or the turns of a conversation."""
        roles = self.roles
        if roles.template is not None:
            return fill_template(roles.template, record)
        if roles.prompt is None:
            return self.prompt or ""
        column, value = roles.prompt, cell(record.fields, roles.prompt)
        if roles.messages and is_blank(value):
            column, value = roles.messages, cell(record.fields, roles.messages)
        if column in (roles.messages, "messages") and not is_blank(value):
            value = cell_json(value, "messages")
        if isinstance(value, str):
            return value
        if isinstance(value, list):
            return value or ""
        if isinstance(value, Mapping | bool):
            raise RowError(f"malformed prompt: {column!r} holds neither text nor a list of messages")
        return cell_text(record, column) or ""

    @staticmethod
    def _needs_text(row: Row) -> bool:
        asks_with_a_picture = row.messages is not None and row.images
        return not (asks_with_a_picture or any(name in row.rich_inputs for name in PROMPTLESS_INPUTS))

    def _converse(self, row: Row, record: Record, turns: list[Any]) -> str:
        conversation = read_conversation(turns, row.images, lambda value: self._pictures(value, record))
        row.prompt = conversation.prompt
        if conversation.images and not self.takes_images:
            raise RowError("unexpected image: the messages hold one, so use modality=img2text or img2img")
        row.messages, row.images = conversation.messages, conversation.images
        return conversation.text

    def _images(self, record: Record) -> list[ImageRef]:
        if self.roles.images:
            return self._pictures([cell(record.fields, column) for column in self.roles.images], record)
        return self._pictures(record.key, record) if is_picture_name(record.key or "") else []

    def _pictures(self, value: Any, record: Record) -> list[ImageRef]:
        root = Path(self.data.image_root) if self.data.image_root else record.folder
        return pictures_in(value, root, self.data.fetch_urls)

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
