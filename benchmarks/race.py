"""Running genbatch and its peers in turn, checking that they did the same work, and printing the ratios."""

import argparse
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
OURS = "genbatch"
_TICKS = 5  # Readings of the GPU per second.

Command = Sequence[str | Path]
# Given an empty place for the results, the commands that fill it, one after the other.
Contender = Callable[[Path], Sequence[Command]]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", help="run only these")
    return parser


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="genbatch-") as folder:
        yield Path(folder)


def genbatch(*overrides: str, python: str | Path = sys.executable) -> Contender:
    return lambda out: [[python, "-m", "jobs.generate", *overrides, f"output.dir={out}"]]


def peer(script: str, *arguments: object, python: str | Path = sys.executable) -> Contender:
    return lambda out: [[python, "-m", f"benchmarks.peers.{script}", out, *map(str, arguments)]]


@contextmanager
def gpu_readings() -> Iterator[list[int]]:
    """Once it ends, how busy the first GPU was at each tick, in percent. Empty on a machine without one."""
    readings: list[int] = []
    if not shutil.which("nvidia-smi"):
        yield readings
        return
    query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    watcher = subprocess.Popen(["nvidia-smi", *query, f"--loop-ms={1000 // _TICKS}"], stdout=subprocess.PIPE)
    try:
        yield readings
    finally:
        watcher.terminate()
        readings += map(int, filter(bytes.isdigit, watcher.communicate()[0].split()))


def run(command: Command, isolated: bool = True) -> tuple[float, float, float]:
    """Seconds for the whole process, for its work once the model was loaded, and of that for a GPU's."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    offline = [ROOT / "tests/loopback-only"] if isolated else ["env", "HF_HUB_OFFLINE=1"]
    with gpu_readings() as readings:
        start = time.perf_counter()
        ended = subprocess.run(
            [*offline, *command],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
        )
        whole = time.perf_counter() - start
    if ended.returncode:
        raise SystemExit(f"{command} failed:\n{ended.stdout[-2000:]}\n{ended.stderr[-4000:]}")
    if not (told := re.search(r"Generated ([\d,]+) .* ([\d,.]+) samples/s", ended.stdout)):
        return whole, math.nan, 0
    count, rate = (float(number.replace(",", "")) for number in told.groups())
    warm = count / rate
    return whole, warm, sum(readings[-math.ceil(warm * _TICKS) :]) / 100 / _TICKS


def race(
    contenders: Mapping[str, Contender],
    samples: int,
    compare: Callable[[Path, Path], str],
    options: argparse.Namespace,
    folder: Path,
    isolated: bool = True,
) -> None:
    """`compare` takes our results and a peer's. It says how alike they are, and exits if they are not.

    `isolated` runs each command in a network namespace, which many containers cannot make.
    """
    names = [name for name in contenders if name == OURS or not options.peers or name in options.peers]
    times = defaultdict(list)
    for _ in range(options.rounds):
        for name in names:
            shutil.rmtree(folder / name, ignore_errors=True)
            steps = [run(command, isolated) for command in contenders[name](folder / name)]
            times[name].append([sum(seconds) for seconds in zip(*steps, strict=True)])
    medians = {name: [median(seconds) for seconds in zip(*times[name], strict=True)] for name in names}
    print(f"{samples:,} samples, median of {options.rounds}. A ratio above 1 means that genbatch is faster.")
    print(f"{'':16}{'whole s':>9}{'warm s':>9}{'warm /s':>11}{'whole':>8}{'warm':>8}")
    for name, (whole, warm, busy) in medians.items():
        line = f"{name:16}{whole:9.1f}{warm:9.1f}{samples / warm:11,.2f}"
        if name != OURS:
            line += f"{whole / medians[OURS][0]:7.2f}x{warm / medians[OURS][1]:7.2f}x"
            line += f"  {compare(folder / OURS, folder / name)}"
        if busy:
            line += f"  GPU {busy / warm:.0%} busy"
        print(re.sub("nan[ x]", "  - ", line), flush=True)  # Some peers do not tell their warm time.
