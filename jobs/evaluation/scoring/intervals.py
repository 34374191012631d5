"""Means with 95% intervals. Each value is one prompt's, since a prompt's samples are not independent."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_Z = statistics.NormalDist().inv_cdf(0.975)
_FIRST_T = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}


class Estimate(NamedTuple):
    mean: float | None = None
    low: float | None = None
    high: float | None = None


def mean_score(values: Sequence[float]) -> Estimate:
    # Passes and failures get Wilson's interval, which does not collapse when every prompt passes.
    if len(values) > 1 and {0, 1}.issuperset(values):
        return _wilson(statistics.fmean(values), len(values))
    mean, low, high = student(values)
    if low is not None and high is not None and min(values) >= 0:
        low, high = max(low, 0.0), min(high, 1.0) if max(values) <= 1 else high
    return Estimate(mean, low, high)


def student(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(*values)
    mean = statistics.fmean(values)
    margin = _t_quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)


def _wilson(share: float, count: int) -> Estimate:
    weight = _Z**2 / count
    centre = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * (share * (1 - share) + weight / 4)) / (1 + weight)
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin))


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
