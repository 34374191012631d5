"""Reading `key=value` arguments: Hydra's grammar, except where it would damage a user's text."""

import difflib
import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString
from hydra.errors import HydraException

from jobs.plan import escapes
from jobs.plan.config import Config, group_choices
from prompt_utils.errors import SettingsError
from prompt_utils.redaction import HIDDEN, is_secret, redact, scrub, secrets_in

MAX_POINTS = 10_000
GROUPS = ("modality", "bot_task", "topology", "model", "platform")
GLOB_KEYS = ("dit.weights", "dit.controlnet", "dit.lora", "ar.lora", "dit.model", "ar.model")
# Whatever follows the first `=` is the value: no quotes, commas or `${...}` are interpreted.
LITERAL_KEYS = (
    "prompt",
    "data.template",
    "ar.system_prompt",
    "ar.instruction",
    "ar.json_schema",
    "dit.negative_prompt",
)
_ESCAPED_KEYS = ("ar.stop", "ar.choices")
# What other tools call our settings.
_SYNONYMS = {
    **dict.fromkeys(("n", "num_samples", "num_images", "num_images_per_prompt"), "samples"),
    "num_return_sequences": "samples",
    "max_new_tokens": "ar.max_tokens",
    "num_inference_steps": "dit.steps",
    "guidance_scale": "dit.guidance",
}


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
    globs: tuple[str, ...] = ()  # Those that it matched.
    not_ready: str | None = None  # Why that match cannot run yet.

    @property
    def shown(self) -> str:
        return without_secret(self.argument)


def without_secret(argument: str) -> str:
    """As it may be stored or shown. A user's own text stays as it is."""
    key, equals, text = argument.partition("=")
    if key.lstrip("+") in LITERAL_KEYS:
        return argument
    if equals and any(map(is_secret, key.lstrip("+").split("."))):
        return f"{key}={HIDDEN}"
    # As a list, a sweep's mappings parse as one value too.
    parsed = _parse(f"[{text}]") if "{" in text else None
    mappings = parsed.value() if parsed else []
    return redact(f"{key}{equals}{scrub(text, secrets_in(mappings, shortest=1))}")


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


def refuse_expanded_braces(arguments: Sequence[str]) -> None:
    """A shell makes `key=a{1,2}` into neighbours that are spelled alike. Any other repeat is an override."""
    for (spelling, equals), neighbours in itertools.groupby(arguments, lambda text: text.partition("=")[:2]):
        values = list(dict.fromkeys(argument.partition("=")[2] for argument in neighbours))
        if len(values) == 1 or not equals or spelling.startswith("-"):
            continue
        key = spelling.lstrip("+")
        shown = [QuotedString(text, Quote.single).with_quotes() for text in values]
        shown = shown if key in LITERAL_KEYS else values
        listed = shlex.quote(f"{key}={','.join(shown if len(shown) <= 8 else [*shown[:3], '...'])}")
        override = shlex.quote(f"{'+' if spelling.startswith('++') else '++'}{key}={values[-1]}")
        raise SettingsError(
            f"{key} is given {len(values)} values in a row, as when a shell expands braces. "
            f"To sweep them, write -m {listed}\n"
            f"To keep the braces, quote the argument. To use only the last value, write {override}"
        )


def likely_keys(name: str) -> list[str]:
    """The settings that someone who typed this name may have meant."""
    if synonym := _SYNONYMS.get(name.rpartition(".")[2]):
        return [synonym]
    same = [key for key in KEY_TYPES if key.replace(".", "_") == name.replace(".", "_")]
    in_a_section = [key for key in KEY_TYPES if key.endswith(f".{name}")]
    return same or in_a_section or difflib.get_close_matches(name, KEY_TYPES, 1)


def _require_known(key: str) -> None:
    if key in KEY_TYPES or key.startswith(("ar.options.", "dit.options.")):
        return
    section = key.partition(".")[0]
    valid = [name for name in KEY_TYPES if name.startswith(f"{section}.")]
    valid = valid or list(dict.fromkeys(name.partition(".")[0] for name in KEY_TYPES))
    close = likely_keys(key)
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
    if key in _ESCAPED_KEYS:
        try:
            return [
                Assignment(key, escapes.decode(each.value), escapes.reveal(each.argument))
                for each in _assignments(key, escapes.hide(text), sweep)
            ]
        except SettingsError as error:
            raise SettingsError(escapes.reveal(str(error))) from None
    return _assignments(key, text, sweep)


def _assignments(key: str, text: str, sweep: bool) -> list[Assignment]:
    if sweep and _has_stray_comma(key, text):
        raise SettingsError(f"{key}={text} sweeps over an empty value. Remove the stray comma.")
    texts = _split_sweep(key, text) if sweep else [text]
    return [assignment_of(key, text) for text in texts]


def assignment_of(key: str, text: str) -> Assignment:
    return Assignment(key, _value(key, text), f"{key}={text}")


def _has_stray_comma(key: str, text: str) -> bool:
    if key in LITERAL_KEYS:
        return text.rstrip().endswith(",") and bool(_quoted_choices(text.rstrip(", ")))
    return "," in text and _parse(text) is None and not all(map(str.strip, text.split(",")))


def _quoted_choices(text: str) -> list[str]:
    """Literal text is swept only in the unmistakable form 'a','b'."""
    parsed = _parse(text)
    choices = sweep.list if parsed and isinstance(sweep := parsed.value(), ChoiceSweep) else []
    quoted = [choice.text for choice in choices if isinstance(choice, QuotedString)]
    return quoted if len(quoted) == len(choices) else []


def _split_sweep(key: str, text: str) -> list[str]:
    if key in LITERAL_KEYS:
        return _quoted_choices(text) or [text]
    parsed = _parse(text)
    if not set(text) & set("'\"([{\\"):
        return [part.strip() for part in text.split(",")]
    if parsed is None and key in GLOB_KEYS and "*" in text and not set(text) & set("'\""):
        # Hydra's grammar has no room for a glob's brackets.
        return [part.strip() for part in re.split(r",(?![^\[]*\])", text)]
    if parsed is None or not parsed.is_sweep_override():
        return [text]
    if not parsed.is_discrete_sweep():
        raise SettingsError(f"{key}={text} is not a list of values. Use a,b,c or range(start,stop,step).")
    return list(itertools.islice(parsed.sweep_string_iterator(), MAX_POINTS + 1))


def _value(key: str, text: str) -> Any:
    if key in LITERAL_KEYS:
        return text
    kind, parsed = KEY_TYPES.get(key), _parse(text)
    is_text = kind in (str, str | None) or (kind == list[str] | None and not text.startswith("["))
    if parsed and not parsed.is_sweep_override():
        value = parsed.value()
        if is_text and value is not None and not text.startswith(("'", '"')):
            value = text  # Hydra would read 007 as 7.
    elif is_text:
        value = text  # Hydra's grammar has no room for Chinese, or for a comma in a path.
    else:
        hint = "Add -m to sweep over several values." if parsed else 'Put text in quotes, as in ["a b"].'
        raise SettingsError(f"{key}={text} is not one value. {hint}")
    is_list = kind in (list[str] | None, list[int] | None)
    return [value] if is_list and isinstance(value, str | int) else value


def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None
