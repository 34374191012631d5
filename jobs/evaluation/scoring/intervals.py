"""Means with 95% intervals. Each value is one prompt's, since a prompt's samples are not independent.

`strata` gives each value the number of its group. The mean is then the mean of the groups' means.
"""

import math
import statistics
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_Z = statistics.NormalDist().inv_cdf(0.975)
_FIRST_T = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}
_ROUNDING = 1e-12  # Values that differ by less than this share of their size are equal.


class Estimate(NamedTuple):
    """Without bounds if the values give no measure of their spread."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None


def mean_score(scores: ArrayLike, strata: np.ndarray | None = None) -> Estimate:
    values = np.asarray(scores, float)
    mean, low, high = student(values, strata)
    if mean is not None and len(values) > 1 and _are_verdicts(values):
        return _wilson(mean, _effective_count(values, strata))
    if low is not None and high is not None and values.min() >= 0:
        low, high = max(low, 0.0), min(high, 1.0) if values.max() <= 1 else high
    return Estimate(mean, low, high)


def paired_gap(ours: np.ndarray, theirs: np.ndarray, strata: np.ndarray | None = None) -> Estimate:
    """Pairing cancels how hard each prompt is, so it tells apart points whose own intervals overlap."""
    gaps = ours - theirs
    if len(gaps) > 1 and _are_verdicts(ours) and _are_verdicts(theirs):
        wins, losses = (_mean(np.asarray(side, float), strata) for side in (gaps > 0, gaps < 0))
        return _bonett_price(wins, losses, _effective_count(gaps, strata))
    return student(gaps, strata)


def student(scores: ArrayLike, strata: np.ndarray | None = None) -> Estimate:
    """With strata, by Welch and Satterthwaite."""
    values = np.asarray(scores, float)
    if len(values) < 2:
        return Estimate(*values.tolist())
    mean, groups = _mean(values, strata), _groups(values, strata)
    counts = np.array([len(group) for group in groups])
    # A group of one is taken to vary as all the values do.
    variances = np.array([(group if len(group) > 1 else values).var(ddof=1) for group in groups]) / counts
    if math.sqrt(variances.sum()) <= _ROUNDING * np.abs(values).max():
        return Estimate(mean)
    freedom = 1 / np.sum((variances / variances.sum()) ** 2 / np.maximum(counts - 1, 1))
    margin = _t_quantile(round(freedom)) * math.sqrt(variances.sum()) / len(groups)
    return Estimate(mean, mean - margin, mean + margin)


def _groups(values: np.ndarray, strata: np.ndarray | None) -> list[np.ndarray]:
    if strata is None:
        return [values]
    order = np.argsort(strata, kind="stable")
    return np.split(values[order], np.flatnonzero(np.diff(strata[order])) + 1)


def _mean(values: np.ndarray, strata: np.ndarray | None) -> float:
    """Exact sums, so that points with the same scores in another order tie."""
    return statistics.fmean(statistics.fmean(group) for group in _groups(values, strata))


def _effective_count(values: np.ndarray, strata: np.ndarray | None) -> float:
    """How many prompts of equal weight would give as sure a mean."""
    groups = _groups(values, strata)
    return len(groups) ** 2 / sum(1 / len(group) for group in groups)


def _are_verdicts(values: np.ndarray) -> bool:
    """Passes and failures have intervals of their own, which do not collapse when every prompt agrees."""
    return bool(np.isin(values, (0, 1)).all())


def _wilson(share: float, count: float) -> Estimate:
    weight = _Z**2 / count
    centre = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * (share * (1 - share) + weight / 4)) / (1 + weight)
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin))


def _bonett_price(wins: float, losses: float, count: float) -> Estimate:
    """Wald's interval, after adding one prompt that is won and one that is lost."""
    won, lost = ((share * count + 1) / (count + 2) for share in (wins, losses))
    margin = _Z * math.sqrt((won + lost - (won - lost) ** 2) / (count + 2))
    return Estimate(wins - losses, max(-1.0, won - lost - margin), min(1.0, won - lost + margin))


def _t_quantile(freedom: int) -> float:
    """By the Cornish-Fisher expansion, which is good to three decimals from 5 degrees of freedom."""
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return _FIRST_T.get(freedom) or sum(term / freedom**power for power, term in enumerate(terms))
