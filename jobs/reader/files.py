"""An input's files, on a disk, in a bucket or on the Hub."""

import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from jobs.reader.rows import InputChanged
from jobs.store.base import ObjectChanged, Store
from jobs.store.locations import SCHEMES, open_store

HUB_PREFIX = "hf://"
_REMOTE_PREFIXES = (HUB_PREFIX, *(f"{scheme}://" for scheme in SCHEMES))
_PASS_BUFFER_BYTES = 4 << 20


def is_remote(location: str) -> bool:
    return location.startswith(_REMOTE_PREFIXES)


def open_folder(location: str) -> Store:
    if location.startswith(HUB_PREFIX):
        from jobs.reader.hub_store import open_hub_folder

        return open_hub_folder(location)
    return open_store(location)


@dataclass(frozen=True)
class File:
    root: Store
    name: str  # Relative to the root.

    @property
    def location(self) -> str:
        return posixpath.join(self.root.location, self.name)

    def open(self) -> BinaryIO:
        return self.root.open(self.name)[0]

    def open_for_pass(self) -> tuple[BinaryIO, str]:
        """The file and its version, for reading from end to end in few requests."""
        stream, stat = self.root.open(self.name)
        if not self.root.local_path:
            stream = io.BufferedReader(stream, _PASS_BUFFER_BYTES)  # type: ignore[type-var]
        return stream, stat.version

    @contextmanager
    def open_version(self, version: str) -> Iterator[BinaryIO]:
        """Raises InputChanged if the file is at another version on entering or on leaving."""
        try:
            stream, stat = self.root.open(self.name)
        except FileNotFoundError:
            raise self.changed() from None
        with stream:
            if stat.version != version:
                raise self.changed()
            try:
                yield stream
            except Exception as error:  # What looks like damage may be an edit.
                now = self.root.stat(self.name)
                if isinstance(error, ObjectChanged) or now is None or now.version != version:
                    raise self.changed() from None
                raise
            self.require_version(version)

    def require_version(self, version: str) -> None:
        """For an open file. Only one on a disk can change under its reader."""
        if self.root.local_path and ((now := self.root.stat(self.name)) is None or now.version != version):
            raise self.changed()

    def changed(self) -> InputChanged:
        return InputChanged(f"{self.location} has changed since it was indexed.")
