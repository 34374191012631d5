"""An append-only file of finished rows that survives a torn tail."""

import os
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from jobs.store.schema import SCHEMA

SUFFIX = ".journal"
_HEADER = struct.Struct("<QQ")  # Each frame is its length, its CRC-32 and one Arrow record batch.
_SYNC_SECONDS = 1.0


class Journal:
    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        self._synced = time.monotonic()

    def append(self, batch: pa.RecordBatch) -> None:
        """Once this returns, the rows outlive the process."""
        frame = batch.serialize()
        self._file.write(_HEADER.pack(len(frame), zlib.crc32(frame)))
        self._file.write(frame)
        self._file.flush()
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def close(self) -> None:
        self._file.close()


def read_journal(path: Path, *, verify: bool = True) -> Iterator[pa.RecordBatch]:
    """Map the whole frames into memory. Without `verify`, image bytes are never touched."""
    with pa.memory_map(str(path)) as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if not 0 < length <= file.size() - file.tell():
                return
            frame = file.read_buffer(length)
            if verify and zlib.crc32(frame) != checksum:
                return
            try:
                yield pa.ipc.read_record_batch(frame, SCHEMA)
            except (pa.ArrowException, OSError, EOFError):
                return
