"""Running the plain worker as Ray tasks. Ray places and restarts them, and they meet only in the run."""

import os
import secrets
import site
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from jobs.launchers.cluster import task_environment, task_invocation, tasks_with_work
from jobs.launchers.local import Launched, open_plans, run_here
from jobs.plan.config import RaySettings
from jobs.plan.drafts import draft_all
from jobs.plan.plan import Plan
from jobs.plan.points import Invocation
from jobs.plan.resume import Verdict, examine
from jobs.store import Store, progress_of
from jobs.store.base import unique_name
from jobs.store.directories import shared_work
from jobs.workers.messages import Failure
from jobs.workers.meter import Meter, QuietMeter
from jobs.workers.supervisor import Outcome, Supervisor, catching_signals
from pipelines.engines import computes_here
from pipelines.hardware import VISIBLE_DEVICES, built_platform
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

_STOP_SECONDS = 10.0
_TOKEN = secrets.token_hex(32)  # Ray reads it once in each process, however many clusters that starts.


class Interrupted(Exception):
    """A task's node told it to stop, as before a spot machine is taken away."""


@contextmanager
def connect(settings: RaySettings) -> Iterator["Cluster"]:
    if find_spec("ray") is None:
        raise SettingsError("launcher=ray needs Ray. In genbatch's checkout, run: pip install '.[ray]'")
    address = settings.address or os.environ.get("RAY_ADDRESS") or "local"
    restored = {"HOME": str(Path.home())} if address == "local" else {}
    with ExitStack() as stack:
        environment, options = {"RAY_USAGE_STATS_ENABLED": "0"}, dict[str, Any]()
        if address == "local":
            # Without this file in its home, Ray asks the clouds' metadata addresses, whatever it is told.
            home = stack.enter_context(tempfile.TemporaryDirectory())
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            environment |= {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
            # Listen on loopback alone, and take no task from the machine's other users.
            environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
            options = {
                "include_dashboard": False,
                "object_store_memory": 100 << 20,
                "_node_ip_address": "127.0.0.1",
            }
        with patch.dict(os.environ, environment):
            import ray

            if address == "local":  # If Ray was imported before, it has read that variable already.
                stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            if not ray.is_initialized():  # A notebook may have connected already.
                try:
                    ray.init(address, logging_level="ERROR", **options)
                except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                    raise SettingsError(f"ray.address={address} cannot be used: {error}") from None
                stack.callback(ray.shutdown)
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        yield Cluster(nodes, restored)


@dataclass(frozen=True)
class Cluster:
    nodes: dict[str, Any]
    environment: dict[str, str]  # For each task.

    @property
    def platform(self) -> str | None:
        """None without accelerators. Each task then detects what its node has."""
        kinds = {kind for node in self.nodes.values() for kind in node["Resources"]}
        return "npu" if "NPU" in kinds else built_platform() if "GPU" in kinds else None

    def run(self, invocation: Invocation, verdicts: Sequence[Verdict]) -> Launched:
        draft = verdicts[0].draft
        count = partial(tasks_with_work, verdicts)
        work = [verdict.task for verdict in verdicts]
        tasks, needs = self.place(work, draft.job.config.workers, count, draft.root, draft.job.data.path)
        environment = self.environment | task_environment(invocation.command, draft.attempt.id, tasks)
        call = partial(_work, task_invocation(invocation, draft.root), os.getcwd(), environment)
        sized = [replace(each, draft=replace(each.draft, workers=tasks)) for each in verdicts]
        return run_here(invocation, sized, partial(run_tasks, call, tasks, needs))

    def place(
        self, work: Sequence[Task], workers: str, useful: Callable[[int], int], root: Store, input: str | None
    ) -> tuple[int, dict[str, Any]]:
        """How many tasks to start, and what each needs. `useful` says how many of so many get any work."""
        on_gpus = [task for task in work if task.platform in VISIBLE_DEVICES and computes_here(task)]
        kind = "NPU" if work[0].platform == "npu" else "GPU"
        gpus = max((task.devices_needed for task in on_gpus), default=0)
        nodes = {name: node["Resources"] for name, node in self.nodes.items()}
        nodes = {name: has for name, has in nodes.items() if has.get("CPU") and has.get(kind, 0) >= gpus}
        if not nodes:
            raise SettingsError(
                f"No node of this Ray cluster has a CPU and {gpus} {kind}s, as each task needs."
            )
        room = sum(int(has[kind] // gpus if gpus else max(1, has["CPU"] // 4)) for has in nodes.values())
        tasks = useful(room if workers == "auto" else int(workers)) or 1
        self._require_shared(root, input, list(nodes))
        if gpus:  # Their share of any node's cores, or else the most cores with which all tasks fit.
            cpus = max(1, min(int(has["CPU"] * gpus // has[kind]) for has in nodes.values()))
        else:
            counts = [int(has["CPU"]) for has in nodes.values()]
            cpus = max(n for n in range(1, max(counts) + 1) if n == 1 or sum(c // n for c in counts) >= tasks)
        needs = {"num_cpus": cpus} | ({"resources": {kind: gpus}} if kind == "NPU" else {"num_gpus": gpus})
        return tasks, needs

    def _require_shared(self, root: Store, input: str | None, nodes: Sequence[str]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        folder, name = shared_work(root), f"probe-{unique_name()}"
        paths = [input] if input and os.path.exists(input) else []
        probe = ray.remote(num_cpus=0)(_probe)
        folder.make_folder()
        folder.put(name, b"")
        try:
            asked = [
                probe.options(scheduling_strategy=OnNode(n, soft=True)).remote(folder, name, paths)
                for n in nodes
            ]
            missing = ray.get(asked)
        except ray.exceptions.RayError as error:
            raise SettingsError(f"A Ray node cannot run genbatch, or cannot read {root}:\n{error}") from None
        finally:
            folder.delete([name])
        for node, place in zip(nodes, missing, strict=True):
            if place:
                setting = f"data.path={place}" if place in paths else f"output.dir={root}"
                raise _not_shared(self.nodes[node]["NodeManagerHostname"], setting)


def run_tasks(
    call: Callable[[], Outcome], tasks: int, needs: dict[str, Any], plans: Sequence[Plan], meter: Meter
) -> Outcome:
    import ray

    task = ray.remote(max_calls=1, max_retries=-1, retry_exceptions=[Interrupted], **needs)(_task)
    return _watch([task.remote(call) for _ in range(tasks)], plans, meter)


def _task(call: Callable[[], Outcome]) -> Outcome:
    if (outcome := call()).stop_signal:
        raise Interrupted  # Ray starts it again, unless it was cancelled.
    return outcome


def _not_shared(host: str, setting: str) -> SettingsError:
    return SettingsError(
        f"The Ray node {host} does not share {setting}.\n"
        "Use a shared file system, or object storage such as s3://BUCKET/FOLDER."
    )


def _probe(folder: Store, name: str, paths: Sequence[str]) -> str | None:
    """What this node cannot see."""
    return (
        str(folder) if folder.stat(name) is None else next((p for p in paths if not os.path.exists(p)), None)
    )


def _work(invocation: Invocation, directory: str, environment: dict[str, str]) -> Outcome:
    """It checks the job again, as a Slurm task does: this node may have its own copy of the model."""
    os.environ.update(environment)
    with suppress(OSError):
        os.chdir(directory)
    drafts = draft_all(invocation)
    draft, verdicts = drafts[0], [verdict for verdict in map(examine, drafts) if verdict.run]
    if not verdicts:  # The node has joined since the probe, and would fill a run that nobody sees.
        raise _not_shared(socket.gethostname(), f"output.dir={draft.root}")
    with closing(QuietMeter()) as meter:
        plans, _ = open_plans(invocation, verdicts)
        return Supervisor(plans, draft.job.config, draft.attempt.id, draft.root, meter).run()


def _watch(tasks: list[Any], plans: Sequence[Plan], meter: Meter) -> Outcome:
    """Progress is read from the runs, where a task that Ray has restarted counts nothing twice."""
    import ray

    outcome, began, is_finished = Outcome(), time.monotonic(), False
    before = [progress_of(plan.run, audit=False) for plan in plans]
    done, failed = sum(each.done for each in before), sum(each.failed for each in before)
    first, look_at = done, 0.0

    def look() -> bool:
        nonlocal done, failed
        now = [progress_of(plan.run, audit=False) for plan in plans]
        counts = max(done, sum(each.done for each in now)), max(failed, sum(each.failed for each in now))
        if counts != (done, failed):
            meter.describe("generating", "")
            meter.advance(counts[0] - done, counts[1] - failed)
        done, failed = counts
        outcome.generated, outcome.seconds = done - first, time.monotonic() - began
        if not outcome.generated:
            outcome.starting_seconds = outcome.seconds
        return all(each.is_finished for each in now)

    with catching_signals(outcome):
        try:
            while tasks and not is_finished and not outcome.stop_signal:
                ended, tasks = ray.wait(tasks, num_returns=len(tasks), timeout=0.2)
                for task in ended:
                    _add(outcome, task, plans)
                if (started := time.monotonic()) > look_at:
                    is_finished = look()
                    # A large run takes longer to read, and is read less often.
                    look_at = time.monotonic() + max(0.5, 20 * (time.monotonic() - started))
                meter.refresh()
        finally:
            for task in tasks:
                ray.cancel(task)  # A running task takes this as Ctrl-C, and saves its rows.
            if tasks:
                ray.wait(tasks, num_returns=len(tasks), timeout=_STOP_SECONDS)
    look()
    return outcome


def _add(outcome: Outcome, task: Any, plans: Sequence[Plan]) -> None:
    import ray

    try:
        theirs: Outcome = ray.get(task)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        message, code = (str(cause), 2) if isinstance(cause, SettingsError) else (str(error), 1)
        theirs = Outcome({plan.run.directory: Failure(plan.run.directory, message, code) for plan in plans})
    outcome.failures = theirs.failures | outcome.failures
    outcome.handed_over |= theirs.handed_over
    outcome.thoughts += theirs.thoughts
