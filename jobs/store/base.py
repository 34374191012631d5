"""The few operations that a run needs from a disk or a bucket."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self, TypeVar

Data = bytes | memoryview
Item = TypeVar("Item")
Answer = TypeVar("Answer")


def unique_name() -> str:
    return secrets.token_hex(8)


class Stat(NamedTuple):
    size: int
    modified: float  # By the store's clock, and no node's.
    version: str  # Changes when the contents do: the size and time, or a bucket's ETag.
    identity: str  # Also changes when another file takes this one's name, size and time.


class ObjectChanged(OSError):
    """An object was rewritten while it was being read."""


@dataclass(frozen=True)
class Store(ABC):
    """A folder, on a disk or in a bucket. Keys are paths below it, and no reader sees half an object.

    Any method may be called from any thread, and a fault raises OSError.
    """

    location: str  # An absolute path or a URL.

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, key: str) -> Self:
        return type(self)(f"{self.location.rstrip('/')}/{key}")

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """The root of a disk or a bucket is its own parent."""
        above = self.location.rpartition("/")[0]
        return self if above.endswith(":/") else type(self)(above or "/")

    @property
    def local_path(self) -> Path | None:
        return None

    def map(self, call: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
        """For many small reads, which on a bucket spend their time waiting."""
        if self.local_path or len(items) < 2:
            return [call(item) for item in items]
        with ThreadPoolExecutor(16) as threads:
            return list(threads.map(call, items))

    @abstractmethod
    def get(self, key: str, span: range | None = None) -> bytes | None:
        """The object, or as much of this span as it has. None if there is no such object."""

    @abstractmethod
    def stat(self, key: str) -> Stat | None:
        """None for a folder too."""

    @abstractmethod
    def open(self, key: str) -> tuple[BinaryIO, Stat]:
        """A seekable file that reads only what is asked of it. Raises FileNotFoundError.

        If another object takes the key meanwhile, reads give the old one's bytes or raise ObjectChanged.
        A file on a disk can still be edited in place, which only a later `stat` shows.
        """

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The objects and folders just below, in order, less the hidden ones."""

    @abstractmethod
    def stats(self, folder: str = "") -> dict[str, Stat]:
        """The objects just below, by name, less the hidden ones."""

    @abstractmethod
    def walk(self) -> Iterator[str]:
        """The key of every object at any depth, less the hidden ones and those in hidden folders."""

    @abstractmethod
    def create(self, key: str, data: Data, *, durable: bool = True) -> str | None:
        """Write the object and give its version, or None if other bytes are there. One racer wins.

        A durable object outlives a power cut. On a disk, a key's own folder is made but none above
        it, so a job whose run was removed gets FileNotFoundError and does not bring it back.
        """

    @abstractmethod
    def replace(self, key: str, data: Data, seen: Stat) -> str | None:
        """The same, only if the object is still the one seen, however long the writer is paused."""

    @abstractmethod
    def put(self, key: str, data: Data) -> None:
        """Write the object whatever is there. It is not durable."""

    def upload(self, key: str, file: Path) -> None:
        """As `put`, for a file of any size."""
        self.put(key, file.read_bytes())

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Those that exist."""

    @abstractmethod
    def delete_tree(self, folder: str) -> None: ...

    # A bucket has no folders, and keeps nothing of a write that was cut short.

    def make_folder(self, folder: str = "") -> None:
        """With all those above it."""
        return

    def remove_if_empty(self, folder: str = "") -> None:
        return

    def remove_partial_writes(self, folder: str) -> None:
        """What killed writers left. A live writer starts its write again."""
        return

    def require_conditional_writes(self, folder: str) -> None:
        """Raises SettingsError if `create` or `replace` would overwrite. It may write in the folder."""
        return
