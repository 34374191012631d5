"""A store on a POSIX file system: local, NFS or Lustre. It needs hard links and no locks."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from jobs.store.base import Data, Stat, Store, unique_name

# NFS answers ESTALE for a file that another node has deleted or replaced.
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ESTALE)
_STAGED = ".staged"


class DiskStore(Store):
    @property
    def local_path(self) -> Path:
        return Path(self.location)

    def _path(self, key: str) -> str:
        return os.path.join(self.location, key)

    def get(self, key: str, span: range | None = None) -> bytes | None:
        for _ in range(2):  # After ESTALE, opening again finds the file that replaced it.
            with _unless_gone(), open(self._path(key), "rb") as file:
                if span is None:
                    return file.read()
                file.seek(span.start)
                return file.read(len(span))
            if not os.path.isfile(self._path(key)):
                break
        return None

    def stat(self, key: str) -> Stat | None:
        with _unless_gone():
            # Opening the file, unlike a bare stat, makes NFS ask the server.
            descriptor = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
            return _stat(status) if S_ISREG(status.st_mode) else None
        return None

    def open(self, key: str) -> tuple[BinaryIO, Stat]:
        file = open(self._path(key), "rb")  # noqa: SIM115
        return file, _stat(os.fstat(file.fileno()))

    def _entries(self, folder: str) -> list[str]:
        with _unless_gone():
            return os.listdir(self._path(folder))
        return []

    def names(self, folder: str = "") -> list[str]:
        return sorted(name for name in self._entries(folder) if not name.startswith("."))

    def stats(self, folder: str = "") -> dict[str, Stat]:
        found, prefix = {}, self._path(f"{folder or '.'}/")
        for name in self.names(folder):
            try:
                status = os.stat(prefix + name)
            except OSError as error:
                if error.errno in _GONE:
                    continue
                raise
            if S_ISREG(status.st_mode):
                found[name] = _stat(status)
        return found

    def walk(self) -> Iterator[str]:
        return _walk(self.location, "", frozenset())

    def create(self, key: str, data: Data, *, durable: bool = True) -> str | None:
        target = self._path(key)
        while True:
            with _staged(target, data, durable) as (staged, version):
                try:
                    os.link(staged, target)
                except FileNotFoundError:
                    continue  # Someone took the staged file for a killed writer's.
                except FileExistsError:
                    # NFS gives this too when it repeats a link whose answer was lost.
                    return version if self.get(key, range(len(data) + 1)) == data else None
            _sync_folder(target, durable)
            return version

    def replace(self, key: str, data: Data, seen: Stat) -> str | None:
        # Each writer stages its file, removes its rivals' and only then looks. So a rival that looked
        # earlier has either renamed, which this one sees, or has nothing left to rename.
        target = self._path(key)
        folder, name = os.path.split(key)
        with _staged(target, data, durable=True) as (staged, version):
            rivals = (other for other in self._entries(folder) if other.startswith(f".{name}."))
            self.delete(os.path.join(folder, other) for other in rivals if not staged.endswith(other))
            now = self.stat(key)
            if now is None or now.identity != seen.identity:
                return None
            try:
                os.replace(staged, target)
            except FileNotFoundError:
                return None
        _sync_folder(target, durable=True)
        return version

    def put(self, key: str, data: Data) -> None:
        with _staged(self._path(key), data, durable=False) as (staged, _):
            os.replace(staged, self._path(key))

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with _unless_gone():
                os.unlink(self._path(key))

    def delete_tree(self, folder: str) -> None:
        shutil.rmtree(self._path(folder), ignore_errors=True)

    def make_folder(self, folder: str = "") -> None:
        os.makedirs(self._path(folder), exist_ok=True)

    def remove_if_empty(self, folder: str = "") -> None:
        with suppress(OSError):
            os.rmdir(self._path(folder))

    def remove_partial_writes(self, folder: str) -> None:
        self.delete(f"{folder}/{name}" for name in self._entries(folder) if name.endswith(_STAGED))


def _stat(status: os.stat_result) -> Stat:
    version = f"{status.st_size}-{status.st_mtime_ns}"
    return Stat(status.st_size, status.st_mtime, version, f"{version}-{status.st_ctime_ns}")


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise


@contextmanager
def _staged(target: str, data: Data, durable: bool) -> Iterator[tuple[str, str]]:
    """Beside the target, since BeeGFS links only within a folder, and hidden from Parquet readers."""
    folder, name = os.path.split(target)
    staged = f"{folder}/.{name}.{unique_name()}{_STAGED}"
    try:
        with _new_file(staged) as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
            version = _stat(os.fstat(file.fileno())).version
        yield staged, version
    finally:
        with _unless_gone():
            os.unlink(staged)


def _new_file(path: str) -> BinaryIO:
    while True:  # Another worker may remove the folder again while it is empty.
        with suppress(FileNotFoundError):
            return open(path, "xb")
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))


def _sync_folder(target: str, durable: bool) -> None:
    """A file's name is lost in a power cut unless its folder is synced too. Some systems cannot."""
    if durable:
        with suppress(OSError):
            descriptor = os.open(os.path.dirname(target), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # A link back to a parent.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                yield prefix + entry.name
