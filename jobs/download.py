"""Fetch a job's models, LoRAs and data from the hub, so that its tasks need no network.

It takes the arguments of `jobs.generate`.
"""

import os
import sys
from collections.abc import Sequence

from jobs.cli import program, run_command
from jobs.generate import parse_arguments
from jobs.launchers.cluster import on_platform
from jobs.plan.drafts import draft_all
from jobs.plan.overrides import refuse_expanded_braces
from jobs.plan.prefetch import prefetch
from jobs.plan.resume import examine
from pipelines.hardware import built_platform


def main(arguments: Sequence[str]) -> int:
    refuse_expanded_braces(arguments)
    invocation, options, _ = parse_arguments(arguments)
    if options.help:
        print(f"usage: {program('download')} [-m] [--config-dir DIR] [key=value ...]\n\n{__doc__}")
        return 0
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # As in a worker.
    # This is usually a login node, and the job is for GPUs. A platform among the arguments wins.
    drafts = draft_all(on_platform(invocation, built_platform()))
    fetched = 0
    for name in prefetch([examine(draft) for draft in drafts]):
        print(f"In the cache: {name}", flush=True)
        fetched += 1
    if fetched:
        from huggingface_hub.constants import HF_HUB_CACHE

        print(f"The tasks must use the same cache: {HF_HUB_CACHE}", file=sys.stderr)
    else:
        print("This job needs nothing from the hub.")
    return 0


if __name__ == "__main__":
    run_command(main)
