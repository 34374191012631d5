"""The progress bar, or periodic plain lines when the output is not a terminal."""

import sys
import time

from tqdm import tqdm

_LINE_SECONDS = 30.0


class Meter:
    """With `total=None`, other tasks share the job, and only this one's count is known."""

    def __init__(self, total: int | None, already: int) -> None:
        self._bar = tqdm(
            total=total, initial=already, unit=" samples", disable=None, dynamic_ncols=True, smoothing=0.05
        )
        self._total, self._already = total, already
        self._done = self._failed = self._thoughts = 0
        self._began: float | None = None
        self._printed = time.monotonic()
        self._said: set[str] = set()

    def describe(self, doing: str, detail: str) -> None:
        if doing == "generating" and self._began is None:
            self._began = time.monotonic()
            self._bar.unpause()  # Loading the model does not count toward the rate.
        status = f"{doing.capitalize()} {detail}" if detail else ""
        self._bar.set_description(status)
        if status and self._bar.disable and status not in self._said:
            self._said.add(status)
            self.say(status)

    def describe_thinking(self, count: int) -> None:
        self._thoughts += count
        self._bar.set_description(f"{self._thoughts:,} thoughts", refresh=False)

    def advance(self, done: int, failed: int) -> None:
        self._done += done
        self._failed += failed
        if failed:
            self._bar.set_postfix(failed=self._failed, refresh=False)
        self._bar.update(done + failed)

    def refresh(self) -> None:
        now = time.monotonic()
        if now - self._printed < (_LINE_SECONDS if self._bar.disable else 1.0):
            return
        self._printed = now
        self._bar.refresh()
        if self._bar.disable and self._began is not None:
            count = self._already + self._done + self._failed
            notes = {"failed": self._failed, "thoughts": self._thoughts}
            self.say(
                tqdm.format_meter(
                    count,
                    self._total or 0,
                    now - self._began,
                    ncols=0,
                    unit=" samples",
                    initial=self._already,
                    postfix=", ".join(f"{name}={number}" for name, number in notes.items() if number),
                )
            )

    def say(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        self._bar.close()


class QuietMeter(Meter):
    """For a task whose launcher shows the progress. It passes on only what the supervisor says."""

    def __init__(self) -> None:
        super().__init__(None, 0)
        self._bar.close()

    def describe(self, doing: str, detail: str) -> None:
        return
