"""The worker's loop:

    claim a chunk -> read its rows -> load pictures -> [AR] -> [DiT] -> encode -> log -> Parquet

Each stage pulls from the one before it, so a chunk is claimed only when the engine has room, and the
engine does not drain at a chunk's end. The last three stages are the Writer's, on other threads.

After a crash, the samples that were in flight run one at a time, so that only the culprit fails.

A thought is the AR stage's output. It comes from this job's own engine, from an earlier run that is the
input, or from the AR run that a sweep's points share.
"""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from PIL.Image import Image

from jobs.plan.plan import Plan
from jobs.reader.hashing import input_hash, pictures_of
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
from pipelines.contract import EngineUnavailable, Key, Request, Result
from pipelines.device_names import device_name
from pipelines.topology import Engines, with_thought
from prompt_utils.errors import RowError, SettingsError

DEATHS_BEFORE_ISOLATION = 2  # Of workers on one chunk. One death is more likely a preemption.
DEATHS_BEFORE_FAILING = 2  # Of workers that ran one sample alone.


class Pass:
    """Generates a run's missing samples, until no chunk is free.

    With `retry`, it also takes those that failed in another attempt: another command or Slurm array.
    """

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
        task = replace(plan.task, window=_max_in_flight(plan, config.peers))
        self._plan = replace(plan, task=task)
        self._steps = self._plan.steps
        self._engines, self._scheduler, self._writer, self._report = engines, scheduler, writer, report
        self._retry, self._attempt = retry, config.attempt
        self._shared_thoughts = plan.thoughts and SharedThoughts(plan.thoughts.run)
        self._streaks = FailureStreaks(plan.run)
        self._has_crashed = False

    def run(self) -> None:
        samples = self._claimed_samples()
        if self._plan.task.reads_pictures:
            samples = prefetch_pictures(samples)
        # Normally there is one group, which is the whole pass.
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
            keys = claim.keys_to_do(retry=self._retry, attempt=self._attempt)
            self._writer.expect(claim, len(keys))
            if not keys:
                continue
            suspects = self._suspects(claim, keys)
            (first_row, _), (last_row, _) = keys[0], keys[-1]
            rows = self._plan.input.read(range(first_row, last_row + 1))
            row = next(rows)
            for key in keys:
                if claim.is_lost:
                    break
                index, sample = key
                while row.index < index:
                    row = next(rows)
                yield PendingSample(claim, row, key, seed_for(job_seed, row, sample), key in suspects)

    def _suspects(self, claim: Claim, keys: list[Key]) -> set[Key]:
        """Samples start in order, so those that a dead worker had in flight are the first that are left."""
        task = self._plan.task
        count = max(task.window, *(stage.batch_size or 0 for stage in task.stages.values()))
        return {*(keys[:count] if claim.deaths >= DEATHS_BEFORE_ISOLATION else ()), *claim.solo_deaths}

    # Load the pictures, and make the request.

    def _requests(self, samples: Iterable[PendingSample]) -> Iterator[tuple[PendingSample, Request]]:
        """A sample that cannot run is stored as failed here, and never reaches an engine."""
        for sample in samples:
            try:
                request = self._prepare(sample)
            except RowError as error:
                self._store(sample, Result(sample.key, error=str(error)), by_engine=False)
            else:
                self._streaks.note_readable_row()
                yield sample, request

    def _prepare(self, sample: PendingSample) -> Request:
        """Makes the request, and notes on the sample what it was made from."""
        row, number = sample.row, sample.key[1]
        images: Sequence[Image] = ()
        if row.error:
            raise RowError(row.error)
        if row.earlier and (thought := earlier_thought(row, number, self._steps)):
            sample.thought = _unless_failed(thought)
        digest = None
        if refs := pictures_of(row, number):
            pictures = sample.pictures.result() if sample.pictures else load_pictures(refs)
            images, digest, sample.input_stamp = pictures
        sample.input_hash = input_hash(row, number, digest)
        if self._shared_thoughts:
            sample.thought = _unless_failed(self._shared_thoughts.of(sample))
        return build_request(row, number, sample.seed, images, sample.thought, self._steps)

    # Generate.

    def _generate_together(self, samples: Iterator[PendingSample]) -> None:
        requests = self._requests(samples)
        while True:
            try:
                return self._generate(requests)  # After a crash, it goes on where `requests` has got to.
            except EngineCrashed as crash:
                suspects = crash.samples
            for sample in suspects:
                self._generate_alone(sample)

    def _generate_alone(self, sample: PendingSample) -> None:
        """On an engine that has not crashed, so that a crash can only be this sample's fault."""
        error = self._streaks.error_if_given_up(sample)
        if len(deaths := sample.claim.solo_deaths.get(sample.key, [])) >= DEATHS_BEFORE_FAILING:
            error = f"crashed or hung the worker: {len(deaths)} times when run alone"
            # An earlier command may have been killed from outside. Its failures get another try, last of all.
            sample.failed_in = None if self._retry else deaths[-1]
        if error:
            return self._store(sample, Result(sample.key, error=error), by_engine=False)
        self._ensure_ready()
        with self._writer.trial(sample):
            try:
                self._generate(self._requests([sample]))
            except EngineCrashed as crash:
                self._store(sample, Result(sample.key, error=f"crashed the engine: {crash}"))
                self._streaks.note_crash(sample, str(crash))

    def _generate(self, requests: Iterator[tuple[PendingSample, Request]]) -> None:
        """Raises EngineCrashed, with the samples in flight, if the engine raises."""
        if not self._steps:
            return self._copy_thoughts(sample for sample, _ in requests)
        if (first := next(requests, None)) is None:
            return  # A worker with nothing to do loads no model.
        self._ensure_ready()
        in_flight = InFlight(
            self._once_checked(itertools.chain([first], requests)), self._plan.task.devices_used
        )
        for result in self._run_engine(in_flight):
            # An engine may answer twice. The first answer is kept.
            if sample := in_flight.finish(result.key):
                if self._plan.task.dit and result.image is None and result.error is None:
                    result.error = "no image: the engine returned none"
                self._store(sample, with_thought(result, sample.thought) if sample.thought else result)
        in_flight.require_all_answered()

    def _once_checked(
        self, requests: Iterator[tuple[PendingSample, Request]]
    ) -> Iterator[tuple[PendingSample, Request]]:
        """An engine has read a point's weights by the time that it asks for a request."""
        self._plan.require_same_model()
        yield from requests

    def _run_engine(self, in_flight: InFlight) -> Iterator[Result]:
        try:
            yield from self._engines.stream(self._steps, in_flight.requests())
        except Exception as error:
            is_no_samples_fault = (
                isinstance(error, SettingsError | EngineUnavailable) or not in_flight.samples
            )
            if is_no_samples_fault or in_flight.error:
                raise
            print(self._writer.records.without_secrets(traceback.format_exc()), file=sys.stderr)
            reason = f"{type(error).__name__}: {error}"
        else:
            return
        # Outside the handler, where no traceback keeps the dead engine's memory.
        self._has_crashed = True
        self._engines.discard()
        raise EngineCrashed(reason, in_flight.abandon())

    def _ensure_ready(self) -> None:
        """Checks that the model's files are still the run's, and loads the engines unless they are loaded."""
        directory = self._plan.run.directory
        self._plan.require_same_model()
        if not self._engines.has_loaded(self._steps):
            self._report(Activity(directory, "loading", " and ".join(step.label for step in self._steps)))
            if self._has_crashed:
                self._load_after_crash()
            else:
                self._writer.note_on_claims("loading")  # A death meanwhile is no sample's fault.
                self._engines.load(self._steps)
                self._writer.note_on_claims("loaded")
        self._writer.records.device_name = device_name(self._plan.task.platform)
        self._report(Activity(directory, "generating"))

    def _load_after_crash(self) -> None:
        try:
            self._engines.load(self._steps)
        except Exception as error:
            raise EngineLost from error

    def _copy_thoughts(self, samples: Iterable[PendingSample]) -> None:
        """For a point under `topology=ar`, the sweep's shared thoughts are the results."""
        for sample in samples:
            assert sample.thought
            self._store(sample, sample.thought)

    # Encode, log and publish.

    def _store(self, sample: PendingSample, result: Result, *, by_engine: bool = True) -> None:
        self._writer.add(sample, result)
        self._streaks.note(sample, result.error, by_engine)


def _unless_failed(thought: Result) -> Result:
    if thought.error:
        raise RowError(thought.error)
    return thought


def _max_in_flight(plan: Plan, peers: int) -> int:
    """Wide enough to batch well, but no worker of many may hold a large share of the job."""
    widest = 32 if plan.task.dit and plan.task.preset.draws else 512
    if peers == 1:
        return widest
    return max(1, min(widest, plan.run.manifest.rows * plan.run.manifest.samples // (4 * peers)))
