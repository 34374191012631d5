"""What a user should hear before a job starts."""

import shlex
from collections.abc import Iterator, Sequence

from jobs.plan.resume import Verdict
from jobs.plan.reuse import reusable_sibling

_LISTED = 10


def notices(verdicts: Sequence[Verdict]) -> Iterator[str]:
    for passed_over in dict.fromkeys(tuple(verdict.input.source.passed_over) for verdict in verdicts):
        if passed_over:
            more = f" and {len(passed_over) - _LISTED:,} more" * (len(passed_over) > _LISTED)
            yield f"Not read: {', '.join(passed_over[:_LISTED])}{more}"
    draft = verdicts[0].draft
    is_new_by_default = draft.is_named_by_us and verdicts[0].run is None and draft.job.config.reuse is None
    if is_new_by_default and (sibling := reusable_sibling(draft)):
        yield (
            f"This begins a new run, though {sibling.directory} has the same settings and another input.\n"
            f"To copy the samples that are the same, add {shlex.quote(f'reuse={sibling.directory}')}"
        )
