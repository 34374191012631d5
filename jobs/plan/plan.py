"""A plan: all that a worker needs to fill one run."""

from dataclasses import dataclass, replace
from pathlib import Path

from jobs.store import Run
from pipelines.settings import Task
from pipelines.topology import Step, steps_of


@dataclass(frozen=True)
class Plan:
    run: Run  # Seen through this command's rows and samples.
    task: Task
    thoughts: "Plan | None" = None  # A run that stands in for the AR stage, shared between sweep points.
    is_shared: bool = False  # Whether this is such a run.

    @property
    def target(self) -> tuple[Path, int, int]:
        return self.run.directory, self.run.manifest.rows, self.run.manifest.samples

    @property
    def steps(self) -> list[Step]:
        return steps_of(replace(self.task, ar=None) if self.thoughts else self.task)
