"""Ranking points on the prompts that they share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jobs.evaluation.matching import in_all
from jobs.evaluation.scoring.intervals import Estimate, paired_gap, student

_LEAST_FOR_SIGN_TEST = 6  # So many prompts that all lean one way do so by chance under 5% of the time.


class Entrant(NamedTuple):
    """A point's scored prompts."""

    prompts: np.ndarray  # By their numbers in a Matching.
    scores: np.ndarray
    strata: np.ndarray | None

    def on(self, shared: np.ndarray) -> "Entrant":
        _, _, kept = np.intersect1d(shared, self.prompts, assume_unique=True, return_indices=True)
        return Entrant(shared, self.scores[kept], None if self.strata is None else self.strata[kept])


class Standing(NamedTuple):
    """A point's place among those that it has prompts in common with."""

    cohort: int  # Equal for the points that are ranked together.
    rank: int  # From 1.
    is_tied: bool  # Points with equal means have one rank.
    shared: int  # How many prompts the whole cohort has a score for.
    mean: float  # On those.
    gap: Estimate  # To the best, prompt by prompt.

    @property
    def is_told_apart(self) -> bool:
        """From the best."""
        mean, low, high = self.gap
        if low is None or high is None:
            return bool(mean) and self.shared >= _LEAST_FOR_SIGN_TEST
        return not low <= 0 <= high


def rank(entrants: Sequence[Entrant], *, lower_is_better: bool) -> list[Standing | None]:
    """None for a point that has no prompt in common with the others."""
    standings: dict[int, Standing] = {}
    for cohort, (members, shared) in enumerate(_cohorts(entrants)):
        paired = [entrants[member].on(shared) for member in members]
        strata = paired[0].strata  # One point's for all, should another's input have been labelled anew.
        means = [student(each.scores, strata).mean or 0.0 for each in paired]
        order = sorted(means, reverse=not lower_is_better)
        best = paired[means.index(order[0])]
        for member, each, mean in zip(members, paired, means, strict=True):
            gap = Estimate() if mean == order[0] else paired_gap(each.scores, best.scores, strata)
            place, is_tied = order.index(mean) + 1, order.count(mean) > 1
            standings[member] = Standing(cohort, place, is_tied, len(shared), mean, gap)
    return [standings.get(number) for number in range(len(entrants))]


def _cohorts(entrants: Sequence[Entrant]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each set of points that have prompts in common, with those prompts. The fullest points go first."""
    waiting = sorted(range(len(entrants)), key=lambda number: -len(entrants[number].prompts))
    while waiting:
        members = [waiting.pop(0)]
        shared = entrants[members[0]].prompts
        for other in list(waiting):
            if len(fewer := in_all([shared, entrants[other].prompts])):
                members.append(other)
                waiting.remove(other)
                shared = fewer
        if len(members) > 1:
            yield sorted(members), shared
