"""A shift: one pass over the input, generating the samples of whichever chunks can be claimed."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from jobs.plan.plan import Plan
from jobs.reader import open_source
from jobs.reader.rows import Row
from jobs.reader.settings import DataSettings
from jobs.workers.claims import Claim, try_claim
from jobs.workers.events import Activity, Event, Orders, Saved
from jobs.workers.recorder import Recorder, Ticket
from jobs.workers.requests import SharedThoughts, build_request, earlier_thought, seed_for, with_images
from pipelines.contract import Key, Request, Result
from pipelines.topology import Engines, with_thought
from prompt_utils.errors import RowError, SettingsError

# A sample that was in flight at this many deaths runs alone, and is given up after as many more.
DEATHS_BEFORE_ISOLATION = 2
FIRST_ROWS = 50  # If these all fail, something is wrong with the job and not with its rows.


class JobError(RuntimeError):
    """The job cannot go on, and the message says all there is to say."""


class Shift:
    """Generates the missing samples, and with `retrying` also those that failed in another attempt."""

    def __init__(
        self, plan: Plan, orders: Orders, engines: Engines, report: Callable[[Event], None], *, retrying: bool
    ) -> None:
        self._run, self._orders, self._engines, self._report = plan.run, orders, engines, report
        self._retrying = retrying
        self._settings = plan.run.manifest.settings
        self._task = replace(plan.task, window=_window(plan, orders.peers))
        self._steps = replace(plan, task=self._task).steps
        self._thoughts = plan.thoughts and SharedThoughts(plan.thoughts.run)
        self.recorder = Recorder(
            self._settings.get("output.image_format"),
            orders.attempt,
            lambda done, failed: report(Saved(plan.run.directory, done, failed)),
        )
        self.claimed = 0
        self._todo: dict[Key, tuple[Claim, int]] = {}  # With the deaths that it was present at.
        self._in_flight: dict[Key, Ticket] = {}
        self._suspects: list[tuple[Request, Ticket]] = []
        self._failed_rows: set[int] | None = None if retrying else set()  # None once a row has succeeded.

    @property
    def unread(self) -> int:
        """Claimed samples whose rows the input has not given."""
        return len(self._todo)

    def work(self) -> None:
        self._generate(self._requests())
        for request, ticket in self._suspects:
            self.recorder.flush()  # Or a crash would count against the samples before it too.
            try:
                self._generate([(request, ticket)])
            except Exception as error:
                if self._in_flight.pop(request.key, None) and not isinstance(error, SettingsError):
                    self.recorder.add(ticket, Result(request.key, error=f"crashed the engine: {error!r}"))
                raise

    def _generate(self, work: Iterable[tuple[Request, Ticket]]) -> None:
        work = iter(work)
        if (first := next(work, None)) is None:
            return
        directory = self._run.directory
        self._report(Activity(directory, "loading", " and ".join(step.label for step in self._steps)))
        self._engines.load(self._steps)
        self._report(Activity(directory, "generating"))
        for result in self._engines.stream(self._steps, self._start(itertools.chain([first], work))):
            if (ticket := self._in_flight.pop(result.key, None)) is None:
                raise JobError(f"The engine returned {result.key} twice, or was never asked for it.")
            if self._task.dit and result.image is None and result.error is None:
                result.error = "no image: the engine returned none"
            self._finish(ticket, with_thought(result, ticket.thought) if ticket.thought else result)
        if self._in_flight or any(work):
            raise JobError("The engine ended without a result for every request.")

    def _start(self, work: Iterable[tuple[Request, Ticket]]) -> Iterator[Request]:
        for request, ticket in work:
            ticket.claim.note_start(request.key)
            self._in_flight[request.key] = ticket
            yield request

    def _finish(self, ticket: Ticket, result: Result) -> None:
        self.recorder.add(ticket, result)
        if result.error is None:
            self._failed_rows = None
        elif self._failed_rows is not None:
            self._failed_rows.add(ticket.row.index)
            self._stop_if_all_fail(ticket, result.error)

    def _stop_if_all_fail(self, ticket: Ticket, error: str) -> None:
        failed = self._failed_rows or ()
        if len(failed) < FIRST_ROWS:
            return
        # Bad rows fail at once, while good rows before them may still be in the engine.
        earliest = min(self._in_flight, default=None)
        if earliest and sum(row < earliest[0] for row in failed) < FIRST_ROWS:
            return
        self._failed_rows = None
        if not self._run.progress().done:
            raise JobError(
                f"The first {FIRST_ROWS} rows all failed. The last, {ticket.row.place}, with: {error}\n"
                "If only these rows are at fault, the same command goes on from here."
            )

    def _requests(self) -> Iterator[tuple[Request, Ticket]]:
        """Samples that cannot run are recorded here, and never reach an engine."""
        samples = self._samples()
        loaded = (
            with_images(samples) if self._task.preset.takes_images else ((*pair, None) for pair in samples)
        )
        seed = self._settings["seed"]
        for row, sample, images in loaded:
            key = (row.index, sample)
            claim, deaths = self._todo.pop(key)
            thought = self._thoughts[key] if self._thoughts else earlier_thought(row, sample, self._steps)
            ticket = Ticket(claim, row, seed_for(seed, row, sample), thought)
            try:
                if error := row.error or (thought and thought.error):
                    raise RowError(error)
                if deaths >= 2 * DEATHS_BEFORE_ISOLATION:
                    raise RowError(f"crashed or hung the worker: {deaths} times, also when run alone")
                if thought and not self._task.dit:
                    self._finish(ticket, thought)
                    continue
                request = build_request(
                    row, sample, ticket.seed, images.result() if images else (), thought, self._steps
                )
            except RowError as error:
                self._finish(ticket, Result(key, error=str(error)))
                continue
            if deaths >= DEATHS_BEFORE_ISOLATION:
                self._suspects.append((request, ticket))
            else:
                yield request, ticket

    def _samples(self) -> Iterator[tuple[Row, int]]:
        spans = self._claim_spans()
        if (first := next(spans, None)) is None:
            return
        manifest = self._run.manifest
        data = DataSettings(**manifest.data)
        source = open_source(data, self._settings.get("prompt"), self._task.preset.takes_images)
        if source.digest() != self._settings["data.contents"]:
            raise SettingsError(
                f"{data.path} has changed since the run began. Restore it, or start a new run."
            )
        for row in source.read(itertools.chain([first], spans)):
            yield from (
                (row, sample) for sample in range(manifest.samples) if (row.index, sample) in self._todo
            )

    def _claim_spans(self) -> Iterator[range]:
        leftovers = self._run.claimed_chunks() if self._retrying else set()
        for chunk in self._run.chunks:
            if (chunk in leftovers or self._needs_work(chunk)) and (
                claim := try_claim(self._run, chunk, self._orders.presence)
            ):
                self.claimed += 1
                keys, deaths = self._keys_to_do(chunk), claim.starts()
                self._todo |= {key: (claim, deaths.get(key, 0)) for key in keys}
                self.recorder.expect(claim, len(keys))
                if keys:
                    yield range(keys[0][0], keys[-1][0] + 1)

    def _needs_work(self, chunk: int) -> bool:
        tally = self._run.saved_tally(chunk)
        if tally.records < len(self._run.span(chunk)) * self._run.manifest.samples:
            return True
        return self._retrying and bool(tally.failures) and bool(self._keys_to_do(chunk))

    def _keys_to_do(self, chunk: int) -> list[Key]:
        columns = self._run.chunk_table(chunk, ["row", "sample", "failed_in"]).to_pydict().values()
        settled = {
            (row, sample)
            for row, sample, failed_in in zip(*columns, strict=True)
            if failed_in in (None, self._orders.attempt) or not self._retrying
        }
        keys = itertools.product(self._run.span(chunk), range(self._run.manifest.samples))
        return [key for key in keys if key not in settled]


def _window(plan: Plan, peers: int) -> int:
    """Wide enough to batch well, but no worker of many may hold a large share of the job."""
    widest = 32 if plan.task.dit and plan.task.preset.draws else 512
    if peers == 1:
        return widest
    return max(1, min(widest, plan.run.manifest.rows * plan.run.manifest.samples // (4 * peers)))
