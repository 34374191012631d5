"""Carrying out a command line: preview it, submit it to Slurm, or run it here."""

from jobs.launchers.local import Launched, run_here
from jobs.plan.drafts import draft_all
from jobs.plan.points import Invocation
from jobs.plan.resume import examine


def launch(invocation: Invocation) -> Launched:
    # Every point is checked before anything is written.
    verdicts = [examine(draft) for draft in draft_all(invocation)]
    config, root = verdicts[0].draft.job.config, verdicts[0].draft.root
    if config.dry_run:
        from jobs.launchers.dry_run import preview

        for line in preview(verdicts):
            print(line)
    if config.launcher == "slurm":
        from jobs.launchers.slurm import submit_job

        submit_job(invocation, verdicts)
    elif not config.dry_run:
        return run_here(invocation, verdicts)
    return Launched(root)
