"""A glob as a setting's value: it sweeps over the checkpoints that it matches today."""

import glob
import itertools
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from jobs.plan.half_written import unfinished_part
from jobs.plan.overrides import GLOB_KEYS, MAX_POINTS, Assignment, assignment_of
from jobs.store.locations import is_url
from jobs.store.ordering import natural_order
from pipelines.engines.diffusers.lora import split_scale
from prompt_utils.errors import SettingsError


def expand_globs(typed: Assignment, sweep: bool) -> list[Assignment]:
    """One value for each match, in natural order. A glob with no match gives one value that is not ready."""
    entries = _entries(typed)
    matches = [_matches(source) for source, _ in entries]
    patterns = tuple(source for (source, _), found in zip(entries, matches, strict=True) if found is not None)
    if not patterns:
        return [typed]
    if not sweep:
        raise SettingsError(f"{typed.shown} is a glob. Add -m to run each checkpoint that it matches.")
    if [] in matches:
        return [replace(typed, globs=patterns, not_ready=f"{entries[matches.index([])][0]} matches nothing")]
    choices = [found or [source] for (source, _), found in zip(entries, matches, strict=True)]
    flaws = {path: unfinished_part(Path(path), typed.key) for found in matches for path in found or ()}
    values = []
    for paths in itertools.islice(itertools.product(*choices), MAX_POINTS + 1):
        flaw = next((f"{path} {flaws[path]}" for path in paths if flaws.get(path)), None)
        texts = [path + scale for path, (_, scale) in zip(paths, entries, strict=True)]
        values.append(replace(_assignment(typed.key, texts), globs=patterns, not_ready=flaw))
    return values


def deleted_match(value: Assignment, globs: Iterable[str]) -> str | None:
    """A path in this value that one of the globs would match, if it is gone or has lost a part."""
    patterns = [_pattern(each).rstrip("/") for each in globs]
    paths = (path for path, _ in _entries(value) if any(_would_match(path, each) for each in patterns))
    return next((p for p in paths if not os.path.exists(p) or unfinished_part(Path(p), value.key)), None)


def _would_match(path: str, pattern: str) -> bool:
    """To `fnmatch`, a star also stands for a slash."""
    return fnmatchcase(path, pattern) and ("**" in pattern or path.count("/") == pattern.count("/"))


def _pattern(name: str) -> str:
    """Brackets in the name of a folder that exists, such as `run[lr=1e-4]`, stand for themselves."""
    folder = name = os.path.expanduser(name)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return glob.escape(folder) + name[len(folder) :]


def _entries(value: Assignment) -> list[tuple[str, str]]:
    """Each name in the value, with the `:scale` of a LoRA."""
    if value.key not in GLOB_KEYS or value.is_group:
        return []
    if value.key == "dit.lora" and isinstance(value.value, list):
        return [split_scale(str(entry)) for entry in value.value]
    return [(value.value, "")] if isinstance(value.value, str) else []


def _matches(name: str) -> list[str] | None:
    """None if it is no glob. A server's name for its model may hold brackets, but hardly a star."""
    if not glob.has_magic(name) or is_url(name) or os.path.exists(os.path.expanduser(name)):
        return None
    found = sorted(
        (path.rstrip("/") for path in glob.glob(_pattern(name), recursive=True)), key=natural_order
    )
    return found if found or "*" in name or "?" in name else None


def _assignment(key: str, texts: list[str]) -> Assignment:
    """Spelled as a user would type it, so that a point is the same whether it was listed or matched."""
    plain = texts[0] if len(texts) == 1 else f"[{','.join(texts)}]"
    value = texts if key == "dit.lora" else texts[0]
    with suppress(SettingsError):
        if (typed := assignment_of(key, plain)).value == value:
            return typed
    return assignment_of(key, json.dumps(value, ensure_ascii=False))
