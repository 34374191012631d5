"""Comparing a run's finished samples with today's input, by size and time before content."""

from collections.abc import Iterator

from jobs.reader.hashing import COMPARED_COLUMNS, difference
from jobs.reader.layout import Input
from jobs.reader.rows import Row
from jobs.store import Run
from jobs.store.chunks import Chunk
from jobs.store.progress import list_parts
from jobs.store.run import DamagedPart


def first_changed_row(run: Run, input: Input, *, remember: bool) -> str | None:
    """Names a finished row whose input is no longer what it was made from, if there is one."""
    whole = run.in_full()
    logged, summaries = set(run.logged_chunks()), list_parts(run, audit=True)
    confirmed = {}
    for name in sorted(logged | summaries.keys()):
        chunk, summary = whole.grid.named(name), summaries.get(name)
        stamp = summary and input.layout.stamp(range(chunk.rows.start, summary.tally.last_row + 1))
        is_shorter = summary is not None and summary.tally.last_row >= input.layout.rows
        files_touched = name in logged or summary is None or summary.read_from != stamp or is_shorter
        if files_touched or input.source.names_pictures:
            if change := next(_changes(whole, chunk, input, files_touched), None):
                return change
            if summary and stamp and summary.version and summary.read_from != stamp:
                confirmed[name] = summary._replace(read_from=stamp)
    if remember:
        run.catalog.update(confirmed)
    return None


def _changes(run: Run, chunk: Chunk, input: Input, files_touched: bool) -> Iterator[str]:
    try:
        table = run.chunk_table(chunk, COMPARED_COLUMNS)
    except DamagedPart:
        table = run.salvage(chunk.name).select(COMPARED_COLUMNS)
    records = [record for record in table.to_pylist() if record["error"] is None]
    if not records:
        return
    rows = input.read(range(records[0]["row"], records[-1]["row"] + 1))
    row: Row | None = None
    compared = None
    for record in records:
        while row is None or row.index < record["row"]:
            if (row := next(rows, None)) is None:
                yield f"row {record['row']} (id {record['id']!r:.80}): the input no longer has it"
                return
        # A row's samples are mostly made from the same input, which need be compared only once.
        made_from = (row.index, record["input_hash"], record["input_stamp"], record["source"])
        if made_from == compared and not row.earlier:
            continue
        if reason := difference(row, record, files_touched=files_touched) or run.misread(row):
            yield f"row {row.index} ({row.place}): {reason}"
        compared = made_from
