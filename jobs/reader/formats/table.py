"""What every format provides: one pass that cuts a file into blocks, and the rows of any block."""

import datetime
import json
import math
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jobs.reader.files import File
from jobs.reader.rows import EarlierSample
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError

Details = dict[str, Any]  # Plain JSON. `counts` holds each block's number of rows.


class NoRows(SettingsError):
    """A file is empty, which is no fault in one of many."""


@dataclass(slots=True)
class Record:
    """An input row, before its columns have been given roles."""

    fields: Mapping[str, Any]
    source: str
    place: str
    folder: str = ""  # Where its relative image paths start.
    key: str | None = None  # An id that the format gives, such as a file's name.
    error: str | None = None
    earlier: Sequence[EarlierSample] = ()
    file: str | None = None  # Set where it is not the table's own file.
    page: int | None = None


def bad_record(text: str, place: str, error: str) -> Record:
    return Record({}, to_json({"line": text[:1000]}), place, error=error)


class Batch(Protocol):
    """An entry for each of some rows. Only the entries that are wanted get parsed."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Sequence[Any]: ...


class Watch(Protocol):
    """Stops a job whose rows hold something that it would drop."""

    def is_in(self, text: str) -> bool:
        """Whether this JSON text is worth parsing and checking."""

    def is_among(self, header: Sequence[str]) -> bool:
        """The same for the rows below this header."""

    def check(self, record: Record) -> None: ...


class Scan(NamedTuple):
    size: int
    digest: str
    details: Details


@dataclass(frozen=True)
class Options:
    data: DataSettings
    takes_images: bool
    watch: Watch | None = None
    is_hub_dataset: bool = False


class Table(ABC):
    is_sheet = False  # Whether a cell may hold the error of a formula.

    def __init__(self, file: File, options: Options, layout: Details | None = None) -> None:
        """With the `layout` that an index has stored, nothing is read."""
        self.file, self.name, self.options, self.data = file, file.name, options, options.data
        self.folder = posixpath.dirname(file.location)
        self.layout = self.find_layout() if layout is None else layout

    def find_layout(self) -> Details:
        """What the top of the file says about all its rows, such as their header."""
        return {}

    @property
    def header(self) -> Sequence[str] | None:
        """None where each row has keys of its own."""
        return self.layout.get("header")

    @property
    def notes(self) -> Mapping[str, str]:
        """Choices made in reading it, for people to check."""
        return self.layout.get("notes", {})

    @abstractmethod
    def head(self) -> Iterator[Record]:
        """The rows from the top, with no index."""

    @abstractmethod
    def scan(self, previous: Details | None) -> Scan:
        """Index the rows that are not wholly empty. Any doubt raises SettingsError."""

    @abstractmethod
    def batches(self, details: Details, block: int) -> Iterator[Batch]:
        """Raises InputChanged rather than yield entries from other bytes than were scanned."""

    @abstractmethod
    def parse(self, entry: Any) -> Record:
        """A bad row gives a record with `error` set."""


@contextmanager
def unreadable_as_settings_error(what: str, errors: type[Exception] = Exception) -> Iterator[None]:
    """For calls into a file format's library, each of which has many errors of its own for a damaged file."""
    try:
        yield
    except SettingsError:
        raise
    except errors as error:
        raise SettingsError(f"Cannot read {what}: {error}") from error


to_json = json.JSONEncoder(ensure_ascii=False).encode


def plain(value: Any) -> Any:
    """The nearest JSON value. Bytes, being pictures and the like, become null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return None if isinstance(value, bytes) else str(value)


_finite_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, default=plain
).encode


def plain_json(value: Any) -> str:
    """`to_json(plain(value))`, with no copy made unless a number is not finite."""
    try:
        return _finite_json(value)
    except ValueError:
        return to_json(plain(value))
