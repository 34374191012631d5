"""Carrying out a command line: preview it, submit it to Slurm, or run it on Ray or here."""

from collections.abc import Sequence

from jobs.launchers.cluster import on_platform
from jobs.launchers.local import Launched, run_here
from jobs.plan.drafts import draft_all
from jobs.plan.points import Invocation, Point, expand
from jobs.plan.resume import Verdict, examine


def launch(invocation: Invocation) -> Launched:
    points = expand(invocation)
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
