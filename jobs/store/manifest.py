"""`run.json`: what a run was generated with, and how much of it was asked for."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jobs.store.files import publish_text
from prompt_utils.errors import SettingsError

FORMAT_VERSION = 1
FILE_NAME = "run.json"


def fingerprint_of(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    fingerprint: str
    settings: dict[str, Any]  # All that changes results, by dotted key, with model revisions.
    asked: dict[str, Any]  # The same before platform overrides, engine detection and pinning.
    platform: str
    versions: dict[str, str]
    chunk_size: int
    # The rest follows the latest command.
    input_rows: int
    input_samples: int  # 1, unless the input is an earlier run.
    rows: int
    samples: int
    data: dict[str, Any]  # The `data.*` settings that reopen the input.
    arguments: list[str]  # Those of `jobs.generate` for this run alone.
    working_directory: str  # Where the paths in them start.
    command: str  # The shell command that finishes it.

    @classmethod
    def read(cls, directory: Path) -> "Manifest | None":
        path = directory / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] <= FORMAT_VERSION:
                return cls(**fields)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise SettingsError(f"{path} is damaged, or is not genbatch's: {error!r}") from None
        raise SettingsError(f"{path} has format version {fields['format_version']}. Upgrade genbatch.")

    def write(self, directory: Path, *, replace: bool) -> None:
        publish_text(directory / FILE_NAME, json.dumps(asdict(self), indent=2) + "\n", replace=replace)
