"""Having runs of scores filled: in this process, by local workers, on Ray or by a Slurm array."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from jobs.evaluation.scoring.scorer import ScoreOptions, Scorer
from jobs.evaluation.scoring.settings import LAUNCHING, point_of
from jobs.launchers.cluster import for_one_worker, task_environment
from jobs.plan.config import Config
from jobs.store import Store
from jobs.store.base import unique_name
from jobs.store.directories import log_folder
from jobs.workers.in_process import fill_in_process
from jobs.workers.meter import Meter, QuietMeter
from jobs.workers.placement import Attempt, cluster_tasks
from jobs.workers.scoring import ScoringPlan
from jobs.workers.supervisor import Outcome, Supervisor
from pipelines.engines.downloads import fetch
from pipelines.engines.pins import HubUnreachable
from prompt_utils.errors import SettingsError

if TYPE_CHECKING:
    from jobs.launchers.ray import Cluster
    from jobs.launchers.slurm_site import Site


class ScorerFailed(RuntimeError):
    """A scorer's worker died, and the message says where its log is."""


class LeftToOthers(Exception):
    """Other tasks will finish the scores, so this command has no table to give. That is no failure."""


@dataclass(frozen=True)
class Launcher:
    config: Config | None  # None if no setting was given.
    options: ScoreOptions  # With the platform of the nodes that will do the work.
    site: "Site | None" = None
    cluster: "Cluster | None" = None

    def fill(self, scorer: Scorer, plans: Sequence[ScoringPlan], root: Store) -> None:
        """The workers' logs go under `root`."""
        config = self.config
        is_plain = config is None or (config.workers, config.launcher) == ("1", "local")
        is_array_task = config is not None and config.slurm.requeue
        if plans := [plan for plan in plans if plan.wanted]:
            total = sum(plan.unscored for plan in plans) if cluster_tasks() == 1 else None
            with closing(Meter(total, 0)) as meter:
                if is_plain and not (is_array_task or scorer.job or scorer.needs_worker):
                    fill_in_process(plans, partial(_advance, meter))
                elif scorer.is_reusable:
                    self._fill_with_workers(plans, root, Attempt.current(), meter)
                else:
                    raise SettingsError(
                        f"Workers cannot run {scorer.name}, which is only in this process's memory. "
                        "Give the dotted name of a function whose file was saved before this process began."
                    )
        if config and is_array_task and not config.wait:
            raise LeftToOthers

    def _fill_with_workers(
        self, plans: list[ScoringPlan], root: Store, attempt: Attempt, meter: Meter
    ) -> None:
        config = self.config or point_of(self.options).config
        plans = [replace(plan, task=replace(plan.task, platform=config.platform["name"])) for plan in plans]
        chunks = sum(len(plan.wanted) for plan in plans)
        if self.site:
            self._submit(config, self.site, plans, root, chunks)
            raise LeftToOthers
        # The table needs every score, also those that another command is working on.
        config = replace(config, wait=config.wait or not config.slurm.requeue)
        if self.cluster:
            from jobs.launchers.ray import run_tasks

            tasks, needs = self.cluster.place(
                [plans[0].task], config.workers, partial(min, chunks), root, None
            )
            environment = self.cluster.environment | task_environment(
                plans[0].run.manifest.command, attempt.id, tasks
            )
            call = partial(
                _work, plans, replace(config, workers="1"), attempt.id, root, os.getcwd(), environment
            )
            outcome = run_tasks(call, tasks, needs, plans, meter)
        else:
            outcome = Supervisor(plans, config, attempt.id, root, meter).run()
        _raise_for(outcome, config)

    def _submit(
        self, config: Config, site: "Site", plans: list[ScoringPlan], root: Store, chunks: int
    ) -> None:
        from jobs.launchers import slurm

        if not self.options.flags:
            raise SettingsError("launcher=slurm leaves no scores to return. Use `genbatch score`.")
        tasks, task = min(slurm.task_count(config), chunks), plans[0].task
        gpus = slurm.gpus_per_task(config.slurm, [task], site)
        with suppress(HubUnreachable):  # The tasks may be able to.
            for name in fetch(task):
                print(f"In the cache: {name}")
        arguments = [*self.options.flags, *for_one_worker(self.options.overrides)]
        environment = task_environment(plans[0].run.manifest.command, unique_name(), tasks)
        cancel = slurm.submit_array(
            config.slurm, slurm.Array("score", arguments, environment, root, tasks, gpus), site
        )
        print(f"The last job prints the table into its log, in {log_folder(root)}.")
        print(f"Cancel it: {cancel}")


@contextmanager
def launcher_for(options: ScoreOptions) -> Iterator[Launcher]:
    own = [each for each in options.overrides if each.lstrip("+").startswith(LAUNCHING)]
    settings = replace(options, model=None, overrides=own)

    def on(platform: str | None) -> tuple[Config, ScoreOptions]:
        """A platform that the user typed comes later, and wins."""
        named = [f"platform={platform}"] if platform else []
        return point_of(settings, named).config, replace(options, overrides=[*named, *options.overrides])

    config = point_of(settings).config if own else None
    if config and config.launcher == "slurm":
        from jobs.launchers import slurm, slurm_setup, slurm_site

        site = slurm_site.Site.ask(config.slurm)
        with slurm_setup.hub_environment(config.slurm.setup or ()):
            yield Launcher(*on(slurm.nodes_platform(config.slurm, site)), site=site)
    elif config and config.launcher == "ray":
        from jobs.launchers import ray

        with ray.connect(config.ray) as cluster:
            yield Launcher(*on(cluster.platform), cluster=cluster)
    else:
        yield Launcher(config, options)


def _advance(meter: Meter, done: int, failed: int) -> None:
    meter.describe("generating", "")
    meter.advance(done, failed)
    meter.refresh()


def _work(
    plans: list[ScoringPlan],
    config: Config,
    attempt: str,
    root: Store,
    directory: str,
    environment: dict[str, str],
) -> Outcome:
    """A Ray task."""
    os.environ.update(environment)
    with suppress(OSError):
        os.chdir(directory)
    with closing(QuietMeter()) as meter:
        return Supervisor(plans, config, attempt, root, meter).run()


def _raise_for(outcome: Outcome, config: Config) -> None:
    if outcome.stop_signal:
        if config.slurm.requeue:
            from jobs.launchers.slurm import requeue_if_due

            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Requeueing sends one.
            requeue_if_due(outcome.stop_signal, outcome.generated > 0)
        raise KeyboardInterrupt
    for failure in outcome.failures.values():
        raise (SettingsError if failure.exit_code == 2 else ScorerFailed)(failure.message)
