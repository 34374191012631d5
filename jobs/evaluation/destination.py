"""Where a report or an export may be written."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jobs.store.files import unique_name
from jobs.store.manifest import FILE_NAME
from prompt_utils.errors import SettingsError

_LISTED = 10


def require_outside_runs(destination: Path) -> None:
    for folder in (destination, *destination.parents):
        if (folder / FILE_NAME).is_file() and (folder / "data").is_dir():
            raise SettingsError(
                f"{destination} is inside the run {folder}, where load_dataset would take its files for "
                "results. Choose a place outside it."
            )


def require_unused(destination: Path) -> None:
    if destination.exists() and not destination.is_dir():
        raise SettingsError(f"{destination} exists already. Choose a new name, or remove it.")
    if names := sorted(path.name for path in destination.glob("*")):
        listed = ", ".join(names[:_LISTED]) + ", ..." * (len(names) > _LISTED)
        raise SettingsError(f"{destination} is not empty: it holds {listed}. Choose a new or empty folder.")


def replace_file(path: Path, contents: bytes) -> None:
    """Whole or not at all, but with no wait for the disk: for small files that can be made again."""
    unfinished = path.with_name(f"{path.name}.{unique_name()}")
    try:
        unfinished.write_bytes(contents)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A hidden folder whose contents become the destination's only if the block ends well."""
    # An existing folder may be a mount point or the working directory, so it is filled, never replaced.
    existed = destination.is_dir()
    folder = (destination if existed else destination.parent) / f".unfinished-{unique_name()}"
    folder.mkdir(parents=True)
    try:
        yield folder
        contents = list(folder.iterdir())
        if existed:
            for path in contents:
                path.rename(destination / path.name)
        elif destination.suffix in (".jsonl", ".parquet") and [p.suffix for p in contents] == [
            destination.suffix
        ]:
            contents[0].rename(destination)
        else:
            folder.rename(destination)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
