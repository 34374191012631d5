"""Paths that stand for many files: globs, and braces as in `{00000..00009}.tar`."""

import glob
import os
import re

import bracex

from jobs.reader.formats.table import unreadable_as_settings_error
from jobs.reader.limits import MAX_BRACE_NAMES
from jobs.store.base import Store
from prompt_utils.errors import SettingsError

_BRACES = re.compile(r"\{([0-9]+\.\.[0-9]+|[^{},]*,[^{}]*)\}")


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
            from fsspec.utils import glob_translate

            with unreadable_as_settings_error(f"data.path={root / one}", ValueError):
                matches = list(filter(re.compile(glob_translate(one)).match, keys))
        if not matches:
            raise SettingsError(f"data.path={root / one} matches no file.")
        found.update(matches)
    return sorted(found)


def _expand_braces(pattern: str) -> list[str]:
    try:
        return bracex.expand(pattern, keep_escapes=True, limit=MAX_BRACE_NAMES)
    except bracex.ExpansionLimitException:
        raise SettingsError(
            f"The braces in data.path spell out over {MAX_BRACE_NAMES:,} names. Use a glob."
        ) from None
