"""Every setting of `jobs.generate`, typed, and how Hydra composes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from jobs import ROOT
from jobs.reader.settings import DataSettings
from pipelines.settings import ArSettings, DitSettings
from prompt_utils.errors import SettingsError

CONF = ROOT / "conf"


@dataclass
class OutputSettings:
    dir: str | None = None
    image_format: str = "png"


@dataclass
class SlurmSettings:
    partition: str | None = None
    account: str | None = None
    gpus: int | None = None  # Per task. Unset: what the stages' `devices` need, where the cluster has GPUs.
    cpus: int | None = None
    memory: str | None = None
    time: str | None = None
    throttle: int | None = None
    setup: list[str] | None = None  # Shell lines that run before the job.
    flags: list[str] | None = None  # More sbatch options.
    requeue: bool = False  # Requeue this task on USR1 or preemption. `launcher=slurm` turns it on.


@dataclass
class RaySettings:
    address: str | None = None  # Unset: RAY_ADDRESS, or else a new cluster on this machine.


@dataclass
class Config:
    modality: str | None = None
    bot_task: str = "auto"
    topology: str | None = None
    model: dict[str, Any] = field(default_factory=dict)  # The preset. `ar` and `dit` below beat it.
    platform: dict[str, Any] = field(default_factory=dict)
    prompt: str | None = None
    samples: int | None = None  # Unset: 1, or as many as an earlier run given as data has.
    seed: int = 0
    ar: ArSettings = field(default_factory=ArSettings)
    dit: DitSettings = field(default_factory=DitSettings)
    data: DataSettings = field(default_factory=DataSettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    reuse: str | None = None  # A run or a sweep whose samples are copied where the requests are the same.
    accept_new_code: bool = False
    deploy_config: str | None = None
    trust_remote_code: bool = False
    workers: str = "1"  # A number, or auto.
    launcher: str = "local"
    slurm: SlurmSettings = field(default_factory=SlurmSettings)
    ray: RaySettings = field(default_factory=RaySettings)
    dry_run: bool = False
    wait: bool = False  # Stay until other workers finish, and take over from any that die.
    lease_seconds: float = 60.0
    hang_seconds: float = 3600.0


ConfigStore.instance().store(name="genbatch_schema", node=Config)
OmegaConf.register_new_resolver("package", lambda path: str(ROOT / path), replace=True)


def group_choices(group: str, config_dirs: Sequence[Path] = ()) -> dict[str, Path]:
    files = (file for folder in (*config_dirs, CONF) for file in (folder / group).glob("*.yaml"))
    return {file.stem: file for file in sorted(files, key=lambda file: file.stem)}


def compose_groups(choices: Sequence[str], config_dirs: Sequence[Path]) -> DictConfig:
    search_path = ",".join(repr(f"file://{folder}") for folder in config_dirs)
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return compose("config", [*choices, f"hydra.searchpath=[{search_path}]"])
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise SettingsError(f"{' '.join(choices)} cannot be loaded: {explain(error)}") from None


def explain(error: Exception) -> str:
    """The sentence of a Hydra or OmegaConf error, without its dump of context."""
    return " ".join(str(error).split("\n    full_key")[0].split())
