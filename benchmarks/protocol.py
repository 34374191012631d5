"""The run protocol at scale, in bytes and calls: how work is shared out, and what joining a huge run reads.

The huge run's files, catalog, logs and leases are written by the store's own code, with no engine.
Its input is real. A joining worker is the real command, stopped at its first request.
"""

import argparse
import io
import os
import resource
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
from PIL import Image

from benchmarks.race import ROOT, scratch
from jobs.reader.indexing import stored_layout
from jobs.store import Run
from jobs.store.catalog import PartSummary
from jobs.store.claims import Claim
from jobs.store.leases import WorkerId
from jobs.store.parts import Footer, encode_part
from jobs.store.schema import to_batch
from jobs.store.tally import Tally

FREE, STOPPING = "benchmarks.free_engine.FreeEngine", "benchmarks.free_engine.StoppingEngine"
DRAW = ("modality=text2img", f"dit.engine={STOPPING}", "dit.size=1024x1024")
# Every Python process of a command runs this. It notes the opens, listings and reads below a folder.
COUNTER = """
import builtins, io, os, sys
log = os.open(os.environ["COUNT_TO"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
below = os.environ["COUNT_BELOW"]
def note(kind, path, size=0):
    os.write(log, f"{kind}\\t{size}\\t{path}\\n".encode())
class Counted(io.FileIO):
    def readinto(self, buffer):
        size = super().readinto(buffer); note("read", self.name, size); return size
    def readall(self):
        data = super().readall(); note("read", self.name, len(data)); return data
def counted_open(file, mode="r", *args, real=open, **named):
    if mode == "rb" and str(file).startswith(below):
        return io.BufferedReader(Counted(file))
    return real(file, mode, *args, **named)
builtins.open = io.open = counted_open
def hook(event, args):
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith(below):
        note("open" if event == "open" else "list", args[0])
sys.addaudithook(hook)
"""


def command(folder: Path, name: str, *arguments: object, **environment: str) -> tuple[Counter, float]:
    """What it opened, listed and read below the folder, and its CPU seconds."""
    with scratch() as tools:
        (tools / "sitecustomize.py").write_text(COUNTER)
        counting = {"PYTHONPATH": f"{tools}:{ROOT}", "COUNT_TO": f"{tools}/log", "COUNT_BELOW": str(folder)}
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        python = [sys.executable, "-m", f"jobs.{name}", *map(str, arguments)]
        ended = subprocess.run(
            python, env=os.environ | counting | environment, cwd=ROOT, capture_output=True, text=True
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        if ended.returncode and "stopped at its first request" not in ended.stderr:
            raise SystemExit(ended.stderr[-3000:])
        counts: Counter = Counter()
        shards = set()
        for kind, size, path in (line.split("\t") for line in (tools / "log").read_text().splitlines()):
            counts[kind] += int(size) if kind == "read" else 1
            shards |= {path} if kind == "read" and path.endswith(".tar") else set()
        counts["shards"] = len(shards)
    return counts, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def write_prompts(path: Path, rows: int) -> str:
    with path.open("w") as file:
        file.writelines(f'{{"prompt": "a photo of thing number {row}"}}\n' for row in range(rows))
    return f"data.path={path}"


def sharing(folder: Path) -> None:
    for rows, samples, workers in (1, 50_000, 64), (8000, 1, 1000):
        out = folder / f"sharing-{rows}"
        data = write_prompts(folder / f"{rows}.jsonl", rows)
        command(folder, "generate", *DRAW, data, f"samples={samples}", f"output.dir={out}")
        sizes = [chunk.size for chunk in Run.open(out).grid]
        print(
            f"{rows:,} x {samples:,} samples at 1024x1024, for {workers:,} workers: {len(sizes):,} chunks, "
            f"of at most {max(sizes) * 3 * 1024 * 1024 / 1e6:.0f} MB"
        )


def half_done(run: Run, peers: int) -> None:
    """Publish half of the chunks, and give each peer a chunk with five saved samples."""
    chunks, layout, summaries = list(run.grid), stored_layout(run), {}
    for chunk in chunks[: len(chunks) // 2]:
        records = to_batch({"row": chunk.rows, "sample": [0] * chunk.size})
        footer = Footer(run.manifest.id, 9, layout.stamp(chunk.rows), Tally.of(records))
        data = encode_part(pa.Table.from_batches([records]), footer)
        summaries[chunk.name] = PartSummary.of(
            run.directory.create(run.part_key(chunk.name), data, durable=False), footer
        )
    run.catalog.update(summaries)
    for chunk in chunks[len(chunks) // 2 :][:peers]:
        worker = WorkerId.new(lease_seconds=86_400)._replace(machine="elsewhere")
        run.leases.renew(worker, rate=0.1)
        claim = Claim.take(run, chunk, worker, layout.stamp(chunk.rows))
        for row in chunk.rows[:5]:
            claim.save(to_batch({"row": [row], "sample": [0]}))


def joining(folder: Path, rows: int, peers: int) -> None:
    out = folder / f"joining-{rows}"
    job = (*DRAW, write_prompts(folder / f"{rows}.jsonl", rows), f"output.dir={out}")
    array = {"SLURM_ARRAY_JOB_ID": "1", "SLURM_ARRAY_TASK_COUNT": str(peers)}
    command(folder, "generate", *job, **array)
    half_done(run := Run.open(out), peers)
    first, _ = command(folder, "generate", *job, **array)
    counts, _ = command(folder, "generate", *job, **array)
    _, seconds = command(folder / "nothing counted", "status", out)
    print(
        f"{rows:,} rows, {len(run.directory.names('data')):,} files, {peers:,} peers: "
        f"a worker joins with {counts['read'] / 1e6:.1f} MB read, {counts['open']:,} opens and "
        f"{counts['list']} listings "
        f"(the array's first: {first['read'] / 1e6:.1f} MB, {first['open']:,} opens); "
        f"jobs.status takes {seconds:.1f} CPU seconds"
    )


def restarting(folder: Path, shards: int, each: int = 50) -> None:
    Image.effect_noise((128, 128), 64).save(picture := io.BytesIO(), "png")
    (corpus := folder / "corpus").mkdir()
    for shard in range(shards):
        with tarfile.open(corpus / f"{shard:05d}.tar", "w") as archive:
            for number in range(each):
                member = tarfile.TarInfo(f"{shard}-{number}.png")
                member.size = picture.seek(0, os.SEEK_END)
                archive.addfile(member, io.BytesIO(picture.getvalue()))
    job = ("modality=img2text", f"ar.engine={FREE}", "prompt=Describe it.", f"data.path={corpus}")
    job += (f"output.dir={folder / 'captions'}",)
    command(corpus, "generate", *job, f"data.limit={(shards - 2) * each}")
    counts, _ = command(corpus, "generate", *job)
    total = sum(path.stat().st_size for path in corpus.iterdir())
    print(
        f"A restart with 2 of {shards} tar shards left reads from {counts['shards']} of them: "
        f"{counts['read'] / 1e6:.1f} of {total / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    with scratch() as folder:
        sharing(folder)
        for rows in (options.rows // 10, options.rows):
            joining(folder, rows, peers=1000)
        restarting(folder, shards=400)


if __name__ == "__main__":
    main()
