"""Which point is best, and whether that is more than chance, in words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jobs.evaluation.scoring.ranking import Standing
from jobs.evaluation.scoring.summary import Line

_MOST_NAMED = 3


def verdict(lines: Sequence[Line]) -> Iterator[str]:
    """Sentences on one group's lines, as `compare` gives them. There are none on a single point."""
    cohorts: dict[int, list[tuple[Line, Standing]]] = defaultdict(list)
    for line in lines:
        if line.standing:
            cohorts[line.standing.cohort].append((line, line.standing))
    for members in cohorts.values():
        yield from _on_cohort(sorted(members, key=lambda member: member[1].rank))
    if len(lines) < 2:
        return
    if empty := [line for line in lines if not line.prompts]:
        yield f"Not ranked, for want of scores: {_names(empty)}."
    alone = [line for line in lines if line.prompts and not line.standing]
    if alone and len(lines) - len(empty) > 1:
        yield f"Not ranked, for want of scored prompts in common: {_names(alone)}."


def _on_cohort(members: Sequence[tuple[Line, Standing]]) -> Iterator[str]:
    lines, shared = [line for line, _ in members], members[0][1].shared
    best = [line for line in lines if line.is_best]
    close = [line for line, standing in members if standing.rank > 1 and not standing.is_told_apart]
    prompts = f"{shared:,} shared prompt{'s' * (shared != 1)}"
    if len(best) == len(lines):
        yield f"No point is best: {_names(best)} tie on {prompts}."
    else:
        lead = f"{_names(best)} {'is' if len(best) == 1 else 'tie for'} best on {prompts}"
        if close:
            yield f"{lead}, but {'is' if len(best) == 1 else 'are'} not told apart from {_names(close)}."
        else:
            yield f"{lead}, and {'is' if len(best) == 1 else 'are'} told apart from the rest."
    fewest, most = min(lines, key=lambda line: line.prompts), max(line.prompts for line in lines)
    if fewest.prompts < most / 2:
        yield (
            f"{fewest.point.label} has scores for only {fewest.prompts:,} of {most:,} prompts. "
            "Leave it out to rank the others on more."
        )


def _names(lines: Sequence[Line]) -> str:
    names = [line.point.label for line in lines]
    if len(names) > _MOST_NAMED + 1:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
