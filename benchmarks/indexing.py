"""How fast the reader indexes a file, in how much memory, and what reaching its last rows then costs.

python -m benchmarks.indexing [ROWS]
"""

import csv
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

from benchmarks.inputs import questions, write_rows
from jobs.reader import open_source
from jobs.reader.settings import DataSettings


def write(path: Path, count: int) -> None:
    texts = zip(range(count), cycle(questions(5000, seed=0)))
    rows = ({"id": f"q{number}", "prompt": text, "topic": "general"} for number, text in texts)
    if path.suffix == ".jsonl":
        write_rows(path, rows)
        return
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(
            file, ["id", "prompt", "topic"], delimiter="," if path.suffix == ".csv" else "\t"
        )
        writer.writeheader()
        writer.writerows(rows)


def measure(path: Path) -> str:
    source = open_source(DataSettings(path=str(path)), None, takes_images=False, draws=False)
    start = time.process_time()
    index = source.index(source.files[0], None)
    indexed = time.process_time()
    list(source.read(index, range(index.rows - 4, index.rows), 0))
    reached = time.process_time()
    read = sum(1 for _ in source.read(index, range(200_000), 0))
    cells = [
        path.suffix[1:].upper(),
        f"{index.rows:,}",
        f"{path.stat().st_size / 1e6:,.0f}",
        f"{index.rows / (indexed - start):,.0f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}",
        f"{len(json.dumps(asdict(index))) / 1000:.0f}",
        f"{(reached - indexed) * 1000:.0f}",
        f"{read / (time.process_time() - reached):,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main(rows: int) -> None:
    print(
        "| Format | Rows | MB | Indexed per CPU s | Peak MB | Index kB | Last rows, CPU ms | Read per CPU s |"
    )
    print("|---" * 8 + "|")
    # A fresh process for each, so that its peak is its own.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for suffix in ("jsonl", "csv", "tsv"):
            for count in (rows // 10, rows):
                write(path := Path(folder, f"rows.{suffix}"), count)
                print(pool.submit(measure, path).result(), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2_000_000)
