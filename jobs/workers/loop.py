"""The worker's loop:

    claim a chunk -> read its rows -> load pictures -> [AR] -> [DiT] -> encode -> log -> Parquet

Each stage pulls from the one before it, so a chunk is claimed only when the engine has room, and the
engine does not drain at a chunk's end. The last three stages are the Writer's, on other threads.
"""

import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from PIL.Image import Image

from jobs.plan.plan import Plan
from jobs.reader.hashing import pictures_of, text_hash
from jobs.store.claims import Claim
from jobs.workers.failures import EngineCrashed, EngineLost, FailureStreaks
from jobs.workers.in_flight import InFlight
from jobs.workers.messages import Activity, Event, WorkerConfig
from jobs.workers.requests import (
    PendingSample,
    SharedThoughts,
    build_request,
    earlier_thought,
    load_pictures,
    prefetch_pictures,
    seed_for,
)
from jobs.workers.scheduler import Scheduler
from jobs.workers.writer import Writer
from pipelines.contract import Request, Result
from pipelines.device_names import device_name
from pipelines.topology import Engines, with_thought
from prompt_utils.errors import RowError, SettingsError

# After this many workers have died on a chunk, the samples that they had started run one at a time.
# A sample that then kills as many more is stored as failed.
DEATHS_BEFORE_ISOLATION = 2


class Pass:
    """One pass over a run: its missing samples, and with `retry` those that failed in another attempt."""

    def __init__(
        self,
        plan: Plan,
        config: WorkerConfig,
        engines: Engines,
        scheduler: Scheduler,
        writer: Writer,
        report: Callable[[Event], None],
        *,
        retry: bool,
    ) -> None:
        self._plan = replace(plan, task=replace(plan.task, window=_window(plan, config.peers)))
        self._steps = self._plan.steps
        self._engines, self._scheduler, self._writer, self._report = engines, scheduler, writer, report
        self._retry, self._attempt = retry, config.attempt
        self._thoughts = plan.thoughts and SharedThoughts(plan.thoughts.run)
        self._streaks = FailureStreaks(plan.run)
        self._has_crashed = False

    def run(self) -> None:
        samples = self._claimed_samples()
        if self._plan.task.preset.takes_images:
            samples = prefetch_pictures(samples)
        for alone, group in itertools.groupby(samples, attrgetter("runs_alone")):
            if alone:
                for sample in group:
                    self._generate_alone(sample)
            else:
                self._generate_together(group)

    # Claim a chunk, and read its rows.

    def _claimed_samples(self) -> Iterator[PendingSample]:
        job_seed = self._plan.run.manifest.settings["seed"]
        for claim in self._scheduler.claims(retry=self._retry):
            keys = claim.keys_to_do(retry_unless_in=self._attempt if self._retry else None)
            self._writer.expect(claim, len(keys))
            suspects = self._suspects(claim, keys)
            rows = self._plan.input.read(range(keys[0][0], keys[-1][0] + 1)) if keys else iter(())
            row = None
            for key in keys:
                if claim.is_lost:
                    break
                while row is None or row.index < key[0]:
                    row = next(rows)
                yield PendingSample(claim, row, key, seed_for(job_seed, row, key[1]), key in suspects)

    def _suspects(self, claim: Claim, keys: list[tuple[int, int]]) -> set[tuple[int, int]]:
        """Samples start in order, so those that a dead worker had in flight are the first that are left."""
        batch_sizes = (stage.batch_size or 0 for stage in self._plan.task.stages.values())
        in_flight = (
            max(self._plan.task.window, *batch_sizes) if claim.deaths >= DEATHS_BEFORE_ISOLATION else 0
        )
        return {*keys[:in_flight], *claim.trials}

    # Load the pictures, and make the request.

    def _requests(self, samples: Iterable[PendingSample]) -> Iterator[tuple[PendingSample, Request]]:
        """A sample that cannot run is stored as failed here, and never reaches an engine."""
        for sample in samples:
            try:
                request = self._request(sample)
            except RowError as error:
                self._store(sample, Result(sample.key, error=str(error)), by_engine=False)
            else:
                self._streaks.has_read_a_row = True
                yield sample, request

    def _request(self, sample: PendingSample) -> Request:
        row, number = sample.row, sample.key[1]
        images: Sequence[Image] = ()
        if row.error:
            raise RowError(row.error)
        if row.earlier and (thought := earlier_thought(row, number, self._steps)):
            sample.thought = _unless_failed(thought)
        sample.input_hash = text_hash(row, number)
        if (row.images or row.earlier) and (refs := pictures_of(row, number)):
            images, digest, sample.input_stamp = (
                sample.pictures.result() if sample.pictures else load_pictures(refs)
            )
            sample.input_hash += f":{digest}"
        if self._thoughts:
            sample.thought = _unless_failed(self._thoughts.of(sample))
        return build_request(row, number, sample.seed, images, sample.thought, self._steps)

    # Generate.

    def _generate_together(self, samples: Iterator[PendingSample]) -> None:
        requests = self._requests(samples)
        while True:
            try:
                return self._stream(requests)
            except EngineCrashed as crash:
                suspects = crash.samples
            # Any of them may be the cause.
            for sample in suspects:
                self._generate_alone(sample)

    def _generate_alone(self, sample: PendingSample) -> None:
        """On an engine that has not crashed, so that a crash can only be this sample's fault."""
        error = self._streaks.hopeless(sample)
        if (deaths := sample.claim.trials[sample.key]) >= DEATHS_BEFORE_ISOLATION:
            error = f"crashed or hung the worker: {deaths} times when run alone"
        if error:
            return self._store(sample, Result(sample.key, error=error), by_engine=False)
        self._load_engines()
        with self._writer.trial(sample):
            try:
                self._stream(self._requests([sample]))
            except EngineCrashed as crash:
                self._writer.add(sample, Result(sample.key, error=f"crashed the engine: {crash}"))
                self._streaks.note_crash(sample, str(crash))

    def _stream(self, requests: Iterator[tuple[PendingSample, Request]]) -> None:
        """Raises EngineCrashed, with the samples in flight, if the engine raises."""
        if self._plan.thoughts and not self._plan.task.dit:
            for thought_of, _ in requests:  # The shared thought is all that this point asks for.
                assert thought_of.thought
                self._store(thought_of, thought_of.thought)
            return
        if (first := next(requests, None)) is None:
            return
        self._load_engines()
        in_flight = InFlight(itertools.chain([first], requests), self._plan.task.devices_used)
        for result in self._results(in_flight):
            # An engine may answer twice. The first answer is kept.
            if sample := in_flight.finish(result.key):
                if self._plan.task.dit and result.image is None and result.error is None:
                    result.error = "no image: the engine returned none"
                self._store(sample, with_thought(result, sample.thought) if sample.thought else result)
        in_flight.require_all_answered()

    def _results(self, in_flight: InFlight) -> Iterator[Result]:
        try:
            yield from self._engines.stream(self._steps, in_flight.requests())
        except Exception as error:
            if isinstance(error, SettingsError) or not in_flight.samples or in_flight.error:
                raise in_flight.error or error from None
            traceback.print_exc()
            reason = f"{type(error).__name__}: {error}"
        else:
            return
        # Outside the handler, where no traceback keeps the dead engine's memory.
        self._has_crashed = True
        self._engines.discard()
        raise EngineCrashed(reason, in_flight.abandon())

    def _load_engines(self) -> None:
        directory = self._plan.run.directory
        if not self._engines.has_loaded(self._steps):
            self._report(Activity(directory, "loading", " and ".join(step.label for step in self._steps)))
            try:
                self._engines.load(self._steps)
            except Exception as error:
                if self._has_crashed:
                    raise EngineLost from error
                raise
        # After the load, since the files may have changed during it, and for a LoRA, which loads later.
        self._plan.require_same_model()
        self._writer.records.device_name = device_name(self._plan.task.platform)
        self._report(Activity(directory, "generating"))

    # Encode, log and publish.

    def _store(self, sample: PendingSample, result: Result, *, by_engine: bool = True) -> None:
        self._writer.add(sample, result)
        self._streaks.note(sample, result.error, by_engine)


def _unless_failed(thought: Result) -> Result:
    if thought.error:
        raise RowError(thought.error)
    return thought


def _window(plan: Plan, peers: int) -> int:
    """Wide enough to batch well, but no worker of many may hold a large share of the job."""
    widest = 32 if plan.task.dit and plan.task.preset.draws else 512
    if peers == 1:
        return widest
    return max(1, min(widest, plan.run.manifest.rows * plan.run.manifest.samples // (4 * peers)))
