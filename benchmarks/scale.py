"""Time and peak memory of every command, input and Python call, at one size and at ten times that size."""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.inputs import photo, write_rows
from benchmarks.race import ROOT, scratch

ENGINE = "benchmarks.free_engine.FreeEngine"
WRITE = ("modality=text2text", f"ar.engine={ENGINE}")
DESCRIBE = ("modality=img2text", f"ar.engine={ENGINE}", "prompt=Describe it.")
DRAW = ("modality=text2img", f"dit.engine={ENGINE}")
LAYOUTS = ("geneval", "dpg", "compbench", "wise", "imgedit", "flat", "imagefolder", "webdataset")

Line = tuple[str, list[str]]  # A name, and Python's arguments.


def command(name: str, job: str, *arguments: object) -> Line:
    return name, ["-m", f"jobs.{job}", *map(str, arguments)]


def call(code: str, **values: object) -> Line:
    return code, ["-c", f"from genbatch import *; globals().update({values!r}); {code}"]


def export(run: Path, layout: str, *options: str) -> Line:
    name = " ".join([layout, *options])
    to = run.with_name(f"{run.name} {name}")
    return command(f"export, {name}", "export", run, f"--layout={layout}", f"--to={to}", *options)


def scoring(run: Path) -> Line:
    return command("score, a function", "score", run, "--scorer=benchmarks.rivals.luck", "--name=luck")


def text_rows(folder: Path, count: int) -> Iterator[Line]:
    yield command("--help", "generate", "--help")
    run = folder / "run"
    job = [*WRITE, f"data.path={folder}/in.jsonl", f"output.dir={run}"]
    yield command("dry_run, jsonl", "generate", *job, "dry_run=true")
    yield command("first row", "generate", *job, "data.limit=1")
    yield command("generate", "generate", *job)
    yield command("rerun, finished", "generate", *job)
    yield command("status", "status", run)
    yield command("score, exact", "score", run, "--scorer=exact", "--reference=prompt")
    yield command("report", "report", run, f"--to={folder}/report")
    yield from (export(run, layout) for layout in ("jsonl", "parquet", "sft", "openai"))
    yield call("len(open_run(run))", run=str(run))
    yield call("next(iter(open_run(run)))", run=str(run))
    yield call("all(open_run(run))", run=str(run))
    yield call("open_run(run).to_pandas()", run=str(run))


def fewer_text_rows(folder: Path, count: int) -> Iterator[Line]:
    for suffix in ("json", "csv", "txt", "parquet", "xlsx"):
        job = [*WRITE, f"data.path={folder}/in.{suffix}"]
        yield command(f"dry_run, {suffix}", "generate", *job, "dry_run=true")
    run = folder / "run"
    job = [*WRITE, f"data.path={folder}/in.jsonl", f"output.dir={run}"]
    yield call("generate(*job)", job=job)
    for part in sorted(run.glob("data/*"))[::2]:
        part.unlink()
    yield command("resume, half done", "generate", *job)
    yield command("generate, from a run", "generate", *WRITE, f"data.path={run}", f"output.dir={folder}/next")
    yield call("open_run(run).score(len, by='tag')", run=str(run))
    yield call("open_run(run).to_dataset()", run=str(run))


def conversations(folder: Path, count: int) -> Iterator[Line]:
    run, engine = folder / "run", "ar.engine=benchmarks.rivals.ThinkingEngine"
    job = [
        "modality=text2text",
        engine,
        f"data.path={folder}/in.jsonl",
        "data.system_column=tag",
        "samples=4",
    ]
    yield command("generate, samples=4", "generate", *job, f"output.dir={run}")
    yield scoring(run)
    yield from (export(run, layout) for layout in ("sft", "openai"))
    yield export(run, "pairs", "--score=luck")
    yield from (export(run, layout, "--score=luck", "--best=1") for layout in ("sft", "jsonl"))


def prompts_drawn(folder: Path, count: int) -> Iterator[Line]:
    for samples in (1, 4, 10):
        job = [*DRAW, f"data.path={folder}/in.jsonl", f"samples={samples}", f"output.dir={folder}/x{samples}"]
        yield command(f"generate, samples={samples}", "generate", *job)
    run = folder / "x10"
    yield command("report", "report", run, f"--to={folder}/report")
    for layout in LAYOUTS:
        yield export(folder / {"dpg": "x4", "wise": "x1", "imgedit": "x1"}.get(layout, "x10"), layout)
    yield scoring(run)
    yield from (export(run, "pairs", "--score=luck"), export(run, "openai"))
    for kind, path in {"run": run, "folder": folder / "x10 flat"}.items():
        job = [*DESCRIBE, f"data.path={path}", f"output.dir={folder}/{kind}"]
        yield command(f"img2text, from a {kind}", "generate", *job)
    for layout in ("imagefolder", "webdataset", "parquet", "sft"):
        name, arguments = export(folder / "folder", layout)
        yield f"{name}, of captions", arguments
    yield call("all(row['image'].load() for row in open_run(run))", run=str(run))
    yield call("open_run(run).to_dataset()[-1]['image'].load()", run=str(run))


def sweep_points(folder: Path, count: int) -> Iterator[Line]:
    prompts, runs = write_rows(folder / "prompts.jsonl", rows_of(100)), folder / "sweep"
    steps = ",".join(str(number + 1) for number in range(count))
    job = [*DRAW, f"data.path={prompts}", f"dit.steps={steps}", f"output.dir={runs}"]
    yield call("sweep(*job)", job=job)
    yield command("rerun, finished", "generate", "-m", *job)
    yield command("status", "status", runs)
    yield command("score, a function", "score", runs, "--scorer=builtins.len", "--by=tag")
    yield command("report", "report", runs, f"--to={folder}/report")
    yield export(runs, "flat")
    yield call("open_sweep(runs).to_pandas()", runs=str(runs))


# Each with what `--rows` is divided by, so that the whole takes a few minutes.
SECTIONS = {text_rows: 1, fewer_text_rows: 10, conversations: 20, prompts_drawn: 1000, sweep_points: 10_000}


def rows_of(count: int) -> Iterator[dict]:
    for row in range(count):
        yield {
            "prompt_id": row + 1,
            "prompt": f"a photo of boat {row}, at dawn",
            "tag": f"t{row % 6}",
            "include": [{"class": "boat", "count": 1}],
        }


def write_inputs(folder: Path, count: int, in_every_format: bool) -> None:
    """In a process of its own, since a child's peak memory starts from its parent's."""
    write_rows(folder / "in.jsonl", rows_of(count))
    for number in range(16):
        photo(number, 64).save(folder / f"{number}.bmp")
    if not in_every_format:
        return
    rows = list(rows_of(count))
    (folder / "in.json").write_text(json.dumps(rows))
    (folder / "in.txt").write_text("".join(row["prompt"] + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), folder / "in.parquet")
    table = [("id", "prompt"), *((row["prompt_id"], row["prompt"]) for row in rows)]
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for cells in table:
        sheet.append(cells)
    book.save(folder / "in.xlsx")


def measure(arguments: list[str], folder: Path) -> str:
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        environment = os.environ | {"BENCHMARK_PHOTOS": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed:\n{(folder / 'log').read_text()}")
    return f"{time.perf_counter() - start:8.1f} s {usage.ru_maxrss / 1024:6.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller size of the first section")
    parser.add_argument("--only", choices=[each.__name__ for each in SECTIONS], help="one section")
    options = parser.parse_args()
    for section, divisor in SECTIONS.items():
        if options.only not in (None, section.__name__):
            continue
        count = max(1, options.rows // divisor)
        with scratch() as small, scratch() as large:
            for folder, size in ((small, count), (large, count * 10)):
                with ProcessPoolExecutor(1) as writer:
                    writer.submit(write_inputs, folder, size, section is fewer_text_rows).result()
            print(f"\n{section.__name__:52}{count:20,}{count * 10:20,}")
            for (name, first), (_, second) in zip(
                section(small, count), section(large, count * 10), strict=True
            ):
                print(f"  {name:50}{measure(first, small)}{measure(second, large)}", flush=True)


if __name__ == "__main__":
    main()
