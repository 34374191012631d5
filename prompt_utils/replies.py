"""Split an AR stage's raw reply into its thought, its rewrite and its answer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prompt_utils.presets import Preset

_WORDS = {"think": "thought", "recaption": "rewrite"}


@dataclass(frozen=True, slots=True)
class Spelling:
    """How a model family writes a reply."""

    tags: Mapping[str, tuple[str, str]] = field(
        default_factory=lambda: {name: (f"<{name}>", f"</{name}>") for name in _WORDS}
    )
    # A regular expression for markup that belongs in no column, such as end-of-text or `<answer>`.
    noise: str | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """Without tags. None means that the model wrote no such part."""

    think: str | None = None
    recaption: str | None = None
    text: str | None = None
    warnings: tuple[str, ...] = ()
    tool_calls: Sequence[Mapping[str, Any]] = ()  # In OpenAI's form.


def parse_reply(raw: str, preset: Preset, spelling: Spelling, *, opened: str | None, cut: bool) -> Reply:
    """`opened` names the section whose opening tag ended the prompt. `cut`: it ran out of tokens.

    A section that the preset did not ask for is still kept apart, as some models always think.
    """
    rest = re.sub(spelling.noise, "", raw) if spelling.noise else raw
    if opened and not rest.lstrip().startswith(spelling.tags[opened][0]):
        rest = spelling.tags[opened][0] + rest
    names = list(_WORDS) if preset.draws else ["think"]
    parts: dict[str, str] = {}
    warnings: list[str] = []
    for index, name in enumerate(names):
        opening, closing = spelling.tags[name]
        before, found, after = rest.partition(opening)
        closed = True
        # An answer may quote a tag, so there a tag counts only at the very start.
        if found and (preset.draws or not before.strip()):
            later = [spelling.tags[other][0] for other in names[index + 1 :]]
            body, rest, closed = _read_section(after, closing, later)
            parts[name] = body.strip()
        warnings += flaws(name, parts.get(name), wanted=name in preset.sections, closed=closed, cut=cut)
    text = None if preset.draws else rest.strip() if parts or preset.sections else rest
    return Reply(parts.get("think"), parts.get("recaption"), text, tuple(warnings))


def flaws(section: str, body: str | None, *, wanted: bool, closed: bool, cut: bool) -> list[str]:
    """The warnings for a thought or rewrite that is cut off or empty."""
    if body and cut and not closed:
        return [f"{_WORDS[section]} cut off: raise ar.max_tokens"]
    if wanted and not body:
        return [f"empty {_WORDS[section]}" + (": raise ar.max_tokens" if cut else "")]
    return []


def _read_section(text: str, closing: str, later_openings: list[str]) -> tuple[str, str, bool]:
    """The body, what follows it, and whether it ended. A model may move on without closing it."""
    body, closed, rest = text.partition(closing)
    if closed:
        return body, rest, True
    for opening in later_openings:
        body, found, rest = text.partition(opening)
        if found:
            return body, opening + rest, True
    return text, "", False
