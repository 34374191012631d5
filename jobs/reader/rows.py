"""What a reader gives to a job."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from PIL.Image import Image

from pipelines.contract import Overrides, Thought


class ImageRef(Protocol):
    def load(self) -> Image:
        """Decode to upright RGB, or raise RowError. Safe to call from any thread."""

    def problem(self) -> str | None:
        """What `load` is bound to raise, as far as one can tell without decoding or fetching."""


@dataclass(frozen=True, slots=True)
class EarlierSample:
    """One sample of an earlier run. A new run's sample `s` continues sample `s` modulo their count."""

    thought: Thought | None = None
    images: Sequence[ImageRef] = ()  # What it drew, if the job takes images. Replaces the row's own.
    warnings: Sequence[str] = ()
    error: str | None = None


@dataclass(slots=True)
class Row:
    index: int
    id: str
    prompt: str
    source: str  # The input row as JSON, without image bytes.
    place: str  # Such as `prompts.csv line 12`. The job adds it to every error of this row.
    images: Sequence[ImageRef] = ()
    messages: Sequence[Mapping[str, Any]] | None = None
    seed: int | None = None
    overrides: Overrides = Overrides()  # noqa: RUF009  It is frozen.
    rich_inputs: Mapping[str, Any] = field(default_factory=dict)
    earlier: Sequence[EarlierSample] = ()
    error: str | None = None  # `cause: detail`. A bad row keeps its index and is stored as failed.


class Source(Protocol):
    """An input that can be read many times. Opening it checks its columns and reads little."""

    samples: int  # Per row: 1, except for an earlier run.
    columns: Mapping[str, str]  # What was chosen, by role, for people to read.

    def digest(self) -> str:
        """Changes when the rows do. It does not depend on where the input or its images lie."""

    def count(self) -> int:
        """The exact number of rows, whatever `data.limit` says, as cheaply as the format allows."""

    def read(self, spans: Iterable[range]) -> Iterator[Row]:
        """Yield the rows of ascending spans, passing cheaply over the rest.

        The next span is pulled only when the row after this span's last is asked for.
        """
