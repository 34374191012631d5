"""What every scorer is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jobs.evaluation.records import Record
from jobs.reader.digest import digest_files


@dataclass(frozen=True)
class Metric:
    """A kind of score. Scores are reused, and compared between runs, only under an equal `identity`."""

    name: str
    description: str
    identity: str
    lower_is_better: bool = False
    files: dict[str, str] = field(default_factory=dict)  # The digests of a user's code, by path.

    @property
    def is_outdated(self) -> bool:
        """Whether the code has been edited since. On a machine that lacks it, nobody can tell."""
        paths = {Path(name): digest for name, digest in self.files.items()}
        return any(path.is_file() and digest_files([path]) != digest for path, digest in paths.items())


@dataclass(frozen=True)
class Scorer:
    """One run's scorer. `score` gets its good records in order, and raises for one that it cannot score."""

    metric: Metric
    score: Callable[[Record], float]
    columns: Sequence[str]  # Those that it reads.
