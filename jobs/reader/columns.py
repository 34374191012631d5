"""The names of columns: those that we know, and those that the settings give."""

import re
from collections.abc import Sequence
from string import Formatter

from jobs.reader.settings import NO_COLUMN, DataSettings
from prompt_utils.errors import SettingsError

# Patterns over normalised names, best first. Two columns that match the same one have no clear winner.
PROMPT_NAMES = (
    r"prompts?",
    r"messages",
    r"(caption|text|question|instruction)s?|query|input|(text|edit|user)_(prompt|instruction)"
    r"|prompts?_(text|en|cn|zh|ja|jp|ko|de|fr|es|it|pt|ru)",
)
ID_NAMES = ("id", "prompt_id", "question_id", "custom_id")
# These may as well be cells of a row, so they do not mark a header.
LESSER_ID_NAMES = ("uid", "key", "index")
SYSTEM_NAMES = ("system", "system_prompt")
IMAGE_NAMES = (
    r"images?",
    r"(input|source|src|original)_(image|img)s?|(image|img)_(path|file|name|url)s?|img|file_?name",
)
MASK_NAME = r"((image|img|inpaint|inpainting|edit)_)?masks?(_(image|img|path|file|url|file_?name)s?)?"
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
BATCH_MESSAGES = "body.messages"  # Where an OpenAI batch request keeps its conversation.
VALUE_ROLES = ("seed", "width", "height", "steps", "guidance", "negative_prompt")
PROMPTLESS_INPUTS = ("prompt_token_ids", "prompt_embeds")
LONGEST_KNOWN_NAME = 100

_PROMPT_NAME = re.compile(PROMPT_NAMES[0])
_ANY_PROMPT_NAME = re.compile("|".join(PROMPT_NAMES))
_KNOWN_NAME = re.compile("|".join((*PROMPT_NAMES, *ID_NAMES, *IMAGE_NAMES)))
_SEPARATORS = re.compile(r"[\s_-]+")

Template = Sequence[tuple[str, str | None]]  # Pairs of literal text and the column that follows it.


def normalise(name: str) -> str:
    return _SEPARATORS.sub("_", name.strip().lower())


def _is_named(pattern: re.Pattern[str], name: str) -> bool:
    """The search for a header asks this of whole prompts too."""
    return len(name.strip()) <= LONGEST_KNOWN_NAME and bool(pattern.fullmatch(normalise(name)))


def is_known(name: str) -> bool:
    """Whether a column of this name would be given a role unasked."""
    return _is_named(_KNOWN_NAME, name)


def may_be_prompt(name: str) -> bool:
    return _is_named(_ANY_PROMPT_NAME, name)


def is_prompt_name(name: str) -> bool:
    """Whether it is the one name that is far likelier to be a header than a prompt, as `text` is not."""
    return _is_named(_PROMPT_NAME, name)


def prompt_positions(columns: Sequence[str], data: DataSettings) -> set[int]:
    """Where in a header the prompt, or the values of its template, will come from."""
    named = [data.prompt_column, *(name for _, name in parse_template(data.template or ""))]
    chosen = {match_column(name, columns) for name in named if name is not None}
    for pattern in PROMPT_NAMES:
        chosen = chosen or {column for column in columns if re.fullmatch(pattern, normalise(column))}
    return {position for position, column in enumerate(columns) if column in chosen}


def named_columns(data: DataSettings) -> list[str]:
    """Every column that the settings name."""
    names = [data.prompt_column, *(data.id_column or ()), *(data.image_column or ())]
    names += [None if data.system_column == NO_COLUMN else data.system_column]
    names += [getattr(data, f"{role}_column") for role in VALUE_ROLES]
    names += data.condition_columns.values()
    names += [name for _, name in parse_template(data.template or "")]
    return [name for name in names if name is not None]


def parse_template(template: str) -> Template:
    advice = "Write {column} for a value, and {{ or }} for a brace."
    try:
        pieces = list(Formatter().parse(template))
    except ValueError as error:
        raise SettingsError(f"data.template has an unmatched brace. {advice}") from error
    if any(name == "" or spec or conversion for _, name, spec, conversion in pieces):
        raise SettingsError(f"data.template has braces around something that is not a column. {advice}")
    return [(text, name) for text, name, _, _ in pieces]


def match_column(name: str, columns: Sequence[str]) -> str | None:
    """The column that a user means by `name`. It may be a dotted path into one, or a number from 0."""
    if name in columns:
        return name
    alike = [column for column in columns if normalise(column) == normalise(name)]
    if len(alike) == 1:
        return alike[0]
    if name.isdecimal() and int(name) < len(columns):
        return columns[int(name)]
    return None


def listed(columns: Sequence[str]) -> str:
    return ", ".join(map(repr, columns[:40])) + (", ..." if len(columns) > 40 else "")
