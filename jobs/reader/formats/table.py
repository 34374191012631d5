"""What every format provides: a cheap entry per row, which is parsed only if the row is wanted."""

import datetime
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from jobs.reader.digest import digest_files, digest_of
from jobs.reader.rows import EarlierSample
from prompt_utils.errors import SettingsError


@dataclass(slots=True)
class Record:
    """An input row, before its columns have been given roles."""

    fields: Mapping[str, Any]
    source: str
    place: str
    folder: Path = Path()  # Where its relative image paths start.
    key: str | None = None  # An id that the format gives, such as a file's name.
    error: str | None = None
    earlier: Sequence[EarlierSample] = ()
    file: str | None = None
    page: int | None = None


def bad_record(text: str, place: str, error: str) -> Record:
    return Record({}, to_json({"line": text[:1000]}), place, Path(), error=error)


class Table(ABC):
    name: str
    paths: Sequence[Path] = ()
    header: Sequence[str] | None = None  # None where each row has keys of its own.
    notes: Mapping[str, str] = {}  # Choices made in reading it, for people to check.
    is_sheet = False  # Whether a cell may hold the error of a formula.

    @abstractmethod
    def entries(self) -> Iterator[Any]:
        """Yield a token for each row that is not wholly empty, doing as little as possible."""

    @abstractmethod
    def parse(self, entry: Any) -> Record:
        """Read the entry that was yielded last. A bad row gives a record with `error` set."""

    def records(self) -> Iterator[Record]:
        return map(self.parse, self.entries())

    def count(self) -> int:
        return sum(1 for _ in self.entries())

    def digest(self) -> str:
        return digest_files(self.paths)


class FileTable(Table):
    def __init__(self, path: Path) -> None:
        self.path, self.paths, self.name, self.folder = path, [path], path.name, path.parent


class SinglePrompt(Table):
    name = "prompt"
    header = ("prompt",)

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt

    def entries(self) -> Iterator[dict[str, str]]:
        yield {"prompt": self.prompt}

    def parse(self, entry: dict[str, str]) -> Record:
        return Record(entry, to_json(entry), "prompt", Path())

    def digest(self) -> str:
        return digest_of([self.prompt])


class Chain(Table):
    """Files end to end, each opened when it is reached."""

    def __init__(self, name: str, paths: Sequence[Path], open_file: Callable[[Path], Table]) -> None:
        self.name, self.paths, self._open = name, paths, open_file
        first = open_file(paths[0])
        self.header, self.notes = first.header, {**first.notes, "files": str(len(paths))}
        self.is_sheet = first.is_sheet

    def entries(self) -> Iterator[tuple[Table, Any]]:
        return chain.from_iterable(
            zip(repeat(table), table.entries()) for table in map(self._open, self.paths)
        )

    def parse(self, entry: tuple[Table, Any]) -> Record:
        return entry[0].parse(entry[1])

    def count(self) -> int:
        return sum(self._open(path).count() for path in self.paths)


@contextmanager
def unreadable_as_settings_error(what: Path | str) -> Iterator[None]:
    """For calls into a file format's library, each of which has many errors of its own for a damaged file."""
    try:
        yield
    except Exception as error:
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
