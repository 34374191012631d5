"""The samples that an engine holds, and each one's share of the devices' time."""

from collections.abc import Iterator
from time import perf_counter

from jobs.workers.failures import JobError
from jobs.workers.requests import PendingSample
from pipelines.contract import Key, Request


class InFlight:
    def __init__(self, requests: Iterator[tuple[PendingSample, Request]], devices: int) -> None:
        self._requests, self._devices = requests, devices
        self.samples: dict[Key, PendingSample] = {}
        self.error: Exception | None = None  # What ended the requests early.
        # Device-seconds for each sample held, summed over time. A sample's share is its growth meanwhile.
        self._clock, self._ticked = 0.0, perf_counter()

    def requests(self) -> Iterator[Request]:
        """A fault in claiming or reading is kept from the engine, which then finishes what it holds."""
        try:
            for sample, request in self._requests:
                sample.device_seconds -= self._tick()
                self.samples[sample.key] = sample
                yield request
        except Exception as error:
            self.error = error

    def finish(self, key: Key) -> PendingSample | None:
        """None if the engine does not hold that sample."""
        clock = self._tick()
        if sample := self.samples.pop(key, None):
            sample.device_seconds += clock
        return sample

    def abandon(self) -> list[PendingSample]:
        return [sample for key in list(self.samples) if (sample := self.finish(key))]

    def require_all_answered(self) -> None:
        if self.error:
            raise self.error
        if self.samples or any(self._requests):
            raise JobError("The engine ended without a result for every request.")

    def _tick(self) -> float:
        now = perf_counter()
        if self.samples:
            self._clock += (now - self._ticked) * self._devices / len(self.samples)
        self._ticked = now
        return self._clock
