"""A tuning's outcome, as text for a terminal and as JSON."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from jobs.cli import program
from jobs.evaluation.scoring.intervals import Estimate
from jobs.evaluation.scoring.table import aligned, printable
from jobs.evaluation.tuning.search import LEAST_SPEEDUP, fastest, has_idle_setting
from jobs.evaluation.tuning.sweep import Change, label_of
from jobs.evaluation.tuning.tolerance import Tolerance
from jobs.evaluation.tuning.trials import Trial
from jobs.plan.overrides import without_secret
from jobs.plan.points import Invocation


@dataclass(frozen=True, kw_only=True)
class Summary:
    invocation: Invocation  # The job's.
    trials: Sequence[Trial]  # The plain job's comes first.
    refusals: Mapping[Change, str]
    tolerance: Tolerance
    scorer: str | None
    prompts: int  # That were drawn.
    images: int  # Of the whole job.
    thinking_seconds: float  # For one image, at every point.
    devices: Sequence[str]
    notes: Sequence[str]
    sweep: str
    report: str

    @property
    def best(self) -> Trial:
        return fastest(self.trials, self.tolerance)

    @property
    def overrides(self) -> list[str]:
        """They may directly follow the job's own, where a key that is spelled alike would be refused."""
        typed = {argument.partition("=")[0] for argument in self.invocation.overrides}
        return ["++" * (each.partition("=")[0] in typed) + each for each in self.best.change]

    @property
    def command(self) -> str:
        change = self.best.change
        keys = {each.partition("=")[0] for each in change}
        kept = [each for each in self.invocation.overrides if each.lstrip("+").partition("=")[0] not in keys]
        arguments = replace(self.invocation, overrides=[*kept, *change]).arguments
        return f"{program('generate')} {shlex.join(map(without_secret, arguments))}"

    def seconds(self, trial: Trial) -> float:
        return trial.seconds + self.thinking_seconds

    def speedup(self, trial: Trial) -> float:
        return self.seconds(self.trials[0]) / self.seconds(trial)

    def hours(self, trial: Trial) -> float:
        return self.seconds(trial) * self.images / 3600

    def as_json(self) -> dict[str, Any]:
        plain, best = self.trials[0], self.best
        return {
            "overrides": self.overrides,
            "speedup": self.speedup(best),
            "command": self.command,
            "hours": self.hours(best),
            "hours_saved": self.hours(plain) - self.hours(best),
            "tolerance": asdict(self.tolerance),
            "points": list(map(self._point, self.trials)),
            "refused": [{"overrides": change, "reason": why} for change, why in self.refusals.items()],
            **{
                name: getattr(self, name)
                for name in ("prompts", "images", "thinking_seconds", "devices", "notes", "sweep", "report")
            },
        }

    def _point(self, trial: Trial) -> dict[str, Any]:
        return {
            "overrides": trial.change,
            "seconds": self.seconds(trial),
            "speedup": self.speedup(trial),
            "psnr": trial.psnr._asdict(),
            "similarity": None if trial.similarity.mean is None else trial.similarity._asdict(),
            "scores": {name: {"mean": s.mean, "gap": s.gap._asdict()} for name, s in trial.scores.items()},
            "outside": list(self.tolerance.breaches(trial)) if trial.change else [],
        }

    def describe(self) -> Iterator[str]:
        plain, *others = self.trials
        yield f"{_count(self.prompts, 'prompt')} on {' and '.join(self.devices) or 'this machine'}."
        yield f"The tolerance, by 95% intervals: {self.tolerance.describe(self.scorer)}."
        yield ""
        yield from aligned([self._cells(each) for each in (plain, *sorted(others, key=self.speedup))])
        notes = [f"{label_of(change)} cannot run: {why}" for change, why in self.refusals.items()]
        if self.thinking_seconds:
            notes.append(f"Each time includes {self.thinking_seconds:.3g} s of thinking, which is not tuned.")
        if notes := [*notes, *self.notes]:
            yield ""
            yield from (printable(" ".join(note.split())) for note in notes)
        yield ""
        yield from self._verdict()
        yield f"The pictures, side by side: {self.report}"

    def _verdict(self) -> Iterator[str]:
        plain, best = self.trials[0], self.best
        if best is plain:
            yield f"Nothing is faster within the tolerance, by {LEAST_SPEEDUP:g}x or more."
            return
        before, after = self.hours(plain), self.hours(best)
        yield f"The fastest within the tolerance, at {self.speedup(best):.2f}x: {shlex.join(self.overrides)}"
        yield (
            f"On the job's {_count(self.images, 'image')}, that saves {_figure(before - after)} "
            f"of {_figure(before)} device-hours."
        )
        yield from ("", f"  {self.command}", "")

    def _cells(self, trial: Trial) -> dict[str, str]:
        cells = {
            "settings": label_of(trial.change),
            "s/image": _figure(self.seconds(trial)),
            "speedup": f"{self.speedup(trial):.2f}x",
            "PSNR dB": _with_interval(trial.psnr, ".1f") if trial.change else "",
            "similarity": _with_interval(trial.similarity, ".3f") if trial.change else "",
        }
        for name in self.trials[0].scores:
            mean, gap = trial.scores.get(name, (None, Estimate()))
            cells[printable(name)] = "-" if mean is None else f"{mean:#.4g}"
            heading = (
                "against plain" if len(self.trials[0].scores) == 1 else f"{printable(name)} against plain"
            )
            cells[heading] = _with_interval(gap, "+.3g") if trial.change else ""
        return cells | {"within": self._within(trial) if trial.change else ""}

    def _within(self, trial: Trial) -> str:
        if breaches := ", ".join(self.tolerance.breaches(trial)):
            return f"no: {printable(breaches)}"
        if has_idle_setting(trial, self.trials):
            return "yes, but a setting does nothing"
        return "yes, fastest" if trial is self.best else "yes"


def _with_interval(estimate: Estimate, form: str) -> str:
    mean, low, high = estimate
    if mean is None:
        return ""
    return f"{mean:{form}}" + ("" if low is None else f" [{low:{form}}, {high:{form}}]")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
