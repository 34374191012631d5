"""Telling a job that cannot go on from a few bad rows."""

from jobs.store import Run, progress_of
from jobs.store.schema import cause_of
from jobs.workers.requests import PendingSample

LIKE_FAILURES = 50  # So many rows in a row, failing for one cause, mean that the job is at fault.
_FAILED_SAMPLES = 500  # The same for samples, whatever their rows and causes.
_LIKE_CRASHES = 5  # Fewer, since the model is loaded again after each.
_CRASHES_OF_ONE_ROW = 3
_GOING_ON = "If only these rows are at fault, the same command goes on from here."


class JobError(RuntimeError):
    """The job cannot go on, and the message says all there is to say."""


class EngineCrashed(Exception):
    """The engine raised while it held these samples. It has been closed."""

    def __init__(self, reason: str, samples: list[PendingSample]) -> None:
        super().__init__(reason)
        self.samples = samples


class EngineLost(Exception):
    """A crashed engine cannot be loaded again in this process, as after a CUDA error."""


class FailureStreaks:
    """The failures since the last good sample. Those of samples that had failed before are no news."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_read_a_row = False
        self._failed_samples = 0
        self._rows_by_cause: dict[str, set[int]] = {}
        self._crashes: list[tuple[int, str]] = []

    def note_readable_row(self) -> None:
        self._has_read_a_row = True

    def note(self, sample: PendingSample, error: str | None, by_engine: bool) -> None:
        if error is None:
            if self._rows_by_cause or self._crashes:
                self._rows_by_cause, self._crashes, self._failed_samples = {}, [], 0
            return
        # A corpus may well have a stretch of dead links. That is the job's fault only if nothing can be read.
        if sample.claim.has_failed(sample.key) or (self._has_read_a_row and not by_engine):
            return
        rows = self._rows_by_cause.setdefault(cause_of(error) if by_engine else "", set())
        rows.add(sample.key[0])
        self._failed_samples += by_engine
        if len(rows) >= LIKE_FAILURES or self._failed_samples >= _FAILED_SAMPLES:
            self._stop_unless_explained(sample, error, by_engine)

    def _stop_unless_explained(self, sample: PendingSample, error: str, by_engine: bool) -> None:
        if not by_engine and progress_of(self._run, audit=False, quick=True).done:
            self._has_read_a_row = True
            return
        raise JobError(
            f"{self._failed_samples or LIKE_FAILURES} samples in a row have failed. "
            f"The last, {sample.row.place}, with: {error}\n{_GOING_ON}"
        )

    def note_crash(self, sample: PendingSample, reason: str) -> None:
        self._crashes.append((sample.key[0], reason))
        if len({row for row, _ in self._crashes}) >= _LIKE_CRASHES and not sample.claim.has_failed(
            sample.key
        ):
            raise JobError(
                f"The engine has raised on {_LIKE_CRASHES} rows in a row. "
                f"The last, {sample.row.place}, with: {reason}\n{_GOING_ON}"
            )

    def error_if_given_up(self, sample: PendingSample) -> str | None:
        """The error for a sample whose row has just crashed the engine with several others."""
        reasons = [reason for row, reason in self._crashes if row == sample.key[0]]
        if len(reasons) < _CRASHES_OF_ONE_ROW:
            return None
        return f"crashed the engine: on other samples of this row, with {reasons[-1]}"
