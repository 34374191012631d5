"""Reaches any row of an indexed table, and stays there for the next."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from jobs.reader.formats.table import Batch, Details, Record, Table


class Cursor:
    def __init__(self, table: Table, details: Details) -> None:
        self._table, self._details = table, details
        self._firsts = list(accumulate(details["counts"], initial=0))
        self.rows = self._firsts.pop()
        self._block: int | None = None
        self._batches: Iterator[Batch] = iter(())
        self._batch: Batch = []
        self._start = 0  # The batch's first row.

    def records(self, rows: range) -> Iterator[Record]:
        row, stop = rows.start, min(rows.stop, self.rows)
        while row < stop:
            if not 0 <= row - self._start < len(self._batch):
                self._move_to(row)
            entries = self._batch[row - self._start : stop - self._start]
            row += len(entries)
            yield from map(self._table.parse, entries)

    def record(self, row: int) -> Record:
        return next(self.records(range(row, row + 1)))

    def _move_to(self, row: int) -> None:
        block = bisect_right(self._firsts, row) - 1
        if block != self._block or row < self._start:
            self._batches = self._table.batches(self._details, block)
            self._start, self._batch = self._firsts[block], []
        self._block = None  # If reading fails, the next call starts the block again.
        while row >= self._start + len(self._batch):
            self._start, self._batch = self._start + len(self._batch), []
            if (batch := next(self._batches, None)) is None:
                raise self._table.file.changed()
            self._batch = batch
        self._block = block
