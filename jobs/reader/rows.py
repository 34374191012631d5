"""What a reader gives to a job."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from PIL.Image import Image

from pipelines.contract import Overrides, Thought
from prompt_utils.errors import SettingsError


class InputChanged(SettingsError):
    """An input file is no longer what its index describes. The message names it."""


class ImageRef(Protocol):
    def load(self) -> Image:
        """Decode to upright RGB, or a mask to grey. May raise RowError or InputChanged. Thread-safe."""

    def problem(self) -> str | None:
        """What `load` is bound to raise, as far as one can tell without decoding or downloading."""

    def digest(self) -> str:
        """Of the picture's bytes and page. After `load`, of those that it decoded. May raise RowError."""

    def stamp(self) -> str | None:
        """Cheap, and changes whenever the picture may have. None if it lies inside the indexed file."""


@dataclass(frozen=True, slots=True)
class EarlierSample:
    """One sample of an earlier run. A new run's sample `s` continues sample `s` modulo their count."""

    thought: Thought | None = None
    images: Sequence[ImageRef] = ()  # What it drew, if the job takes images. Replaces the row's own.
    warnings: Sequence[str] = ()
    error: str | None = None
    prompt: str | None = None  # Set if it is made from what the sample wrote. Replaces the row's own.


@dataclass(slots=True)
class Row:
    index: int
    id: str
    prompt: str
    source: str  # The input row as JSON, without image bytes.
    place: str  # Such as `prompts.csv line 12`. The job adds it to every error of this row.
    images: Sequence[ImageRef] = ()
    conditions: Mapping[str, ImageRef] = field(default_factory=dict)  # Its `mask` and `control`, if any.
    messages: Sequence[Mapping[str, Any]] | None = None
    seed: int | None = None
    overrides: Overrides = Overrides()  # noqa: RUF009  It is frozen.
    rich_inputs: Mapping[str, Any] = field(default_factory=dict)
    earlier: Sequence[EarlierSample] = ()
    error: str | None = None  # `cause: detail`. A bad row keeps its index and is stored as failed.
    file: str | None = None  # That it came from, relative to the input's root.
    page: int | None = None  # From 1.
    chat_fields: Mapping[str, Any] = field(default_factory=dict)  # Less those that the user has overridden.


@dataclass(frozen=True)
class InputFile:
    """A file of rows. A folder of pictures, a Python list and an earlier run each count as one."""

    name: str  # Relative to the input's root, so it stays the same when the input is moved.
    stamp: str  # Cheap. Equal stamps mean the same rows, apart from the pictures that they name.
    size: int = 0  # About how many bytes indexing it will cover.


@dataclass(frozen=True)
class FileIndex:
    """What one pass over a file found. It is plain JSON, and small."""

    name: str
    stamp: str
    rows: int
    size: int  # About how many bytes of text the rows hold, pictures left out.
    digest: str  # The same for a copy of the file. It covers what the pass read.
    details: dict[str, Any]  # The format's own, such as where each block of rows starts.


class Source(Protocol):
    """An input that can be read many times, and pickled. Opening it checks its columns and reads little."""

    samples: int  # Per row: 1, except for an earlier run.
    columns: Mapping[str, str]  # What was chosen, by role, for people to read.
    files: Sequence[InputFile]  # In order of name.
    passed_over: Sequence[str]  # Files that the path covers and that are not read.
    names_pictures: bool  # Whether a row's picture may have a stamp.
    revision: str | None  # The commit of a hub dataset.

    def index(self, file: InputFile, previous: FileIndex | None) -> FileIndex:
        """Make one pass over a file. Any doubt raises SettingsError. Safe from several threads.

        `previous` is the run's older index of that name. A listing keeps its order, and puts new names last.
        """

    def read(self, index: FileIndex, rows: range, first: int) -> Iterator[Row]:
        """Yield these rows of the file, numbered from `first`, reading nothing before their block.

        Raises InputChanged rather than yield a row from other bytes than those indexed.
        """
