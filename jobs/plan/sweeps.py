"""A sweep's folder over time: where it is, where each point goes, and which points cannot run today."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jobs.plan import naming
from jobs.plan.fingerprint import FOUND_COLUMNS
from jobs.plan.globs import deleted_match
from jobs.plan.overrides import assignment_of
from jobs.plan.points import Point
from jobs.store import Run, Store, open_store, progress_of
from jobs.store.directories import is_marked_failed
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


def require_still_there(point: Point) -> None:
    """A name that is no path would be looked up on the hub."""
    for value in point.assignments:
        if path := deleted_match(value, value.globs):
            raise SettingsError(
                f"{path} was deleted before its turn came. The same command goes on without it."
            )


def passed_over(points: Sequence[Point]) -> Iterator[str]:
    """Says which checkpoints are left out. Raises SettingsError for a glob that has never had a whole one."""
    values = {value.argument: value for point in points for value in point.varied if value.globs}.values()
    runs = runs_under(sweep_root(points)) if values else []
    for key, globs in dict.fromkeys((value.key, value.globs) for value in values):
        own = [value for value in values if (value.key, value.globs) == (key, globs)]
        flaws = list(dict.fromkeys(value.not_ready for value in own if value.not_ready))
        deleted = [(run, path) for run in runs if (path := _deleted_checkpoint(run, key, globs))]
        if all(value.not_ready for value in own) and not deleted:
            lines = [f"{key}={','.join(globs)} gives no whole checkpoint:", *flaws[:_LISTED]]
            raise SettingsError("\n  ".join(lines))
        yield from (f"Left for next time: {flaw}" for flaw in flaws[:_LISTED])
        if len(flaws) > _LISTED:
            yield f"Left for next time: {len(flaws) - _LISTED:,} more"
        for run, path in deleted:
            if missing := progress_of(run, audit=False, quick=True).missing:
                yield f"{path} is gone, so {run.directory} cannot get its {missing:,} missing samples."


def _deleted_checkpoint(run: Run, key: str, globs: Sequence[str]) -> str | None:
    argument = naming.defining_arguments(run.manifest.arguments).get(key)
    return argument and deleted_match(assignment_of(key, argument.partition("=")[2]), globs)
