"""`run.json`: what a run is generated with, and how much of it was asked for."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from jobs.store.chunks import Tier

FORMAT_VERSION = 2
FILE_NAME = "run.json"


def fingerprint_of(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    id: str  # Random. It tells this run from any other that has had its directory.
    began: str  # The day, as YYYY-MM-DD.
    fingerprint: str
    settings: dict[str, Any]  # All that changes results, by dotted key, with model revisions.
    asked: dict[str, Any]  # The same before platform overrides, engine detection and pinning.
    platform: str
    versions: dict[str, str]
    tiers: list[Tier]
    # The rest follows the latest command.
    code: dict[str, dict[str, str]]  # By the `code_hash` of records, oldest first: what computed them.
    weights: dict[str, list[str]]  # For each file of a local model or LoRA: its stamp and its hash.
    input_rows: int
    input_contents: str  # The same for runs over copies of one input.
    rows: int
    samples: int
    data: dict[str, Any]  # The `data.*` settings that reopen the input.
    overridden_fields: list[str] = field(default_factory=list)  # Of rows, by typed settings.
    arguments: list[str]  # Those of `jobs.generate` for this run alone.
    working_directory: str  # Where the paths in them start.
    command: str  # The shell command that finishes it.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Manifest":
        manifest = cls(**fields)
        return replace(manifest, tiers=[Tier(*tier) for tier in manifest.tiers])

    def encode(self) -> bytes:
        return (json.dumps(asdict(self), indent=2) + "\n").encode()


def minor_release(version: str) -> str:
    """As `code` names a library."""
    return ".".join(version.split(".")[:2])
