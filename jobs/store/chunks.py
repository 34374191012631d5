"""How a run's samples are cut into chunks. A chunk is the unit of claiming, and becomes one Parquet file."""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Chunk(NamedTuple):
    """Some samples of each of a block of rows."""

    name: str
    rows: range
    samples: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.samples)


class Tier(NamedTuple):
    """From this block on, each chunk has this shape."""

    first_block: int
    first_row: int
    rows: int
    samples: int


def plan_tiers(size: int, largest: int, samples: int, blocks: int) -> list[Tier]:
    """Chunks of `size` samples for the first `blocks` blocks of rows, then ever larger ones.

    The shapes are fixed when a run begins, so they must also suit an input that grows a thousandfold.
    """
    tiers: list[Tier] = []
    first_block = first_row = 0
    while True:
        size = min(size, largest)
        rows = max(1, size // samples)
        # A chunk has room for more samples than are asked for today, as far as its bytes allow.
        tiers.append(Tier(first_block, first_row, rows, size if samples > size else largest // rows))
        if size == largest:
            return tiers
        count = blocks if len(tiers) == 1 else blocks // 2
        first_block, first_row, size = first_block + count, first_row + count * rows, size * 2


class Grid:
    """The chunks that hold the first `samples` samples of the first `rows` rows."""

    def __init__(self, tiers: Sequence[Tier], rows: int = sys.maxsize, samples: int = sys.maxsize) -> None:
        self._tiers, self._rows, self._samples = tiers[::-1], rows, samples

    def __iter__(self) -> Iterator[Chunk]:
        for block in self.blocks:
            yield from self.chunks_of(block)

    @property
    def blocks(self) -> range:
        return range(self.block_of(self._rows - 1) + 1)

    def block_of(self, row: int) -> int:
        tier = next(tier for tier in self._tiers if tier.first_row <= row)
        return tier.first_block + (row - tier.first_row) // tier.rows

    def rows_of(self, block: int) -> range:
        return self._shape(block)[0]

    def chunks_of(self, block: int) -> list[Chunk]:
        rows, width = self._shape(block)
        return [self._chunk(block, rows, start, width) for start in range(0, self._samples, width)]

    def chunk_of(self, row: int, sample: int) -> Chunk:
        rows, width = self._shape(block := self.block_of(row))
        return self._chunk(block, rows, sample - sample % width, width)

    def named(self, name: str) -> Chunk:
        """Its size is 0 if none of it is asked for."""
        block, _, column = name.partition("_")
        rows, width = self._shape(int(block))
        return self._chunk(int(block), rows, int(column or 0) * width, width)

    def _shape(self, block: int) -> tuple[range, int]:
        for tier in self._tiers:
            if tier.first_block <= block:
                break
        start = tier.first_row + (block - tier.first_block) * tier.rows
        return range(start, min(start + tier.rows, self._rows)), tier.samples

    def _chunk(self, block: int, rows: range, start: int, width: int) -> Chunk:
        name = f"{block:06d}_{start // width:05d}" if start else f"{block:06d}"
        return Chunk(name, rows, range(start, min(start + width, self._samples)))
