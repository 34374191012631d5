"""How far a run has come, from a few listings and the catalog."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from jobs.store.catalog import PartSummary
from jobs.store.chunks import Chunk
from jobs.store.log import Header
from jobs.store.run import DATA, DamagedPart, Run
from jobs.store.tally import TALLY_COLUMNS, Tally

_FEW_LOGS = 32
_PART = re.compile(r"train-(\d{6,}(?:_\d{5,})?)\.parquet")


@dataclass(frozen=True)
class Progress:
    """Counts of samples. Failures and warnings are by cause."""

    wanted: int
    done: int
    failures: Counter[str]
    warnings: Counter[str]
    complete: bool  # Every wanted sample, good or failed, is in `data/`.
    cut: int  # Replies that reached their token limit.
    output_tokens: int
    device_seconds: float
    damaged: list[str]  # Files that were published, and are gone or cannot be read.

    @property
    def failed(self) -> int:
        return self.failures.total()

    @property
    def missing(self) -> int:
        return self.wanted - self.done - self.failed

    @property
    def is_finished(self) -> bool:
        return self.complete and not self.failed


def list_parts(run: Run, *, audit: bool) -> dict[str, PartSummary]:
    """Every chunk that has or had a file. An audit also asks for each file's size and time."""
    catalog = run.catalog.read()
    stats = run.directory.stats(DATA) if audit else {}
    summaries, unknown = {}, []
    for name in stats if audit else run.directory.names(DATA):
        if match := _PART.fullmatch(name):
            summary = catalog.pop(match[1], None)
            if summary and (not audit or summary.version == stats[name].version):
                summaries[match[1]] = summary
            else:
                unknown.append((match[1], summary is not None))
    # A file that has changed behind the catalog's back is read whole.
    inspected = run.directory.map(lambda part: run.inspect_part(part[0], thoroughly=part[1]), unknown)
    fresh = {chunk: summary for (chunk, _), summary in zip(unknown, inspected, strict=True) if summary}
    run.catalog.update(fresh)
    return summaries | fresh | {chunk: PartSummary("", is_damaged=True) for chunk in catalog}


def published_tally(run: Run, chunk: Chunk, summary: PartSummary | None) -> Tally:
    """Of the wanted records in the chunk's file."""
    if summary is None or summary.tally.is_within(chunk):
        return summary.tally if summary else Tally()
    with suppress(DamagedPart):
        return Tally.of(run.chunk_table(chunk, TALLY_COLUMNS, logged=False))
    return Tally()


def progress_of(run: Run, *, audit: bool = True, quick: bool = False) -> Progress:
    """`quick` is for a worker among many: it counts unpublished records only if few chunks have any."""
    # The logs are read first: a file that is published meanwhile then hides no record.
    logged = run.logged_chunks()
    if has_unpublished := quick and len(logged) > _FEW_LOGS:
        logged = []
    last_entries = dict(zip(logged, run.directory.map(run.last_entry, logged), strict=True))
    summaries = list_parts(run, audit=audit)
    tallies, damaged, published = [], [], 0
    for name in summaries.keys() | last_entries.keys():
        chunk, summary = run.grid.named(name), summaries.get(name)
        if not (chunk.rows and chunk.samples):
            continue
        tally = published_tally(run, chunk, summary)
        published += tally.records
        if summary and summary.is_damaged:
            damaged.append(run.part_key(name))
        elif name in last_entries and (with_log := _with_log(run, chunk, summary, *last_entries[name])):
            tally, has_unpublished = with_log, True
        tallies.append(tally)
    total, wanted = Tally.total(tallies), run.manifest.rows * run.manifest.samples
    failures = Counter(total.failures)
    return Progress(
        wanted,
        total.records - failures.total(),
        failures,
        Counter(total.warnings),
        published == wanted and not has_unpublished,
        total.cut,
        total.output_tokens,
        total.device_seconds,
        sorted(damaged),
    )


def _with_log(
    run: Run, chunk: Chunk, summary: PartSummary | None, number: int, header: Header | None
) -> Tally | None:
    """The chunk's tally, if its log holds records that its file does not."""
    log_end = summary.log_end if summary else 0
    if number < log_end or (header and not header.logged):
        return None
    if header and header.based_on == log_end and header.tally.is_within(chunk):
        return header.tally
    with suppress(DamagedPart):
        return Tally.of(run.chunk_table(chunk, TALLY_COLUMNS))
    return None
