"""The counts of a chunk's records, which are stored beside them so that counting reads no rows."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from jobs.store.chunks import Chunk
from jobs.store.schema import cause_of

TALLY_COLUMNS = (
    *("row", "sample", "error", "failed_in", "warnings"),
    *("finish_reason", "output_tokens", "device_seconds"),
)
_MOST_CAUSES = 30


class Tally(NamedTuple):
    records: int = 0
    last_row: int = -1
    last_sample: int = -1
    cut: int = 0  # Replies that reached their token limit.
    output_tokens: int = 0
    device_seconds: float = 0.0
    failures: dict[str, int] | None = None  # By cause, as are the warnings.
    warnings: dict[str, int] | None = None
    failed_in: list[str] | None = None  # The attempts that recorded the failures.

    @classmethod
    def of(cls, records: pa.Table | pa.RecordBatch) -> "Tally":
        def present(name: str) -> list:
            column = records[name]
            return [] if column.null_count == len(column) else list(filter(None, column.to_pylist()))

        if not len(records):
            return cls()
        return cls(
            len(records),
            max(present("row"), default=0),
            max(present("sample"), default=0),
            present("finish_reason").count("length"),
            sum(present("output_tokens")),
            sum(present("device_seconds")),
            _commonest(Counter(map(cause_of, present("error")))),
            _commonest(Counter(cause for row in present("warnings") for cause in set(map(cause_of, row)))),
            sorted(set(present("failed_in"))) or None,
        )

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        records, rows, samples, cut, tokens, seconds, failures, warnings, attempts = zip(
            cls(), *tallies, strict=True
        )
        return cls(
            sum(records),
            max(rows),
            max(samples),
            sum(cut),
            sum(tokens),
            sum(seconds),
            _added(failures),
            _added(warnings),
            sorted({attempt for some in filter(None, attempts) for attempt in some}) or None,
        )

    def is_within(self, chunk: Chunk) -> bool:
        """Whether it counts only records that are asked for. An earlier command may have asked for more."""
        return self.last_row < chunk.rows.stop and self.last_sample < chunk.samples.stop


def _added(counts: Iterable[dict[str, int] | None]) -> dict[str, int] | None:
    total = Counter[str]()
    for some in filter(None, counts):
        total.update(some)
    return _commonest(total)


def _commonest(counts: Counter[str]) -> dict[str, int] | None:
    """An engine may word every error anew, and a tally must stay small."""
    kept = Counter(dict(counts.most_common(_MOST_CAUSES)))
    return dict(kept + Counter({"other causes": counts.total() - kept.total()})) or None
