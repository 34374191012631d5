"""Time and peak memory of every command and input format, at one size and at ten times that size."""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import dropwhile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.inputs import photo, write_rows
from benchmarks.race import ROOT, scratch

ENGINE = "benchmarks.free_engine.FreeEngine"
LAYOUTS = ("geneval", "dpg", "compbench", "wise", "imgedit", "flat", "imagefolder", "webdataset")


def rows_of(count: int) -> Iterator[dict]:
    for row in range(count):
        yield {
            "prompt_id": row + 1,
            "prompt": f"a photo of boat {row}, at dawn",
            "tag": f"t{row % 6}",
            "include": [{"class": "boat", "count": 1}],
        }


def write_inputs(folder: Path, count: int) -> None:
    """In a process of its own, since a child's peak memory starts from its parent's."""
    write_rows(folder / "in.jsonl", rows_of(count))
    (folder / "in.json").write_text(json.dumps(list(rows_of(count))))
    (folder / "in.txt").write_text("".join(row["prompt"] + "\n" for row in rows_of(count)))
    pq.write_table(pa.Table.from_pylist(list(rows_of(count))), folder / "in.parquet")
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "prompt"), *((row["prompt_id"], row["prompt"]) for row in rows_of(count))]
        )
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for cells in [("id", "prompt"), *((row["prompt_id"], row["prompt"]) for row in rows_of(count // 10))]:
        sheet.append(cells)
    book.save(folder / "in.xlsx")
    write_rows(folder / "few.jsonl", rows_of(count // 1000))
    for number in range(16):
        photo(number, 64).save(folder / f"{number}.bmp")


def commands(folder: Path) -> Iterator[tuple[str, list[str]]]:
    text = ["jobs.generate", "modality=text2text", f"ar.engine={ENGINE}"]
    yield "--help", ["jobs.generate", "--help"]
    for suffix in ("jsonl", "json", "csv", "txt", "parquet", "xlsx"):
        yield f"dry_run, {suffix}", [*text, f"data.path={folder}/in.{suffix}", "dry_run=true"]
    job = [*text, f"data.path={folder}/in.jsonl", f"output.dir={folder}/text"]
    yield "first row", [*job, "data.limit=1"]
    yield "generate", job
    yield "rerun, finished", job
    yield "status", ["jobs.status", f"{folder}/text"]
    yield "score, exact", ["jobs.score", f"{folder}/text", "--scorer=exact", "--reference=prompt"]
    for layout in ("jsonl", "parquet"):
        yield (
            f"export, {layout}",
            ["jobs.export", f"{folder}/text", f"--layout={layout}", f"--to={folder}/{layout}"],
        )

    draw = ["jobs.generate", "modality=text2img", f"dit.engine={ENGINE}", f"data.path={folder}/few.jsonl"]
    for samples in (1, 4, 10):
        yield f"draw, samples={samples}", [*draw, f"samples={samples}", f"output.dir={folder}/x{samples}"]
    yield "report, samples=10", ["jobs.report", f"{folder}/x10", f"--to={folder}/report"]
    for layout in LAYOUTS:
        run = {"dpg": "x4", "wise": "x1", "imgedit": "x1"}.get(layout, "x10")
        yield (
            f"export, {layout}",
            ["jobs.export", f"{folder}/{run}", f"--layout={layout}", f"--to={folder}/{layout}"],
        )


def measure(arguments: list[str], folder: Path) -> str:
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        environment = os.environ | {"BENCHMARK_PHOTOS": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed:\n{(folder / 'log').read_text()}")
    return f"{time.perf_counter() - start:8.1f} s {usage.ru_maxrss / 1024:6.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=100_000, help="a tenth as many in xlsx, a thousandth drawn"
    )
    parser.add_argument("--start", default="--help", help="skip the lines before this one")
    options = parser.parse_args()
    rows = options.rows
    with scratch() as small, scratch() as large:
        for folder, count in ((small, rows), (large, rows * 10)):
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_inputs, folder, count).result()
        print(f"{'':24}{rows:20,}{rows * 10:20,}")
        lines = zip(commands(small), commands(large), strict=True)
        for (name, first), (_, second) in dropwhile(lambda line: line[0][0] != options.start, lines):
            print(f"{name:24}{measure(first, small)}{measure(second, large)}", flush=True)


if __name__ == "__main__":
    main()
