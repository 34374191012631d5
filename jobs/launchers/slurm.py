"""Submitting the plain command as a Slurm array, and requeueing a task that runs out of time."""

import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jobs import ROOT
from jobs.cli import program
from jobs.launchers.cluster import on_platform, task_environment, task_invocation, tasks_with_work
from jobs.launchers.slurm_site import Site, SlurmError, run_slurm, user_asks_for
from jobs.plan.config import Config, SlurmSettings
from jobs.plan.points import Invocation
from jobs.plan.prefetch import uses_hub
from jobs.plan.resume import Verdict
from jobs.store import Store
from jobs.store.base import unique_name
from jobs.store.directories import log_folder
from pipelines.engines import computes_here
from pipelines.engines.pins import unreachable_models
from pipelines.hardware import built_platform
from pipelines.settings import Task
from prompt_utils.errors import SettingsError
from prompt_utils.redaction import redact, scrub, secrets_in

_WARNING_SECONDS = 60  # Slurm may send the signal up to a minute earlier still.


class Array(NamedTuple):
    """Tasks that all run the same command of `jobs`."""

    command: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    root: Store  # Which gets their logs.
    tasks: int
    gpus: int  # For each.


def nodes_platform(settings: SlurmSettings, site: Site) -> str | None:
    """None if the job asks for no GPU. Each task then detects what its node has."""
    wants_gpus = site.has_gpus if settings.gpus is None else settings.gpus
    return built_platform() if wants_gpus or user_asks_for("gpus", settings) else None


def submit_job(invocation: Invocation, verdicts: Sequence[Verdict], site: Site) -> None:
    config, root = verdicts[0].draft.job.config, verdicts[0].draft.root
    wanted, gpus = task_count(config), gpus_per_task(config.slurm, [each.task for each in verdicts], site)
    unreachable = [name for verdict in verdicts for name in unreachable_models(verdict.task)]
    if not (tasks := tasks_with_work(verdicts, wanted)):
        print(f"{root} is finished. Nothing was submitted.")
        return
    # Someone may submit a dry run's script, and `jobs.status` must then not advise another dry run.
    real = [override for override in invocation.overrides if not override.lstrip("+").startswith("dry_run=")]
    invocation = replace(invocation, overrides=real)
    environment = task_environment(invocation.command, unique_name(), tasks)
    array = Array("generate", task_invocation(invocation, root).arguments, environment, root, tasks, gpus)
    if config.dry_run:
        script = batch_script(config.slurm, array, site.fair_share(gpus, config.slurm))
        print(f"\nThe script, for an array of {tasks} and one last task that waits for it:")
        print(redact(scrub(script, secrets_in([asdict(each.draft.job.config) for each in verdicts]))))
        return
    if any(uses_hub(verdict.task, verdict.input) for verdict in verdicts):
        _download(
            on_platform(task_invocation(invocation, root), verdicts[0].task.platform), bool(unreachable)
        )
    cancel = submit_array(config.slurm, array, site)
    print(f"Watch it:  {program('status')} {shlex.quote(str(root))}")
    print(f"Cancel it: {cancel}")


def task_count(config: Config) -> int:
    if config.workers == "auto":
        raise SettingsError("launcher=slurm needs a number of tasks, as in workers=16.")
    return int(config.workers)


def submit_array(settings: SlurmSettings, array: Array, site: Site) -> str:
    """Returns the command that cancels it."""
    share, logs = site.fair_share(array.gpus, settings), log_folder(array.root)
    queue = partial(submit, workers=array.tasks, limit=site.array_limit, throttle=settings.throttle)
    try:
        *arrays, last = queue(batch_script(settings, array, share), logs)
        if asked := " ".join(f"--{name}={value}" for name, value in share.items()):
            print(f"Each task asks for its GPUs' share of a node: {asked}. See slurm.cpus and slurm.memory.")
    except SlurmError as refusal:
        if not share:
            raise
        # Some sites hand out cores and memory by rules of their own, and refuse a job that asks.
        *arrays, last = queue(batch_script(settings, array, {}), logs)
        print(f"warning: the site's own cores and memory apply, since {refusal}", file=sys.stderr)
    print(f"Submitted job {', '.join(arrays)} ({array.tasks} tasks), and job {last} to finish after it.")
    return f"scancel {last} {' '.join(arrays)}"


def gpus_per_task(settings: SlurmSettings, tasks: Sequence[Task], site: Site) -> int:
    on_gpus = [task for task in tasks if task.platform != "cpu" and computes_here(task) and site.has_gpus]
    needed = max((task.devices_needed for task in on_gpus), default=0)
    # A deploy file places the stages itself, and a flag may ask for the GPUs in another way.
    is_need_known = not any(task.deploy_config for task in tasks) and not user_asks_for("gpus", settings)
    if (asked := settings.gpus) is not None and asked < needed and is_need_known:
        raise SettingsError(
            f"slurm.gpus={asked} is too few: each task needs {needed}. "
            "Unset it, or shorten ar.devices and dit.devices."
        )
    return needed if asked is None else asked


def _download(invocation: Invocation, is_hub_away: bool) -> None:
    """In a process of its own, since it imports the engines' libraries."""
    sys.stdout.flush()
    code = subprocess.run(
        ["bash"], input=f"exec {_command('download', invocation.arguments)}", text=True
    ).returncode
    if code < 0 or code > 128:
        raise KeyboardInterrupt
    if code and not is_hub_away:
        raise (SettingsError if code == 2 else OSError)("The download failed, so nothing was submitted.")
    if code:
        print("warning: this node cannot reach the hub, so the tasks will have to.", file=sys.stderr)


def _quote(word: str) -> str:
    # sbatch refuses a script with a carriage return in it.
    return shlex.quote(word).replace("\r", "'$'\\r''")


def _command(name: str, arguments: Sequence[str]) -> str:
    # -P keeps a user's own `jobs` folder from shadowing ours.
    python = [sys.executable] if Path.cwd() == ROOT else [sys.executable, "-P"]
    return " ".join(map(_quote, [*python, "-m", f"jobs.{name}", *arguments]))


def batch_script(settings: SlurmSettings, array: Array, share: Mapping[str, str]) -> str:
    """The script of every task. Arguments given to it are further overrides."""
    if "\\" in str(array.root):
        raise SettingsError(
            f"Slurm cannot write logs under {array.root}. Choose an output.dir without a backslash."
        )
    options = {
        "job-name": "genbatch",
        "partition": settings.partition,
        "account": settings.account,
        "cpus-per-task": settings.cpus,
        "mem": settings.memory,
        "gres": f"gpu:{array.gpus}" if array.gpus and not user_asks_for("gpus", settings) else None,
        **share,
        "time": settings.time,
        "signal": f"B:USR1@{_WARNING_SECONDS}",
        "open-mode": "append",
    }
    flags = [f"--{name}={shlex.quote(str(value))}" for name, value in options.items() if value is not None]
    flags += ["--requeue", *(settings.flags or ())]
    if bad := [flag for flag in flags if not flag.isprintable() or not flag.startswith("-")]:
        raise SettingsError(f"{bad[0]!r} is not an sbatch option. Write one line, such as --qos=high.")
    command = _command(array.command, [*array.arguments, "slurm.requeue=true"])
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {flag}" for flag in flags),
            "set -e",
            f"cd {_quote(str(Path.cwd()))}",
            # That was for the download. A compute node may have no way out.
            *["unset HF_HUB_OFFLINE"] * (os.getenv("HF_HUB_OFFLINE") == "0"),
            *(settings.setup or ()),
            f"export {' '.join(f'{name}={_quote(value)}' for name, value in array.environment.items())}",
            f'exec {command} "$@"\n',  # Signals reach Python only through exec.
        ]
    )


def submit(script: str, logs: Path, workers: int, limit: int, throttle: int | None) -> list[str]:
    """Job ids: the arrays that the cluster's limit calls for, then the task that finishes the job."""
    sizes = [min(limit, workers - start) for start in range(0, workers, limit)][:throttle]
    is_first = not logs.exists()  # Otherwise queued tasks may be counting on the folder.
    logs.mkdir(parents=True, exist_ok=True)
    jobs: list[str] = []

    def sbatch(log: str, *arguments: str) -> None:
        output = f"--output={str(logs).replace('%', '%%')}/{log}"
        answer = run_slurm("sbatch", "--parsable", output, *arguments, script=script)
        jobs.append(answer.split()[-1].partition(";")[0])

    try:
        for index, size in enumerate(sizes):
            share = f"%{(throttle + index) // len(sizes)}" if throttle else ""
            sbatch("slurm-%A_%a.log", f"--array=0-{size - 1}{share}")
        # afterok would never fire after one failed task.
        sbatch("slurm-%j-last.log", f"--dependency=afterany:{':'.join(jobs)}", "/dev/stdin", "wait=true")
    except SlurmError:
        if jobs:
            run_slurm("scancel", *jobs)
        if is_first:
            with suppress(OSError):
                logs.rmdir()  # `jobs.status` takes it to mean that the job is in the queue.
        raise
    return jobs


def requeue_if_due(stop_signal: int, made_progress: bool) -> bool:
    """Requeue at the time limit's warning or on preemption, unless Slurm has. Never after `scancel`."""
    job, restarts = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if job is None:
        return False
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"  # The bare id can mean the whole array.
    state = run_slurm("scontrol", "--oneliner", "show", "job", job)
    is_preempted = re.search(r"\bPreemptTime=\d", state)
    # A task that gets nowhere within its time limit would otherwise come back for ever.
    is_warned = (
        stop_signal == signal.SIGUSR1 and "JobState=RUNNING" in state and (made_progress or not restarts)
    )
    if not (is_preempted or is_warned) or f" Restarts={restarts} " not in state:
        return False
    run_slurm("scontrol", "requeue", job)
    return True
