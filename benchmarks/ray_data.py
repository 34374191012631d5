"""`launcher=ray` against Ray Data with checkpointing, on one two-node cluster, with a free image engine.

Run it as root: tests/loopback-only .venv/bin/python -m benchmarks.ray_data
It times whole commands. Then it counts the rows that are drawn twice when a node or the driver is killed.
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.dataset as ds

from benchmarks.inputs import photo, write_rows
from benchmarks.peers.free_model import PHOTOS
from benchmarks.plumbing import ENGINE
from benchmarks.race import ROOT, scratch
from tests.ray_cluster import RayCluster, two_nodes

OURS = "genbatch"
PEERS = {"Ray Data, Pillow's PNG": "pillow", "Ray Data, our PNG encoder": "ours"}
SHARD_ROWS = 25  # Ray Data checkpoints whole blocks, which small files keep small.


def command(name: str, address: str, folder: Path) -> list[str]:
    shards, out = folder / "shards", folder / "out"
    if name != OURS:
        return ["benchmarks.peers.ray_job", address, str(shards), str(out), PEERS[name]]
    launch = ["launcher=ray", f"ray.address={address}", "workers=2", "lease_seconds=10"]
    job = ["modality=text2img", f"dit.engine={ENGINE}", f"data.path={shards}", f"output.dir={out}"]
    return ["jobs.generate", *job, *launch]


def run(
    name: str, cluster: RayCluster, folder: Path, rows: int, kill: str | None = None
) -> tuple[float, int]:
    """The seconds taken, and the rows drawn more than once. Halfway, it can kill a `node` or the `driver`."""
    (drawn := folder / "drawn").write_bytes(b"")

    def start() -> subprocess.Popen[bytes]:
        arguments = [sys.executable, "-m", *command(name, cluster.address, folder)]
        with (folder / "log").open("w") as log:
            return subprocess.Popen(arguments, env=os.environ | cluster.environment, stdout=log, stderr=log)

    began, driver = time.monotonic(), start()
    while kill and drawn.stat().st_size < rows // 2 and driver.poll() is None:
        time.sleep(0.01)
    if kill == "node":
        cluster.kill(cluster.nodes[-1])
    elif kill == "driver":
        driver.kill()
        driver.wait()
        driver = start()
    if driver.wait():
        raise SystemExit((folder / "log").read_text())
    seconds = time.monotonic() - began
    files, column = (folder / "out/data", "row") if name == OURS else (folder / "out", "n")
    numbers = ds.dataset(files).to_table(columns=[column])[column].to_pylist()
    if sorted(numbers) != list(range(rows)):
        print(f"{name} stored {len(numbers):,} records of {len(set(numbers)):,} rows, and not {rows:,}.")
    for made in folder.glob("out*"):
        shutil.rmtree(made)
    return seconds, drawn.stat().st_size - rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=1, help="rounds of kills")
    options = parser.parse_args()
    rows = options.rows
    with scratch() as folder:
        os.environ.update(
            BENCHMARK_PHOTOS=str(folder), BENCHMARK_COUNT=str(folder / "drawn"), PYTHONPATH=str(ROOT)
        )
        for number in range(PHOTOS):
            photo(number).save(folder / f"{number}.bmp")
        for name in ("shards", "private"):
            (folder / name).mkdir()
        for first in range(0, rows, SHARD_ROWS):
            shard = ({"n": n, "prompt": f"picture {n}"} for n in range(first, min(rows, first + SHARD_ROWS)))
            write_rows(folder / "shards" / f"{first:08d}.jsonl", shard)
        with two_nodes(folder / "private", cpus=2) as cluster:
            times: dict[str, list[float]] = {name: [] for name in (OURS, *PEERS)}
            for _ in range(options.rounds):
                for name, taken in times.items():
                    taken.append(run(name, cluster, folder, rows)[0])
            for name, taken in times.items() if options.rounds else ():
                median, ours = statistics.median(taken), statistics.median(times[OURS])
                each = ", ".join(f"{seconds:.1f}" for seconds in taken)
                print(
                    f"{name}: {rows / median:.1f} rows/s ({each} s), {median / ours:.2f}x our time",
                    flush=True,
                )
            for kill, name in itertools.product(("node", "driver") * options.kills, (OURS, [*PEERS][-1])):
                redone = run(name, cluster, folder, rows, kill)[1]
                print(f"{name}, with the {kill} killed: {redone} rows redone", flush=True)
                if kill == "node":
                    cluster.add_node()
    print(f"Load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
