"""A sweep's folder over time: where it is, where each point goes, and which points cannot run today."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jobs.plan import naming
from jobs.plan.fingerprint import FOUND_COLUMNS
from jobs.plan.globs import deleted_match
from jobs.plan.overrides import Assignment, assignment_of
from jobs.plan.points import Point
from jobs.store import Run, Store, open_store, progress_of
from jobs.store.directories import is_marked_failed
from jobs.store.manifest import FILE_NAME
from jobs.store.run import runs_under
from prompt_utils.errors import SettingsError

_LISTED = 8


def sweep_root(points: Sequence[Point]) -> Store:
    """A sweep that was begun with one of its values stays in the folder that this gave it."""
    if named := points[0].config.output.dir:
        return open_store(named)
    own = naming.default_sweep_directory(points[0])
    listed = (point for point in points if not any(value.globs for value in point.varied))
    alone = (naming.default_sweep_directory(replace(point, varied=[])) for point in listed)
    return open_store(own if own.exists() else next((folder for folder in alone if folder.exists()), own))


def lone_point_name(point: Point, runs: Sequence[Run]) -> str:
    """Where nothing varies in a command, its point is named by what sets it apart from the stored ones."""
    ours = naming.defining_arguments([value.shown for value in point.assignments])
    differing: set[str] = set()
    for run in runs:
        theirs = naming.defining_arguments(run.manifest.arguments)
        keys = {key for key in ours.keys() | theirs if ours.get(key) != theirs.get(key)}
        if keys <= FOUND_COLUMNS - theirs.keys():
            return run.directory.name
        if not is_marked_failed(run) or progress_of(run).done:  # Otherwise it gives way to mended settings.
            differing |= keys
    return naming.point_name([ours.get(key, f"{key}=null") for key in sorted(differing)])


def deleted_checkpoint(point: Point) -> str | None:
    """One that was whole when this command matched it."""
    return next(filter(None, (deleted_match(value, value.globs) for value in point.varied)), None)


def require_still_there(point: Point) -> None:
    """A name that is no path would be looked up on the hub."""
    if path := deleted_checkpoint(point):
        raise SettingsError(f"{path} was deleted before its turn came.")


def give_up(point: Point, directory: Store) -> str | None:
    """For a point that has failed. If its trainer has deleted the checkpoint, says what became of it."""
    if not (path := deleted_checkpoint(point)):
        return None
    if (run := Run.find(directory)) and not _remove_if_empty(run):
        return _shortfall(run, path)
    return f"{path} was deleted before its turn came, and is left out."


def remove_lost_points(points: Sequence[Point]) -> None:
    """Those that a stopped command began, and whose checkpoints went before they had any result."""
    runs = runs_under(sweep_root(points)) if _by_glob(points) else []
    lost = [run for key, globs in _by_glob(points) for run, _ in _without_checkpoint(runs, key, globs)]
    # Workers on other nodes may see checkpoints that this one does not.
    if lost and not any(run.leases.live() for run in runs):
        for run in lost:
            _remove_if_empty(run)


def passed_over(points: Sequence[Point]) -> Iterator[str]:
    """Says which checkpoints are left out. Raises SettingsError for a glob that has never had a whole one."""
    runs = runs_under(sweep_root(points)) if _by_glob(points) else []
    for (key, globs), values in _by_glob(points).items():
        flaws = list(dict.fromkeys(value.not_ready for value in values if value.not_ready))
        lost = _without_checkpoint(runs, key, globs)
        if all(value.not_ready for value in values) and not lost:
            lines = [f"{key}={','.join(globs)} gives no whole checkpoint:", *flaws[:_LISTED]]
            raise SettingsError("\n  ".join(lines))
        yield from (f"Left for next time: {flaw}" for flaw in flaws[:_LISTED])
        if len(flaws) > _LISTED:
            yield f"Left for next time: {len(flaws) - _LISTED:,} more"
        yield from filter(None, (_shortfall(run, path) for run, path in lost))


def _by_glob(points: Sequence[Point]) -> dict[tuple[str, tuple[str, ...]], list[Assignment]]:
    """The values that each setting's globs gave."""
    values = defaultdict(list)
    for point in points:
        for value in point.varied:
            if value.globs:
                values[value.key, value.globs].append(value)
    return values


def _without_checkpoint(runs: Sequence[Run], key: str, globs: Sequence[str]) -> list[tuple[Run, str]]:
    """The stored points that these globs gave, and whose checkpoints are gone, each with its path."""
    lost = []
    for run in runs:
        argument = naming.defining_arguments(run.manifest.arguments).get(key)
        if argument and (path := deleted_match(assignment_of(key, argument.partition("=")[2]), globs)):
            lost.append((run, path))
    return lost


def _shortfall(run: Run, path: str) -> str | None:
    missing = progress_of(run, audit=False, quick=True).missing
    return (
        f"{path} is gone, so {run.directory} cannot get its {missing:,} missing samples." if missing else None
    )


def _remove_if_empty(run: Run) -> bool:
    """It would stand in every table and report, and keep the sweep from ever being complete."""
    progress = progress_of(run.in_full())
    if progress.done or progress.damaged or run.leases.live():
        return False
    run.directory.delete([FILE_NAME])  # First, so that nobody opens half a run.
    run.directory.parent.delete_tree(run.directory.name)
    return True
