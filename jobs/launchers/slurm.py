"""Submitting the plain command as a Slurm array, and requeueing a task that runs out of time."""

import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jobs import ROOT
from jobs.cli import program
from jobs.plan.config import SlurmSettings
from jobs.plan.points import COMMAND_VARIABLE, Invocation
from jobs.plan.resume import Verdict
from jobs.store import Store
from jobs.store.base import unique_name
from jobs.store.directories import log_folder
from jobs.workers.placement import ATTEMPT_VARIABLE
from pipelines.engines.pins import unreachable_models
from prompt_utils.errors import SettingsError
from prompt_utils.redaction import redact

_WARNING_SECONDS = 60  # Slurm may send the signal up to a minute earlier still.


class SlurmError(OSError):
    """A Slurm command is missing, or has refused."""


def submit_job(invocation: Invocation, verdicts: Sequence[Verdict]) -> None:
    jobs, root = [verdict.draft.job for verdict in verdicts], verdicts[0].draft.root
    config = jobs[0].config
    if config.workers == "auto":
        raise SettingsError("launcher=slurm needs a number of tasks, as in workers=16.")
    for verdict in verdicts:
        unreachable_models(verdict.task)
    gpus = config.slurm.gpus
    if gpus is None and jobs[0].point.typed("platform") != "cpu" and _cluster_has_gpus():
        gpus = max(job.task.devices_needed for job in jobs)
    # Someone may submit a dry run's script, and `jobs.status` must then not advise another dry run.
    real = [override for override in invocation.overrides if not override.lstrip("+").startswith("dry_run=")]
    script = batch_script(config.slurm, gpus or 0, replace(invocation, overrides=real), root)
    if config.dry_run:
        print(f"\nThe script, for an array of {config.workers} and one last task that waits for it:")
        print(redact(script))
        return
    logs = log_folder(root)
    is_first = not logs.exists()  # Otherwise queued tasks may be counting on the folder.
    try:
        *arrays, last = submit(script, int(config.workers), config.slurm.throttle, logs)
    except SlurmError:
        if is_first:
            with suppress(OSError):
                logs.rmdir()  # `jobs.status` takes it to mean that the job is in the queue.
        raise
    print(f"Submitted job {', '.join(arrays)} ({config.workers} tasks), and job {last} to finish after it.")
    print(f"Watch it:  {program('status')} {shlex.quote(str(root))}")
    print(f"Cancel it: scancel {last} {' '.join(arrays)}")


def _run(*command: str, script: str | None = None) -> str:
    try:
        done = subprocess.run(command, input=script, capture_output=True, text=True)
    except FileNotFoundError:
        raise SlurmError(
            f"{command[0]} was not found. launcher=slurm needs a node that can submit jobs."
        ) from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _quote(word: str) -> str:
    # sbatch refuses a script with a carriage return in it.
    return shlex.quote(word).replace("\r", "'$'\\r''")


def batch_script(settings: SlurmSettings, gpus: int, invocation: Invocation, root: Store) -> str:
    """The script of every task. Arguments given to it are further overrides."""
    if "\\" in str(root):
        raise SettingsError(
            f"Slurm cannot write logs under {root}. Choose an output.dir without a backslash."
        )
    options = {
        "job-name": "genbatch",
        "partition": settings.partition,
        "account": settings.account,
        "gres": f"gpu:{gpus}" if gpus else None,
        "cpus-per-task": settings.cpus,
        "mem": settings.memory,
        "time": settings.time,
        "signal": f"B:USR1@{_WARNING_SECONDS}",
        "open-mode": "append",
    }
    flags = [f"--{name}={shlex.quote(str(value))}" for name, value in options.items() if value is not None]
    flags += ["--requeue", *(settings.flags or ())]
    if bad := [flag for flag in flags if not flag.isprintable() or not flag.startswith("-")]:
        raise SettingsError(f"{bad[0]!r} is not an sbatch option. Write one line, such as --qos=high.")
    # -P keeps a user's own `jobs` folder from shadowing ours.
    python = [sys.executable] if Path.cwd() == ROOT else [sys.executable, "-P"]
    own = [
        "launcher=local",
        "workers=1",
        "dry_run=false",
        "slurm.requeue=true",
        f"output.dir={_hydra_quote(root)}",
    ]
    replaced = ("launcher=", "workers=", "dry_run=", "slurm.", "output.dir=")
    kept = [argument for argument in invocation.arguments if not argument.lstrip("+").startswith(replaced)]
    command = " ".join(map(_quote, [*python, "-m", "jobs.generate", *kept, *own]))
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {flag}" for flag in flags),
            "set -e",
            f"cd {_quote(str(Path.cwd()))}",
            *(settings.setup or ()),
            f"export {ATTEMPT_VARIABLE}={unique_name()} {COMMAND_VARIABLE}={_quote(invocation.command)}",
            f'exec {command} "$@"\n',  # Signals reach Python only through exec.
        ]
    )


def _hydra_quote(path: Store) -> str:
    return "'" + str(path).replace("'", "\\'").replace("${", "\\${") + "'"


def _ask(*command: str) -> str:
    """Empty where the cluster does not tell, as in a dry run on a laptop."""
    try:
        return _run(*command)
    except SlurmError:
        return ""


def _cluster_has_gpus() -> bool:
    return "gpu" in (_ask("sinfo", "--noheader", "--format=%G") or "gpu")


def _array_limit() -> int:
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", _ask("scontrol", "show", "config"))
    return max(1, min(map(int, limits), default=1000))


def submit(script: str, workers: int, throttle: int | None, logs: Path) -> list[str]:
    """Job ids: the arrays that the cluster's limit calls for, then the task that finishes the job."""
    limit = _array_limit()
    sizes = [min(limit, workers - start) for start in range(0, workers, limit)][:throttle]
    logs.mkdir(parents=True, exist_ok=True)
    jobs: list[str] = []

    def sbatch(log: str, *arguments: str) -> None:
        output = f"--output={str(logs).replace('%', '%%')}/{log}"
        answer = _run("sbatch", "--parsable", output, *arguments, script=script)
        jobs.append(answer.split()[-1].partition(";")[0])

    try:
        for index, size in enumerate(sizes):
            share = f"%{(throttle + index) // len(sizes)}" if throttle else ""
            sbatch("slurm-%A_%a.log", f"--array=0-{size - 1}{share}")
        # afterok would never fire after one failed task.
        sbatch("slurm-%j-last.log", f"--dependency=afterany:{':'.join(jobs)}", "/dev/stdin", "wait=true")
    except SlurmError:
        if jobs:
            _run("scancel", *jobs)
        raise
    return jobs


def requeue_if_due(stop_signal: int, made_progress: bool) -> bool:
    """Requeue at the time limit's warning or on preemption, unless Slurm has. Never after `scancel`."""
    job, restarts = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if job is None:
        return False
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"  # The bare id can mean the whole array.
    state = _run("scontrol", "--oneliner", "show", "job", job)
    is_preempted = re.search(r"\bPreemptTime=\d", state)
    # A task that gets nowhere within its time limit would otherwise come back for ever.
    is_warned = (
        stop_signal == signal.SIGUSR1 and "JobState=RUNNING" in state and (made_progress or not restarts)
    )
    if not (is_preempted or is_warned) or f" Restarts={restarts} " not in state:
        return False
    _run("scontrol", "requeue", job)
    return True
