"""How far from the plain job a point may be. Each limit holds for the worse end of a 95% interval."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from jobs.evaluation.scoring.intervals import Estimate
from jobs.evaluation.tuning.trials import Trial


@dataclass(frozen=True)
class Tolerance:
    min_psnr: float = 30.0
    min_similarity: float | None = None
    max_drop: float | None = None  # Of the user's score. Unset: it may not be measurably worse.
    lower_is_better: bool = False

    def breaches(self, trial: Trial) -> Iterator[str]:
        """The names of what is outside it."""
        if trial.lost:
            yield f"{trial.lost:,} failed"
        if _ends(trial.psnr)[0] < self.min_psnr:
            yield "PSNR"
        if self.min_similarity is not None and _ends(trial.similarity)[0] < self.min_similarity:
            yield "similarity"
        for name, score in trial.scores.items():
            worse, better = _ends(score.gap, -1 if self.lower_is_better else 1)
            if better < 0 if self.max_drop is None else worse < -self.max_drop:
                yield name

    def admits(self, trial: Trial) -> bool:
        return not any(self.breaches(trial))

    def share_used(self, trial: Trial) -> float:
        """Of the error that likeness may have. The shares of independent changes roughly add up."""
        share: float = 10 ** ((self.min_psnr - _ends(trial.psnr)[0]) / 10)
        if self.min_similarity is None:
            return share
        return max(share, (1 - _ends(trial.similarity)[0]) / (1 - self.min_similarity))

    def describe(self, scorer: str | None) -> str:
        limits = [f"a PSNR of at least {self.min_psnr:g} dB"]
        if self.min_similarity is not None:
            limits.append(f"a similarity of at least {self.min_similarity:g}")
        if scorer:
            drop = "not measurably worse" if self.max_drop is None else f"at most {self.max_drop:g} worse"
            limits.append(f"{scorer} {drop}")
        return ", and ".join(limits)


def _ends(estimate: Estimate, sign: int = 1) -> tuple[float, float]:
    """The lower first. Without an interval the mean is both, and what has no mean passes no limit."""
    mean, low, high = estimate
    if mean is None:
        return -math.inf, -math.inf
    ends = [sign * (mean if end is None else end) for end in (low, high)]
    return min(ends), max(ends)
