"""What is scored: a run's good samples, or the pictures that it is compared with.

Each score is stored with a digest of the sample that earned it, so it can never pass to another. Digests
cost a read of the images, and are compared only where the stamp of the run's files has changed since.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Protocol

import pyarrow as pa
import xxhash

from jobs.evaluation.records import Record
from jobs.reader.hashing import pictures_of
from jobs.reader.layout import Input
from jobs.store import Run
from jobs.store.chunks import Chunk, Tier, plan_tiers
from jobs.store.manifest import fingerprint_of
from jobs.store.schema import keys_of
from pipelines.contract import Key

_DIGESTED = ("prompt", "source", "think", "recaption", "text")
_PICTURES_IN_A_CHUNK = 64

Sample = tuple[Key, str, Record]  # With its digest.


class Samples(Protocol):
    @property
    def shape(self) -> tuple[list[Tier], int, int]:
        """The tiers, rows and samples of the run that holds their scores."""

    def stamp(self, rows: range) -> str:
        """Changes whenever this block's samples may have."""

    def count(self, chunk: Chunk) -> int: ...

    def read(self, chunk: Chunk, columns: Sequence[str]) -> Iterator[Sample]: ...


@dataclass(frozen=True)
class RunSamples:
    run: Run

    @property
    def shape(self) -> tuple[list[Tier], int, int]:
        return self.run.manifest.tiers, self.run.manifest.rows, self.run.manifest.samples

    def stamp(self, rows: range) -> str:
        files = self.run.block_stamp(self.run.grid.block_of(rows.start))
        return fingerprint_of([files, rows.stop, self.run.manifest.samples])

    def count(self, chunk: Chunk) -> int:
        return int(self.run.chunk_table(chunk, ["error"])["error"].null_count)

    def read(self, chunk: Chunk, columns: Sequence[str]) -> Iterator[Sample]:
        needed = list({"row", "sample", "error", "image", *_DIGESTED, *columns})
        for batch in self.run.chunk_batches(chunk, needed):
            records = batch.select(columns).to_pylist() if columns else repeat({}, len(batch))
            are_good = [error is None for error in batch["error"].to_pylist()]
            yield from compress(zip(keys_of(batch), _digests(batch), records, strict=True), are_good)

    def digests(self, chunk: Chunk) -> dict[Key, str]:
        return {key: digest for key, digest, _ in self.read(chunk, ())}


@dataclass(frozen=True)
class InputPictures:
    """Any input's pictures. Other pictures get another run of scores, so none of these goes stale."""

    input: Input

    @property
    def shape(self) -> tuple[list[Tier], int, int]:
        samples = self.input.source.samples
        return (
            plan_tiers(_PICTURES_IN_A_CHUNK, _PICTURES_IN_A_CHUNK, samples, 0),
            self.input.layout.rows,
            samples,
        )

    def stamp(self, rows: range) -> str:
        return "fixed"

    def count(self, chunk: Chunk) -> int:
        return chunk.size

    def read(self, chunk: Chunk, columns: Sequence[str]) -> Iterator[Sample]:
        for row in self.input.read(chunk.rows):
            for sample in chunk.samples:
                yield (row.index, sample), "", {"pictures": pictures_of(row, sample), "error": row.error}


def _digests(batch: pa.RecordBatch) -> list[str]:
    """Of each sample's image and texts, every one after its length. Stored scores depend on this recipe."""
    parts: list[Iterable[bytes]] = []
    for column in (batch["image"].field("bytes"), *(batch[name].view(pa.binary()) for name in _DIGESTED)):
        if column.null_count == len(column):
            parts.append(repeat(bytes(8), len(column)))
        else:
            cells = [cell or b"" for cell in column.to_pylist()]
            parts += [[len(cell).to_bytes(8) for cell in cells], cells]
    return [xxhash.xxh3_128_hexdigest(b"".join(sample))[:16] for sample in zip(*parts, strict=True)]
