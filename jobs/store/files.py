"""Writing files so that no reader ever sees half of one."""

import os
import secrets
from contextlib import suppress
from pathlib import Path


def unique_name() -> str:
    return secrets.token_hex(8)


def publish(staged: Path, target: Path, *, replace: bool) -> None:
    """Give a finished file its name. Without `replace`, the first one wins and later ones vanish."""
    with staged.open("rb") as file:
        os.fsync(file.fileno())
    if replace:
        staged.replace(target)
        return
    with suppress(FileExistsError):
        target.hardlink_to(staged)
    staged.unlink()


def publish_text(target: Path, text: str, *, replace: bool) -> None:
    staged = target.with_name(f".{unique_name()}")
    try:
        staged.write_text(text, encoding="utf-8")
        publish(staged, target, replace=replace)
    finally:
        staged.unlink(missing_ok=True)


def names_in(folder: Path) -> list[str]:
    """Visible names. Another worker may remove the folder at any moment, which leaves none."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
