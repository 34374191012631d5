"""What a Slurm cluster has, and how much of a node one task should ask for."""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

from jobs.plan.config import SlurmSettings

# sbatch's options, and the variables that stand for them, by what they ask for.
_OPTIONS = {
    "gpus": (r"(--gres[= ].*gpu|--gpus|-G)", ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK")),
    "cpus": (r"(--cpus-per-|-c|--exclusive$)", ("SBATCH_CPUS_PER_GPU",)),
    "memory": (r"--mem(-per-\w+)?[= ]", ("SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_MEM_PER_NODE")),
}


class SlurmError(OSError):
    """A Slurm command is missing, or has refused."""


def run_slurm(*command: str, script: str | None = None) -> str:
    try:
        done = subprocess.run(command, input=script, capture_output=True, text=True)
    except FileNotFoundError:
        raise SlurmError(
            f"{command[0]} was not found. launcher=slurm needs a node that can submit jobs."
        ) from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _show(what: str) -> list[str]:
    """Empty where the cluster does not tell, as in a dry run on a laptop."""
    try:
        return run_slurm("scontrol", "--oneliner", "show", what).splitlines()
    except SlurmError:
        return []


def _value(line: str, name: str) -> str:
    found = re.search(rf"\b{name}\s*=\s*(\S+)", line)
    return found[1] if found else ""


def _numbers(lines: Iterable[str], name: str) -> list[int]:
    """Leaves out UNLIMITED, and the 0 that means the same."""
    return [int(number) for line in lines for number in re.findall(rf"\b{name}\s*=\s*([1-9]\d*)", line)]


def user_asks_for(resource: str, settings: SlurmSettings) -> bool:
    """In `slurm.flags` or sbatch's environment. Our option for it would clash with theirs."""
    pattern, variables = _OPTIONS[resource]
    return any(re.match(pattern, flag) for flag in settings.flags or ()) or any(map(os.getenv, variables))


@dataclass(frozen=True)
class Node:
    gpus: int
    cpus: int
    megabytes: int
    partitions: frozenset[str]

    @classmethod
    def parse(cls, line: str) -> "Node":
        # As in gpu:a100:4(S:0-1),gpu:v100:2,shard:8
        gres = re.sub(r"\(.*?\)", "", _value(line, "Gres")).split(",")
        counts = [name.rpartition(":")[2] for name in gres if name.partition(":")[0] == "gpu"]
        return cls(
            sum(int(count) if count.isdecimal() else 1 for count in counts),
            int(_value(line, "CPUEfctv") or _value(line, "CPUTot") or 1),
            sum(_numbers([line], "RealMemory")) - sum(_numbers([line], "MemSpecLimit")),
            frozenset(_value(line, "Partitions").split(",")),
        )


@dataclass(frozen=True)
class Site:
    nodes: list[Node]  # Those that the job may run on.
    rules: list[str]  # The cluster's settings, and those of these nodes' partitions.

    @classmethod
    def ask(cls, settings: SlurmSettings) -> "Site":
        nodes = [Node.parse(line) for line in _show("node") if line.startswith("NodeName=")]
        partitions = {_value(line, "PartitionName"): line for line in _show("partition")}
        flagged = re.findall(r"(?m)^(?:--partition[= ]|-p ?)(\S+)", "\n".join(settings.flags or ()))
        named = os.getenv("SBATCH_PARTITION") or (flagged[-1] if flagged else settings.partition)
        if named:
            chosen = set(named.split(","))
        else:
            # Where the default partition has no GPUs, a site sends GPU jobs to one that has.
            default = {name for name, line in partitions.items() if _value(line, "Default") == "YES"}
            with_gpus = {name for node in nodes if node.gpus for name in node.partitions}
            chosen = (default & with_gpus) or with_gpus or default
        rules = [*_show("config"), *(line for name, line in partitions.items() if name in chosen)]
        return cls([node for node in nodes if node.partitions & chosen], rules)

    @property
    def has_gpus(self) -> bool:
        """Assumed where the cluster does not tell."""
        return not self.nodes or any(node.gpus for node in self.nodes)

    @property
    def array_limit(self) -> int:
        return min(_numbers(self.rules, "(?:MaxArraySize|max_array_tasks)"), default=1000)

    def fair_share(self, gpus: int, settings: SlurmSettings) -> dict[str, str]:
        """sbatch's options for what neither the user nor the site has set: the GPUs' part of any node."""
        if not gpus or not (nodes := [node for node in self.nodes if node.gpus >= gpus]):
            return {}
        share = {}
        cpus = settings.cpus or gpus * min(_numbers(self.rules, "DefCpuPerGPU"), default=0)
        if not cpus and not user_asks_for("cpus", settings):
            most = _numbers(self.rules, "MaxCPUsPerNode")
            cpus = max(1, min(min([node.cpus, *most]) * gpus // node.gpus for node in nodes))
            share["cpus-per-task"] = str(cpus)
        if not (settings.memory or user_asks_for("memory", settings) or _numbers(self.rules, "DefMemPerGPU")):
            limits = _numbers(self.rules, "MaxMemPerNode")
            limits += [cpus * most for most in _numbers(self.rules, "MaxMemPerCPU") if cpus]
            megabytes = min([node.megabytes * gpus // node.gpus for node in nodes] + limits)
            if megabytes > 1:  # A site that does not track memory says that each node has 1 MB.
                share["mem"] = f"{megabytes}M"
        return share
