"""Carrying out a command line: preview it, submit it to Slurm, or run it on Ray or here."""

import sys
from collections.abc import Sequence

from jobs.launchers.cluster import on_platform
from jobs.launchers.local import Launched, run_here
from jobs.plan.drafts import draft_all
from jobs.plan.points import Invocation, Point, expand
from jobs.plan.resume import Verdict, examine
from jobs.plan.sweeps import deleted_checkpoint, passed_over, remove_lost_points, sweep_root
from prompt_utils.errors import SettingsError


def launch(invocation: Invocation) -> Launched:
    while True:
        points = expand(invocation)
        if not points[0].config.dry_run:
            remove_lost_points(points)
        for line in passed_over(points):
            print(line, file=sys.stderr)
        if not any(point.is_ready for point in points):
            print("No checkpoint is ready, so there is nothing to run.")
            return Launched(sweep_root(points))
        try:
            return _launch(invocation, points)
        except (SettingsError, FileNotFoundError):
            # Hashing large checkpoints takes minutes, in which their trainer may delete the oldest.
            if not any(deleted_checkpoint(point) for point in points if point.is_ready):
                raise


def _launch(invocation: Invocation, points: Sequence[Point]) -> Launched:
    config = points[0].config
    if config.launcher == "slurm":
        from jobs.launchers import slurm, slurm_setup, slurm_site

        site = slurm_site.Site.ask(config.slurm)
        with slurm_setup.hub_environment(config.slurm.setup or ()):
            invocation, verdicts = _check(invocation, points, slurm.nodes_platform(config.slurm, site))
            slurm.submit_job(invocation, verdicts, site)
    elif config.launcher == "ray" and (config.ray.address or not config.dry_run):
        from jobs.launchers import ray

        with ray.connect(config.ray) as cluster:
            invocation, verdicts = _check(invocation, points, cluster.platform)
            if not config.dry_run:
                return cluster.run(invocation, verdicts)
    else:
        invocation, verdicts = _check(invocation, points)
        if not config.dry_run:
            return run_here(invocation, verdicts)
    return Launched(verdicts[0].draft.root)


def _check(
    invocation: Invocation, points: Sequence[Point], platform: str | None = None
) -> tuple[Invocation, list[Verdict]]:
    """Every point is checked, for the nodes that will run it, before anything is written."""
    if platform and points[0].typed("platform") is None:
        invocation = on_platform(invocation, platform)
        points = expand(invocation)
    verdicts = [examine(draft) for draft in draft_all(invocation, points)]
    if points[0].config.dry_run:
        from jobs.launchers.dry_run import preview

        for line in preview(verdicts):
            print(line)
    return invocation, verdicts
