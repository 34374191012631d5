"""A chunk's log: numbered objects, each created once, that say who holds the chunk and what is done.

Numbers are never used again. A published file names the number at which its log ended, so the
entries below it can be deleted at any time, by anyone, however late.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

import pyarrow as pa
import xxhash

from jobs.store.base import Store
from jobs.store.schema import SCHEMA
from jobs.store.tally import Tally

Kind = Literal["claim", "records", "trial", "loading", "loaded", "release"]
_HEADER_BYTES = 4096


class Header(NamedTuple):
    kind: Kind
    worker: str
    read_from: str  # The stamp of the input that the worker reads.
    based_on: int  # The `log_end` of the file that the tally includes.
    logged: int  # How many records the log holds so far.
    tally: Tally  # Of the whole chunk so far, so that a count reads only the last header.
    key: tuple[int, int] | None = None  # The sample that a trial runs alone.
    attempt: str = ""  # The command or array that makes the trial.


class Entry(NamedTuple):
    header: Header
    records: pa.RecordBatch | None = None


class Log:
    def __init__(self, logs: Store, chunk: str) -> None:
        self._logs, self._chunk = logs, chunk

    def _key(self, number: int) -> str:
        return f"{self._chunk}/{number:06d}"

    def numbers(self) -> list[int]:
        return sorted(map(int, self._logs.names(self._chunk)))

    def create(self, number: int, entry: Entry) -> bool:
        """False if another worker has written that entry."""
        body = b"" if entry.records is None else entry.records.serialize().to_pybytes()
        line = json.dumps([xxhash.xxh3_64_hexdigest(body), *entry.header]).encode()
        line = line.ljust(len(line) | 63) + b"\n"  # Arrow wants its buffers aligned.
        return self._logs.create(self._key(number), line + body, durable=bool(body)) is not None

    def header(self, number: int) -> Header | None:
        """None, here and below, if the entry has been deleted, or was torn by a power cut."""
        data = self._logs.get(self._key(number), range(_HEADER_BYTES)) or b""
        if len(data) == _HEADER_BYTES and b"\n" not in data:
            data = self._logs.get(self._key(number)) or b""
        return _parse(data.partition(b"\n")[0])[1]

    def entry(self, number: int) -> Entry | None:
        data = self._logs.get(self._key(number)) or b""
        start = data.find(b"\n") + 1
        (checksum, header), body = _parse(data[:start]), memoryview(data)[start:]
        if header is None or checksum != xxhash.xxh3_64_hexdigest(body):
            return None
        return Entry(header, pa.ipc.read_record_batch(pa.py_buffer(body), SCHEMA) if body else None)

    def entries(self, numbers: Iterable[int]) -> dict[int, Entry]:
        numbers = list(numbers)
        found = zip(numbers, self._logs.map(self.entry, numbers), strict=True)
        return {number: entry for number, entry in found if entry}

    def delete(self, numbers: Iterable[int]) -> None:
        self._logs.map(lambda number: self._logs.delete([self._key(number)]), list(numbers))
        self._logs.remove_if_empty(self._chunk)


def _parse(line: bytes) -> tuple[str, Header | None]:
    with suppress(ValueError, TypeError):
        checksum, *fields = json.loads(line)
        header = Header(*fields)
        key = header.key and (header.key[0], header.key[1])
        return checksum, header._replace(tally=Tally(*header.tally), key=key)
    return "", None
