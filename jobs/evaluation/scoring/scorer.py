"""What every scorer is, and what it leaves with a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobs.evaluation.records import Record
from jobs.plan.job import Job
from jobs.reader.digest import digest_files
from jobs.reader.rows import ImageRef
from jobs.store import Run, Store
from pipelines.contract import Key
from pipelines.scorers import MAIN, LoadScorer, ScoreRequest

Asked = tuple[ScoreRequest, Sequence[ImageRef]]  # A request, and the pictures to load for it.
Ask = Callable[[Key, Record], Asked]  # For a good record. Raises RowError.


@dataclass(frozen=True)
class Metric:
    """A kind of score. Scores are reused, and compared between runs, only under an equal `identity`."""

    name: str
    description: str
    identity: str
    lower_is_better: bool = False
    files: dict[str, str] = field(default_factory=dict)  # The digests of a user's code, by path.
    reference: str | None = None  # The input column with the right answers.
    mean_over: str | None = None  # The input column whose groups are averaged first.

    @property
    def is_outdated(self) -> bool:
        """Whether the code has been edited since. On a machine that lacks it, nobody can tell."""
        paths = {Path(name): digest for name, digest in self.files.items()}
        return any(path.is_file() and digest_files([path]) != digest for path, digest in paths.items())


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """An engine of `pipelines.scorers`, and how to ask it about a run. Workers get a pickled copy."""

    name: str
    description: str
    settings: dict[str, Any]  # All that its scores depend on, besides the sample and the `job`'s model.
    load: LoadScorer
    asker: Callable[[Run], Ask]  # What it returns gets that run's records, mostly in order.
    columns: Sequence[str]  # Those that the records need.
    job: Job | None = None  # Its model's settings.
    engine: str = "modelless"  # Without a model: the dotted name of the code that scores.
    # What each number means, where the description does not say. None if only the scores can name them.
    numbers: Mapping[str, str] | None = field(default_factory=lambda: {MAIN: ""})
    most_numbers: int | None = None  # Of those that the scores name, only the commonest are shown.
    lower_is_better: bool = False
    files: dict[str, str] = field(default_factory=dict)
    reference: str | None = None
    notes: Sequence[str] = ()  # What its user should read beside the table.
    mean_over: str | None = None  # By default.
    needs_worker: bool = False  # Without a model: whether its requests have pictures to load.
    is_reusable: bool = True  # False if it may depend on something that its settings do not show.
    # For scores that were made elsewhere: a hash of each run's, by its directory. They cannot be made again.
    imported: Mapping[Store, str] | None = None


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """Those of `jobs.score`."""

    model: str | None = None
    against: str | None = None
    reference: str | None = None
    prompt: str | None = None
    questions: str | None = None
    results: Sequence[str] = ()  # The files of `--from`.
    by: Sequence[str] = ()
    mean_over: str | None = None
    name: str | None = None
    lower_is_better: bool = False
    again: bool = False
    overrides: Sequence[str] = ()  # Of the scorer's job.
    config_dirs: Sequence[Path] = ()
    flags: Sequence[str] = ()  # The rest of the command line, where there is one, for a cluster's tasks.
