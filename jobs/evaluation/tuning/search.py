"""Which changes to try: each setting alone, and then the combinations that promise most."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product

from jobs.evaluation.tuning.sweep import PLAIN, Change
from jobs.evaluation.tuning.tolerance import Tolerance
from jobs.evaluation.tuning.trials import Trial

Measure = Callable[[Sequence[Change]], list[Trial]]  # Each call loads the model.

STEPS = "dit.steps"
LEAST_SPEEDUP = 1.1  # A smaller gain may be noise in the timing.
_STEP_SHARES = (0.75, 0.5, 0.35, 0.25, 0.15)
_PROBE_STEPS = 8
_COMBINATIONS = 3  # Of those that should fit the tolerance, and again of those that just might.


def search(
    measure: Measure,
    speedups: Mapping[str, Sequence[str]],
    steps: int | None,
    fewest_steps: int | None,
    tolerance: Tolerance,
) -> list[Trial]:
    """The plain job comes first. `steps` is None if the checkpoint decides, `fewest_steps` if the rows do."""
    trials: dict[Change, Trial] = {}
    asked: set[Change] = set()

    def run(changes: Sequence[Change]) -> None:
        if new := [change for change in changes if change not in asked]:
            asked.update(new)
            trials.update({trial.change: trial for trial in measure(new)})

    singles: list[Change] = [(f"{key}={value}",) for key, values in speedups.items() for value in values]
    if fewest_steps and steps is None:
        # Only the loaded model knows its count, but the time of a known count tells it closely enough.
        count = max(_PROBE_STEPS, fewest_steps)
        run([PLAIN, probe := (f"{STEPS}={count}",)])
        if probe in trials:
            steps = round(count * trials[PLAIN].seconds / trials[probe].seconds)
    run([PLAIN, *(_fewer_steps(steps, fewest_steps) if steps and fewest_steps else ()), *singles])
    run(_combinations(list(trials.values()), tolerance))
    return list(trials.values())


def fastest(trials: Sequence[Trial], tolerance: Tolerance) -> Trial:
    """The plain job, which comes first, unless another is within the tolerance and clearly faster."""
    plain, *others = trials
    faster = (each for each in others if each.seconds * LEAST_SPEEDUP <= plain.seconds)
    admitted = (each for each in faster if tolerance.admits(each) and not has_idle_setting(each, trials))
    return min(admitted, key=lambda each: each.seconds, default=plain)


def has_idle_setting(trial: Trial, trials: Sequence[Trial]) -> bool:
    """Whether fewer of its settings give the very same likeness. Then any gain from the rest is noise."""
    return any({*each.change} < {*trial.change} and each.psnr == trial.psnr for each in trials)


def _fewer_steps(steps: int, fewest: int) -> list[Change]:
    counts = dict.fromkeys(round(steps * share) for share in _STEP_SHARES)
    return [(f"{STEPS}={count}",) for count in counts if fewest <= count < steps]


def _combinations(trials: Sequence[Trial], tolerance: Tolerance) -> list[Change]:
    """Gains are taken to multiply and errors to add. That only chooses what is then measured."""
    plain, *singles = trials
    by_key: dict[str, list[Trial | None]] = {}
    for trial in singles:
        if tolerance.admits(trial) and trial.seconds < plain.seconds and not has_idle_setting(trial, trials):
            by_key.setdefault(trial.change[0].partition("=")[0], [None]).append(trial)

    def seconds(parts: Sequence[Trial]) -> float:
        return plain.seconds * math.prod(part.seconds / plain.seconds for part in parts)

    to_beat = fastest(trials, tolerance).seconds
    mixes = ([part for part in parts if part] for parts in product(*by_key.values()))
    likely: list[Change] = []
    doubtful: list[Change] = []
    for parts in sorted((mix for mix in mixes if len(mix) > 1 and seconds(mix) < to_beat), key=seconds):
        change = tuple(part.change[0] for part in parts)
        (likely if sum(map(tolerance.share_used, parts)) <= 1 else doubtful).append(change)
    return likely[:_COMBINATIONS] + doubtful[:_COMBINATIONS]
