"""Reading `key=value` arguments: Hydra's grammar, except where it would damage a user's text."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, QuotedString, Transformer
from hydra.errors import HydraException

from jobs.plan.config import Config, group_choices
from prompt_utils.errors import SettingsError

GROUPS = ("modality", "bot_task", "topology", "model", "platform")
# Whatever follows the first `=` is the value: no quotes, commas or `${...}` are interpreted.
LITERAL_KEYS = ("prompt", "data.template", "ar.system_prompt", "ar.json_schema", "dit.negative_prompt")


def _typed_keys(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in fields(section):
        if is_dataclass(field.type):
            yield from _typed_keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


KEY_TYPES = dict(_typed_keys(Config))


@dataclass(frozen=True)
class Assignment:
    key: str
    value: Any
    argument: str  # Gives this value again when passed alone.
    is_group: bool = False


def parse_overrides(
    arguments: Sequence[str], sweep: bool, config_dirs: Sequence[Path]
) -> list[list[Assignment]]:
    """For each key, the values that it takes. A later argument replaces an earlier one."""
    by_key = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        if not equals:
            raise SettingsError(f"{argument!r} is not of the form key=value. Put text with spaces in quotes.")
        if not argument.isascii() and any("\ud800" <= character <= "\udfff" for character in argument):
            raise SettingsError(f"The value of {key} is not valid UTF-8.")
        if key in GROUPS or (key not in KEY_TYPES and group_choices(key, config_dirs)):
            by_key[key] = _group_choices(key, text, sweep, config_dirs)
        else:
            _require_known(key)
            by_key[key] = _values(key, text, sweep)
    return list(by_key.values())


def _require_known(key: str) -> None:
    if key in KEY_TYPES or key.startswith(("ar.options.", "dit.options.")):
        return
    section = key.partition(".")[0]
    valid = [name for name in KEY_TYPES if name.startswith(f"{section}.")]
    valid = valid or list(dict.fromkeys(name.partition(".")[0] for name in KEY_TYPES))
    close = [name for name in KEY_TYPES if name.endswith(f".{key}")] or difflib.get_close_matches(
        key, KEY_TYPES, 1
    )
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise SettingsError(f"{key} is not a setting.{hint}\nChoose from: {', '.join(valid)}.")


def _group_choices(group: str, text: str, sweep: bool, config_dirs: Sequence[Path]) -> list[Assignment]:
    valid = list(group_choices(group, config_dirs))
    names = [str(choice.value) for choice in _values(group, text, sweep)]
    for name in names:
        if name not in valid:
            hint = " For a hub id or a folder, set ar.model or dit.model." if group == "model" else ""
            raise SettingsError(f"{group}={name} is not a choice. Choose from: {', '.join(valid)}.{hint}")
    return [Assignment(group, name, f"{group}={name}", is_group=True) for name in names]


def _values(key: str, text: str, sweep: bool) -> list[Assignment]:
    def as_written(text: str) -> Assignment:
        return Assignment(key, [text] if is_list else text, f"{key}={text}")

    is_list = KEY_TYPES.get(key) == list[str] | None
    is_text = KEY_TYPES.get(key) in (str, str | None) or (is_list and not text.startswith("["))
    parsed = _parse(text) if sweep or key not in LITERAL_KEYS else None
    if parsed and parsed.is_sweep_override() and sweep and (key not in LITERAL_KEYS or _all_quoted(parsed)):
        if not parsed.is_discrete_sweep():
            raise SettingsError(f"{key}={text} is not a list of values. Use a,b,c or range(start,stop,step).")
        if key in LITERAL_KEYS:
            return [as_written(value) for value in parsed.sweep_iterator(Transformer.str)]
        if is_text and not set(text) & set("'\"(["):
            return [value for part in text.split(",") for value in _values(key, part.strip(), False)]
        return [value for part in parsed.sweep_string_iterator() for value in _values(key, part, False)]
    if key in LITERAL_KEYS:
        return [as_written(text)]
    if parsed is None and sweep and "," in text and "[" not in text:
        return [value for part in text.split(",") for value in _values(key, part, False)]
    if parsed is None or parsed.is_sweep_override():
        if is_text and not (parsed and key == "dit.size"):
            return [as_written(text)]
        hint = "Add -m to sweep over several values." if parsed else 'Put text in quotes, as in ["a b"].'
        raise SettingsError(f"{key}={text} is not one value. {hint}")
    value = parsed.value()
    if is_text and value is not None and not isinstance(parsed._value, QuotedString):
        return [as_written(text)]  # Hydra would read 007 as 7, and 2:00:00 is no number.
    if isinstance(value, str | int) and KEY_TYPES.get(key) in (list[str] | None, list[int] | None):
        value = [value]
    return [Assignment(key, value, f"{key}={text}")]


def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _all_quoted(parsed: Override) -> bool:
    values = parsed.value()
    return isinstance(values, ChoiceSweep) and all(isinstance(value, QuotedString) for value in values.list)
