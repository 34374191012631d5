"""A store in S3, Google Cloud Storage or Azure, through obstore."""

import functools
import io
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import obstore
from obstore import exceptions
from obstore.store import ObjectStore, from_url

from jobs.store.base import Data, ObjectChanged, Stat, Store, unique_name
from prompt_utils.errors import SettingsError
from prompt_utils.redaction import redact

_WRITE_TRIES = 5
_LARGE_BYTES = 8 << 20
_READ_AHEAD_BYTES = 64 << 10


@functools.cache
def _client(bucket: str, for_large_writes: bool, _environment: object) -> ObjectStore:
    # The default limit is 30 s for a whole request, and a limit on silence counts an upload as silence.
    options: Any = {"timeout": "1h"} if for_large_writes else {"timeout": "1h", "read_timeout": "30s"}
    # Plain HTTP is used only where the user has named such an endpoint.
    return from_url(bucket, client_options=options | {"allow_http": True})


class BucketStore(Store):
    def _client(self, for_large_writes: bool = False) -> ObjectStore:
        # A notebook may set other keys or another endpoint between two jobs.
        names = sorted(name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_")))
        bucket = "/".join(self.location.split("/")[:3])
        return _client(bucket, for_large_writes, tuple((name, os.environ[name]) for name in names))

    def _path(self, key: str) -> str:
        return "/".join([*self.location.split("/")[3:], key]).strip("/")

    @contextmanager
    def _asking(self, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            reason = redact(" ".join(str(error).partition("Debug source:")[0].split()))
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(f"{self / key}: {reason}") from error

    def get(self, key: str, span: range | None = None) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._read(key, {"range": (span.start, span.stop)} if span else {})
        return None

    def _read(self, key: str, options: Any) -> bytes:
        with self._asking(key):
            try:
                return bytes(obstore.get(self._client(), self._path(key), options=options).bytes())
            except exceptions.PreconditionError:
                raise ObjectChanged(f"{self / key} was rewritten while it was being read.") from None

    def stat(self, key: str) -> Stat | None:
        with suppress(FileNotFoundError), self._asking(key):
            return _stat(obstore.head(self._client(), self._path(key))) if self._path(key) else None
        return None

    def open(self, key: str) -> tuple[BinaryIO, Stat]:
        if (stat := self.stat(key)) is None:
            raise FileNotFoundError(f"{self / key} does not exist.")
        return io.BufferedReader(_RangeReader(self, key, stat), _READ_AHEAD_BYTES), stat

    def _listing(self, folder: str) -> Any:
        with self._asking(folder):
            return obstore.list_with_delimiter(self._client(), self._path(folder) or None)

    def names(self, folder: str = "") -> list[str]:
        listing = self._listing(folder)
        paths = {*listing["common_prefixes"], *(meta["path"] for meta in listing["objects"])}
        names = (path.rpartition("/")[2] for path in paths - {self._path(folder)})
        return sorted(name for name in names if not name.startswith("."))

    def stats(self, folder: str = "") -> dict[str, Stat]:
        named = ((meta["path"].rpartition("/")[2], meta) for meta in self._listing(folder)["objects"])
        return {name: _stat(meta) for name, meta in named if not name.startswith(".")}

    def _paths_under(self, folder: str) -> Iterator[str]:
        with self._asking(folder):
            for page in obstore.list(self._client(), self._path(folder) or None, chunk_size=1000):
                yield from (meta["path"] for meta in page)

    def walk(self) -> Iterator[str]:
        keys = (path.removeprefix(self._path("")).lstrip("/") for path in self._paths_under(""))
        return (key for key in keys if key and "/." not in f"/{key}")

    def create(self, key: str, data: Data, *, durable: bool = True) -> str | None:
        return self._write_if(key, data, None)

    def replace(self, key: str, data: Data, seen: Stat) -> str | None:
        return self._write_if(key, data, seen)

    def _write_if(self, key: str, data: Data, seen: Stat | None) -> str | None:
        """An error does not say who won: the answer may be lost, or a retry may have met its own write."""
        mode = "create" if seen is None else _precondition(seen)
        for tried in range(1, _WRITE_TRIES + 1):
            try:
                return self._write(key, data, mode)
            except OSError as error:
                now = self.stat(key)
                if (now and now.identity) != (seen and seen.identity):
                    is_ours = now and now.size == len(data) and self.get(key) == data
                    return now.version if now and is_ours else None
                if tried == _WRITE_TRIES or isinstance(error.__cause__, exceptions.PermissionDeniedError):
                    raise
                time.sleep(0.05 * tried)
        raise AssertionError

    def _write(self, key: str, data: Data, mode: Any) -> str:
        with self._asking(key):
            client = self._client(for_large_writes=len(data) > _LARGE_BYTES)
            return str(obstore.put(client, self._path(key), data, mode=mode, use_multipart=False)["e_tag"])

    def put(self, key: str, data: Data) -> None:
        self._write(key, data, "overwrite")

    def upload(self, key: str, file: Path) -> None:
        with self._asking(key):
            obstore.put(self._client(for_large_writes=True), self._path(key), file)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:  # Google and Azure end a bulk delete at the first object that is gone.
            with suppress(FileNotFoundError), self._asking(key):
                obstore.delete(self._client(), self._path(key))

    def delete_tree(self, folder: str) -> None:
        prefix = self._path("")
        self.delete([path.removeprefix(prefix).lstrip("/") for path in self._paths_under(folder)])

    def require_conditional_writes(self, folder: str) -> None:
        key = f"{folder}/probe-{unique_name()}"
        self.put(key, b"first")
        try:
            first = self.stat(key)
            assert first
            self.put(key, b"second")
            is_safe = not self.create(key, b"third") and not self.replace(key, b"fourth", first)
            second = self.stat(key)
            is_safe = is_safe and bool(second and self.replace(key, b"fifth", second))
        except OSError:
            is_safe = False
        finally:
            self.delete([key])
        if not is_safe:
            raise SettingsError(
                f"{self} does not honour conditional writes (If-None-Match and If-Match), so workers would "
                "overwrite each other's results. Upgrade the server, or choose another output.dir."
            )


def _stat(meta: Any) -> Stat:
    # Google names a version by its generation, and the others by the ETag.
    identity = f"{meta['e_tag']} {meta['version'] or ''}"
    return Stat(meta["size"], meta["last_modified"].timestamp(), str(meta["e_tag"]), identity)


def _precondition(seen: Stat) -> dict[str, str]:
    generation = seen.identity.rpartition(" ")[2]
    return {"e_tag": seen.version} | ({"version": generation} if generation else {})


class _RangeReader(io.RawIOBase):
    """Reads one version of an object. obstore's own reader would go on in the next one."""

    def __init__(self, store: BucketStore, key: str, stat: Stat) -> None:
        self._store, self._key, self._stat = store, key, stat
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stat.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._take(self._stat.size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, length: int) -> bytes:
        start, stop = self._position, min(self._position + length, self._stat.size)
        if start >= stop:
            return b""
        self._position = stop
        return self._store._read(self._key, {"range": (start, stop), "if_match": self._stat.version})
