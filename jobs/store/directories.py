"""Beginning a run in a directory, tidying a finished one, and what a sweep's points share."""

import re
from pathlib import Path

from jobs.store.base import Store
from jobs.store.claims import listed_claims
from jobs.store.manifest import FILE_NAME, Manifest, fingerprint_of
from jobs.store.run import DATA, WORK, Run
from prompt_utils.errors import SettingsError

_SHARED, _THOUGHTS, _LOGS = "shared", "thoughts", "logs"
_FAILED = "failed"


def shared_work(root: Store) -> Store:
    """For `do_once`. What is there is named by the stamps of what it describes, so any run may use it."""
    return root / f"{WORK}/{_SHARED}"


def thoughts_folder(sweep: Store) -> Store:
    """It holds the runs of AR results that the points share."""
    return sweep / f"{WORK}/{_THOUGHTS}"


def log_folder(root: Store) -> Path:
    """Processes append to their logs, so a bucket's run has them on the disk, in the working directory."""
    if root.local_path:
        return root.local_path / WORK / _LOGS
    return Path("outputs", ".logs", f"{root.name}-{fingerprint_of(str(root))[:8]}").absolute()


def holds_run(directory: Store) -> bool:
    return bool(directory.stat(FILE_NAME)) and (
        not directory.local_path or (directory.local_path / DATA).is_dir()
    )


def find_run_or_nothing(directory: Store) -> Run | None:
    """Refuses a directory whose `data/` belongs to no run."""
    # Listed first, because another worker may create a manifest and then a part at any moment.
    has_parts = any(name.endswith(".parquet") for name in directory.names(DATA))
    if (run := Run.find(directory)) is None and has_parts:
        raise SettingsError(f"{directory} holds data of something else. Choose another output.dir.")
    return run


def begin_run(directory: Store, manifest: Manifest, instead_of: Run | None = None) -> None:
    """Does nothing if another worker begins one first."""
    directory.make_folder(WORK)
    directory.require_conditional_writes(WORK)
    # Listed before the manifest is there, so nothing of the new run is among them.
    leftovers = [name for name in directory.names(WORK) if re.fullmatch("[0-9a-f]{16}", name)]
    parts = [f"{DATA}/{name}" for name in directory.names(DATA) if name.endswith(".parquet")]
    seen, found = directory.stat(FILE_NAME), Run.find(directory)
    if seen and found and instead_of and found.manifest.id == instead_of.manifest.id:
        directory.delete(parts)  # They hold only failures.
        is_first = directory.replace(FILE_NAME, manifest.encode(), seen)
    else:
        is_first = None if found else directory.create(FILE_NAME, manifest.encode())
    for name in leftovers if is_first else ():
        directory.delete_tree(f"{WORK}/{name}")


def make_folders(run: Run) -> None:
    """Writers make no folder but their own, so that a job cannot bring back a run that was removed."""
    run.directory.make_folder(DATA)
    run.logs.make_folder()


def tidy(run: Run) -> None:
    """Remove what killed workers left in a run that is complete."""
    if run.leases.live():
        return
    for chunk in run.logged_chunks():
        run.delete_spent_entries(chunk)
    run.claims.delete(f"{chunk}.{worker}" for chunk, worker in listed_claims(run))
    run.directory.remove_partial_writes(DATA)


def mark_failed(run: Run) -> None:
    """Says that a command ended without one good sample, so that mended settings may take the directory."""
    run.extras.put(_FAILED, b"")


def is_marked_failed(run: Run) -> bool:
    return run.extras.stat(_FAILED) is not None
