"""Where a report or an export may be written."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jobs.store.base import Store, unique_name
from jobs.store.directories import holds_run
from prompt_utils.errors import SettingsError

_LISTED = 10


def require_outside_runs(destination: Store) -> None:
    folder = destination
    while not holds_run(folder):
        if folder == (folder := folder.parent):
            return
    raise SettingsError(
        f"{destination} is inside the run {folder}, where load_dataset would take its files for "
        "results. Choose a place outside it."
    )


def require_unused(destination: Store) -> None:
    if destination.parent.stat(destination.name) and destination.parent != destination:
        raise SettingsError(f"{destination} exists already. Choose a new name, or remove it.")
    path = destination.local_path
    if names := sorted(each.name for each in path.glob("*")) if path else destination.names():
        listed = ", ".join(names[:_LISTED]) + ", ..." * (len(names) > _LISTED)
        raise SettingsError(f"{destination} is not empty: it holds {listed}. Choose a new or empty folder.")


@contextmanager
def in_place(destination: Store) -> Iterator[Path]:
    """The destination's own folder. For a bucket, a temporary one that is uploaded if the block ends well."""
    if folder := destination.local_path:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="genbatch-") as name:
        yield Path(name)
        _upload(Path(name), destination)


def _upload(folder: Path, destination: Store) -> None:
    files = [path for path in folder.rglob("*") if path.is_file()]
    destination.map(lambda path: destination.upload(str(path.relative_to(folder)), path), files)


def replace_file(path: Path, contents: bytes) -> None:
    """Whole or not at all, but with no wait for the disk: for small files that can be made again."""
    unfinished = path.with_name(f"{path.name}.{unique_name()}")
    try:
        unfinished.write_bytes(contents)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def staged(destination: Store) -> Iterator[Path]:
    """A folder whose contents become the destination's only if the block ends well."""
    if destination.local_path:
        with _staged_beside(destination.local_path) as folder:
            yield folder
    else:
        name = "" if destination.parent == destination else destination.name
        with in_place(destination.parent) as above, _staged_beside(above / name) as folder:
            yield folder


@contextmanager
def _staged_beside(destination: Path) -> Iterator[Path]:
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
