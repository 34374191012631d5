"""Paths that stand for many files: globs, and braces as in `{00000..00009}.tar`."""

import glob
import math
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import product

from jobs.reader.limits import MAX_BRACE_NAMES
from jobs.store.base import Store
from prompt_utils.errors import SettingsError

_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*(?:,[^{},]*)+)\}")


def is_pattern(path: str) -> bool:
    return glob.has_magic(path) or bool(_BRACES.search(path))


def split_pattern(path: str) -> tuple[str, str]:
    """The folder above the first wildcard, and the rest. A folder that exists is taken as it is named."""
    parts = path.split("/")
    folders = ["/".join(parts[:count]) for count in range(len(parts))]
    count = max(n for n, folder in enumerate(folders) if not is_pattern(folder) or os.path.isdir(folder))
    return folders[count] or "/", "/".join(parts[count:])


def matching_names(root: Store, pattern: str) -> list[str]:
    """Raises SettingsError if it matches nothing, or if any name that braces spell out is missing."""
    folder, found = root.local_path, set()
    keys = set() if folder else set(root.walk())
    for one in _expand_braces(pattern):
        if folder:
            matches = [
                n for n in glob.glob(one, root_dir=folder, recursive=True) if not (folder / n).is_dir()
            ]
        elif one in keys:
            matches = [one]
        else:
            matches = [key for key in keys if _matches(key.split("/"), one.split("/"))]
        if not matches:
            raise SettingsError(f"data.path={root / one} matches no file.")
        found.update(matches)
    return sorted(found)


def _expand_braces(pattern: str) -> list[str]:
    pieces = _BRACES.split(pattern)
    choices = [_choices(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > MAX_BRACE_NAMES:
        raise _too_many()
    return ["".join(names) for names in product(*choices)]


def _choices(inside: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    first, last = sorted(inside.split(".."), key=int)
    if int(last) - int(first) >= MAX_BRACE_NAMES:
        raise _too_many()
    return [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]


def _too_many() -> SettingsError:
    return SettingsError(f"The braces in data.path spell out over {MAX_BRACE_NAMES:,} names. Use a glob.")


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if pattern and pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    if not parts or not pattern:
        return not parts and not pattern
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
