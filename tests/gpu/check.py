"""Run the demo, the engines' tests and two short benchmarks on a GPU. See docs/gpu-check.md."""

import argparse
import os
import signal
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

from tests.gpu.machine import ROOT, Machine, missing_packages, version
from tests.gpu.steps import BENCHMARKS, TESTS, Outcome, run_benchmark, run_tests, stopping

_TESTS_SHARE = 0.6  # Of the time. The benchmarks get the rest, and whatever the tests leave.
_GIGABYTES_PER_STEP = 3
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# The references are float32, which a card would otherwise round to TF32 in convolutions.
_FOR_TESTS = {"NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def run_steps(
    machine: Machine, options: argparse.Namespace, deadline: float, folder: Path
) -> Iterator[Outcome]:
    """The tests run side by side, and then each benchmark has the card to itself."""
    environment = os.environ | _OFFLINE | {"GENBATCH_TEST_PLATFORM": machine.platform}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Each process would compile torch again.
    markers = "not (vllm or omni)" if version("torchvision") else "not (vllm or omni or vision)"
    for_pytest = ["-v", "--tb=short", "-m", markers, "-p", "no:cacheprovider"]
    at_once = max(1, min(_cores(), 8, int(machine.free_gigabytes / _GIGABYTES_PER_STEP) or 2))
    if options.rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
        for_pytest += ["-p", "tests.gpu.first_only"]

    def chosen(steps: tuple) -> list:
        return [step for step in steps if options.only.lower() in step.name.lower()]

    tests, benchmarks = chosen(TESTS), chosen(BENCHMARKS)
    until = _share_of(deadline, _TESTS_SHARE if benchmarks else 1)
    with ThreadPoolExecutor(at_once) as pool:
        started = [
            pool.submit(run_tests, step, for_pytest, environment | _FOR_TESTS, until, folder / str(number))
            for number, step in enumerate(tests)
        ]
        try:
            yield from (future.result() for future in as_completed(started))
        except BaseException:
            stopping.set()
            raise
    for number, step in enumerate(benchmarks):
        if not options.rehearse and machine.free_gigabytes < step.gigabytes:
            yield Outcome(step.name, "skipped", f"needs {step.gigabytes} GB free on a CUDA or ROCm card")
            continue
        arguments = step.on_a_cpu if options.rehearse else step.on_a_card
        until = _share_of(deadline, 1 / (len(benchmarks) - number))
        yield run_benchmark(step, arguments, environment, until, folder / step.module)


def report(heading: list[str], outcomes: list[Outcome]) -> str:
    order = [step.name for step in (*TESTS, *BENCHMARKS)]
    lines = [
        *(f"- {line}" for line in heading),
        "",
        "| Step | Result | Seconds | Detail |",
        "|---|---|---|---|",
    ]
    for outcome in sorted(outcomes, key=lambda outcome: order.index(outcome.name)):
        detail = textwrap.shorten(outcome.detail, 300).replace("|", "\\|")
        lines.append(f"| {outcome.name} | {outcome.verdict} | {outcome.seconds:.0f} | {detail} |")
    for outcome in outcomes:
        if outcome.printed:
            lines += ["", outcome.name, "```", outcome.printed.rstrip(), "```"]
    return "\n".join(lines)


def _share_of(deadline: float, share: float) -> float:
    """The moment at which this share of the time left has passed."""
    now = time.monotonic()
    return now + (deadline - now) * share


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with one test of each step")
    parser.add_argument("--only", default="", metavar="WORD", help="the steps with this in their name")
    parser.add_argument("--minutes", type=float, default=7.75, help="the time limit (default: %(default)s)")
    parser.add_argument("--log", type=Path, default=ROOT / "outputs/gpu-check.log", help="for all the output")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    if not any(options.only.lower() in step.name.lower() for step in (*TESTS, *BENCHMARKS)):
        parser.error(f"no step has {options.only!r} in its name. They are listed in docs/gpu-check.md.")
    lacks = []
    if missing := missing_packages():
        lacks = [f"Not installed for {sys.executable}: {', '.join(missing)}. Steps that need them will fail."]
        print(*lacks, "Install them with scripts/setup test, or put them on PYTHONPATH.", flush=True)
    try:
        machine = Machine() if options.rehearse else Machine.with_accelerator()
    except LookupError as error:
        found = f"torch {version('torch')}" if version("torch") else f"{sys.executable}, which has no torch,"
        parser.exit(2, f"{found} can use no GPU here. --rehearse runs the check on the CPU.\n{error}\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcomes, interrupted = [], False
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-") as folder, options.log.open("w") as log:
        try:
            with closing(run_steps(machine, options, deadline, Path(folder))) as steps:
                for outcome in steps:
                    outcomes.append(outcome)
                    print(f"{outcome.name}: {outcome.verdict}", flush=True)
                    print(f"===== {outcome.name}\n{outcome.log}", file=log, flush=True)
        except KeyboardInterrupt:
            interrupted = True
        table = report(machine.describe() + lacks + ["Interrupted."] * interrupted, outcomes)
        print(table, file=log)
    print(f"\nAll the output is in {options.log}. Paste what follows into a bug report.\n\n{table}")
    return int(interrupted or any(outcome.is_bad for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
