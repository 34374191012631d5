"""Which column plays which role, chosen from the header or the first rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jobs.reader.cells import cell, is_blank
from jobs.reader.columns import (
    BATCH_MESSAGES,
    CONVERSATION_NAMES,
    ID_NAMES,
    IMAGE_NAMES,
    LESSER_ID_NAMES,
    PROMPT_NAMES,
    PROMPTLESS_INPUTS,
    SYSTEM_NAMES,
    VALUE_ROLES,
    Template,
    listed,
    match_column,
    normalise,
    parse_template,
)
from jobs.reader.formats.table import Record
from jobs.reader.settings import NO_COLUMN, DataSettings
from prompt_utils.errors import SettingsError


@dataclass
class Roles:
    prompt: str | None = None  # A column, which may hold text or messages.
    template: Template | None = None
    messages: Sequence[str] = ()  # Where a row may have a conversation instead, best first.
    system: Sequence[str] = ()  # Likewise for its system turn.
    id: Sequence[str] = ()
    images: Sequence[str] = ()
    conditions: dict[str, str] = field(default_factory=dict)  # By CONDITIONS.
    values: dict[str, str] = field(default_factory=dict)  # By VALUE_ROLES.

    @property
    def claimed(self) -> list[str]:
        """Every column that has a role."""
        template = [name for _, name in self.template or ()]
        others = [*self.id, *self.images, *self.system, *self.messages]
        return list(
            filter(None, [self.prompt, *template, *others, *self.conditions.values(), *self.values.values()])
        )


@dataclass(frozen=True)
class Columns:
    """What the top of an input shows."""

    input_name: str
    names: Sequence[str]
    sample: Sequence[Record]
    is_header: bool  # Whether every row has all these names.

    @property
    def listing(self) -> str:
        return f"Its columns are: {listed(self.names)}."

    def has_value(self, path: str) -> bool:
        return any(cell(record.fields, path) is not None for record in self.sample)

    def named(self, setting: str, name: str) -> str:
        column = match_column(name, self.names) or (name if self.has_value(name) else None)
        if column is None:
            raise SettingsError(
                f"data.{setting} names {name!r}, which {self.input_name} lacks. {self.listing}"
            )
        return column

    def matching(self, patterns: Iterable[str]) -> list[list[str]]:
        """For each pattern that has any, its columns."""
        ranks = ([name for name in self.names if re.fullmatch(p, normalise(name))] for p in patterns)
        return list(filter(None, ranks))

    def found(self, role: str, patterns: Iterable[str], advice: str = "") -> str | None:
        """The clear winner. A better column that turns up lower down would change the rows above it."""
        if not (ranks := self.matching(patterns)):
            return None
        rivals = list(ranks[0])
        offered = [name for rank in ranks for name in rank if normalise(name) != "messages" or name in rivals]
        first = next(filter(None, ([n for n in offered if n in row.fields] for row in self.sample)), rivals)
        if not self.is_header and first[0] not in rivals:
            rivals.append(first[0])
        if len(rivals) > 1:
            raise SettingsError(
                f"{self.input_name} has several columns that could be the {role}: {listed(rivals)}. "
                f"Choose with data.{role}_column{advice}. {self.listing}"
            )
        return rivals[0]

    def holds_texts(self, name: str) -> bool:
        """Whether its cells are lists of strings, and none could be a prompt."""
        values = [value for record in self.sample if not is_blank(value := cell(record.fields, name))]
        lists = [value for value in values if isinstance(value, list) and value]
        return bool(lists) and len(lists) == len(values) and all(isinstance(v[0], str) for v in lists)


def choose_roles(
    columns: Columns, data: DataSettings, prompt: str | None, takes_images: bool, draws: bool
) -> Roles:
    """`prompt` is that of every row."""
    roles = Roles()
    if data.template is not None:
        pieces = parse_template(data.template)
        roles.template = [(text, name and columns.named("template", name)) for text, name in pieces]
    elif data.prompt_column is not None:
        roles.prompt = columns.named("prompt_column", data.prompt_column)
    elif prompt is not None:
        _require_no_placeholder(prompt, columns)
    else:
        _find_prompt(roles, columns)
    if roles.prompt and columns.holds_texts(roles.prompt):
        raise SettingsError(f"In {columns.input_name}, {_list_advice(roles.prompt)}")
    roles.system = _system_columns(roles, columns, data, prompt is not None, draws)

    roles.id = [columns.named("id_column", name) for name in data.id_column or ()]
    if not roles.id and columns.sample[0].key is None:
        roles.id = list(filter(None, [columns.found("id", (*ID_NAMES, *LESSER_ID_NAMES))]))
    images = [columns.named("image_column", name) for name in data.image_column or ()]
    roles.conditions = {
        role: columns.named(f"{role}_column", name) for role, name in data.condition_columns.items()
    }
    if takes_images:
        best = None if images else columns.found("image", IMAGE_NAMES)
        numbered = [name for name in columns.names if re.fullmatch(r"image_?\d+", normalise(name))]
        roles.images = images or (
            [best] if best else [n for n in numbered if n not in roles.conditions.values()]
        )
    asked = {role: getattr(data, f"{role}_column") for role in VALUE_ROLES}
    roles.values = {
        role: columns.named(f"{role}_column", name) for role, name in asked.items() if name is not None
    }
    return roles


def _find_prompt(roles: Roles, columns: Columns) -> None:
    conversations = [name for rank in columns.matching(CONVERSATION_NAMES) for name in rank]
    if columns.has_value(BATCH_MESSAGES):
        conversations.insert(0, BATCH_MESSAGES)
    advice = ", or combine them with data.template"
    roles.prompt = columns.found("prompt", PROMPT_NAMES, advice) or next(iter(conversations), None)
    # The usual names count even if they first appear far down, or in a later file.
    roles.messages = list(dict.fromkeys([*conversations, *CONVERSATION_NAMES]))
    if roles.prompt is None and not set(columns.names) & set(PROMPTLESS_INPUTS):
        lists = [f" {_list_advice(name)}" for name in columns.names if columns.holds_texts(name)]
        raise SettingsError(
            f"{columns.input_name} has no prompt column. Name one with data.prompt_column, build one with "
            f"data.template, or give every row the same with prompt=. {columns.listing}{''.join(lists[:1])}"
        )


def _list_advice(name: str) -> str:
    return f"{name!r} holds lists of text. For the first of each, set data.prompt_column={name}.0."


def _system_columns(
    roles: Roles, columns: Columns, data: DataSettings, has_prompt: bool, draws: bool
) -> list[str]:
    if data.system_column == NO_COLUMN:
        return []
    if data.system_column is not None:
        if draws:
            raise SettingsError("data.system_column applies only to text2text and img2text.")
        return [columns.named("system_column", data.system_column)]
    # With `prompt=`, or over an earlier run, the task is not the one that the column was written for.
    if draws or has_prompt or columns.sample[0].earlier:
        return []
    found = columns.found("system", ["|".join(SYSTEM_NAMES)])
    names = [found] if found else SYSTEM_NAMES
    used = [roles.prompt, *(name for _, name in roles.template or ())]
    return [name for name in names if name not in used]


def _require_no_placeholder(prompt: str, columns: Columns) -> None:
    for name in re.findall(r"\{([^{}]{1,100})\}", prompt):
        if not name.isdecimal() and (match_column(name, columns.names) or columns.has_value(name)):
            raise SettingsError(
                f"prompt= is sent as it is, so every row would get the text {{{name}}}, and not its own "
                f"{name!r}. Give it as data.template instead. There, {{{{{name}}}}} is the literal text."
            )
