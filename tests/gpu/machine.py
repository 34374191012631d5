"""What a machine has for the check. Only the standard library is imported, so that any lack can be named."""

import json
import platform
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
_REPORTED = ("torch", "transformers", "diffusers", "accelerate", "peft", "triton", "bitsandbytes")
_ASK_TORCH = """
import json, torch
device = torch.accelerator.current_accelerator(check_available=True)
kind = "cpu" if device is None else "rocm" if torch.version.hip else device.type
cards, free = [kind] * (device is not None), 0
if kind in ("cuda", "rocm"):
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    cards = [f"{card.name} ({card.total_memory / 1e9:.0f} GB, {card.major}.{card.minor})" for card in found]
    free = torch.cuda.mem_get_info()[0] / 1e9
print(json.dumps({"platform": kind, "cards": cards, "free_gigabytes": free}))
"""


@dataclass(frozen=True)
class Machine:
    platform: str = "cpu"
    cards: tuple[str, ...] = ()
    free_gigabytes: float = 0  # On the first card.

    @classmethod
    def with_accelerator(cls) -> "Machine":
        """Raises LookupError, with torch's own words, if torch can use none."""
        asked = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True)
        machine = cls() if asked.returncode else cls(**json.loads(asked.stdout.splitlines()[-1]))
        if machine.platform == "cpu":
            raise LookupError("\n".join(asked.stderr.splitlines()[-3:]))
        return machine

    def describe(self) -> list[str]:
        commit = _output("git", "-C", str(ROOT), "describe", "--always", "--dirty")
        driver = _output("nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader")
        return [
            f"genbatch {_project()['version']} {commit}".strip(),
            (", ".join(self.cards) or "no GPU: a rehearsal on the CPU") + (driver and f", driver {driver}"),
            f"Python {platform.python_version()} on {platform.platform()}",
            ", ".join(f"{name} {version(name)}" for name in _REPORTED if version(name)),
        ]


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def missing_packages() -> list[str]:
    names = [re.split(r"[^\w.-]", requirement)[0] for requirement in _project()["dependencies"]]
    return [name for name in (*names, "pytest") if not version(name)]


def _project() -> dict:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=20).strip()
    except (OSError, subprocess.SubprocessError):
        return ""
