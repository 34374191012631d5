"""`ar.system_prompt`, given as text or as a file."""

import os
from pathlib import Path

from pipelines.settings import ArSettings
from prompt_utils.errors import SettingsError


def read_system_prompt(ar: ArSettings, typed: ArSettings) -> None:
    """Replace the file's path by its text, so that a run is known by the text alone.

    `ar` is merged with the preset. `typed` is the command line's part, which beats the preset in either form.
    """
    name, ar.system_prompt_file = ar.system_prompt_file, None
    if typed.system_prompt is not None and typed.system_prompt_file is not None:
        raise SettingsError("Set ar.system_prompt or ar.system_prompt_file, not both.")
    if name is None or typed.system_prompt is not None:
        if (text := ar.system_prompt) and os.path.isfile(os.path.expanduser(text)):
            raise SettingsError(
                f"ar.system_prompt is the text itself, and {text} is a file. "
                f"To use what it holds, set ar.system_prompt_file={text}"
            )
        return
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise SettingsError(f"ar.system_prompt_file={name} is not a file.")
    try:
        ar.system_prompt = path.read_text(encoding="utf-8-sig").rstrip("\n")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"ar.system_prompt_file={name} cannot be read as UTF-8 text: {error}") from None
