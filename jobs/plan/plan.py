"""A plan: all that a worker needs to fill one run."""

from dataclasses import dataclass, replace

from jobs.plan.code import Code, code_changes, code_of, forget_code
from jobs.plan.weights import weight_stamps
from jobs.reader.layout import Input
from jobs.store import Run, Store
from jobs.store.manifest import fingerprint_of
from pipelines.settings import Task
from pipelines.topology import Step, steps_of
from prompt_utils.errors import SettingsError


@dataclass(frozen=True, eq=False)
class Plan:
    run: Run  # Seen through this command's rows and samples.
    task: Task
    input: Input
    code: Code
    thoughts: "Plan | None" = None  # A run that stands in for the AR stage, shared between sweep points.
    is_shared: bool = False  # Whether this is such a run.

    @property
    def target(self) -> tuple[Store, int, int]:
        return self.run.directory, self.run.manifest.rows, self.run.manifest.samples

    @property
    def steps(self) -> list[Step]:
        return steps_of(replace(self.task, ar=None) if self.thoughts else self.task)

    @property
    def code_hash(self) -> str:
        return fingerprint_of(self.code)[:8]

    def require_same_model(self) -> None:
        """A worker may load days after the command checked: for a later point, or after a crash."""
        forget_code()
        checked = {key: stamp for key, (stamp, _) in self.run.manifest.weights.items()}
        stamps = weight_stamps(self.task)
        changed = [
            f"  {key}" + " was deleted" * (key not in stamps)
            for key in sorted(stamps.keys() | checked)
            if stamps.get(key) != checked.get(key)
        ]
        if changes := changed + code_changes(self.code, code_of(self.task)):
            lines = ["The model or its code has changed since this job started:", *changes[:8]]
            raise SettingsError("\n".join([*lines, "The same command checks whether the run can go on."]))
