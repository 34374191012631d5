"""Hashes of an input that do not depend on where it lies."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

WHOLE_BYTES = 1 << 30
BLOCK_BYTES = 1 << 16


def digest_of(parts: Iterable[str | bytes]) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8))
        state.update(data)
    return state.hexdigest()


def digest_files(paths: Sequence[Path]) -> str:
    """Hash every byte of up to a gigabyte. Of more, hash the sizes and a quarter gigabyte, evenly spread."""
    total = sum(path.stat().st_size for path in paths)
    stride = BLOCK_BYTES if total <= WHOLE_BYTES else BLOCK_BYTES * 4 * total // WHOLE_BYTES
    return digest_of(block for path in paths for block in _blocks(path, stride))


def _blocks(path: Path, stride: int) -> Iterator[bytes]:
    size = path.stat().st_size
    yield size.to_bytes(8)
    with path.open("rb", buffering=0) as file:
        for offset in (*range(0, size, stride), max(size - BLOCK_BYTES, 0)):
            file.seek(offset)
            yield file.read(BLOCK_BYTES)
