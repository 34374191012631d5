"""An engine that costs nothing, from JSONL to Parquet, against general batch runners.

Peers get their input cut into one file per core. Compare whole processes: there is no model to load.
"""

import io
import itertools
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.inputs import photo, questions, write_rows
from benchmarks.peers.free import CORES
from benchmarks.peers.free_model import PHOTOS
from benchmarks.race import OURS, ROOT, Command, Contender, genbatch, parser_for, peer, race, scratch
from jobs.store import Run, Store, open_store
from jobs.store.base import unique_name
from tests import s3

ENGINE = "benchmarks.free_engine.FreeEngine"
PEERS = ROOT / ".venv-peers"


def is_isolated() -> bool:
    return psutil.net_if_addrs().keys() == {"lo"}


def install_peers() -> Path:
    if is_isolated():
        return PEERS / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
    packages = ["daft", "ray[data]", "datatrove[io,s3]", "datasets", "imagecodecs", "orjson", "pillow"]
    subprocess.run([PEERS / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)
    return PEERS / "bin/python"


def in_bucket(contender: Contender) -> Contender:
    """Each round writes to a new folder of the bucket, and leaves its name where its results would be."""

    def commands(out: Path) -> Sequence[Command]:
        out.mkdir()
        (out / "url").write_text(url := f"s3://{s3.BUCKET}/{unique_name()}")
        return contender(url)

    return commands


def results_at(out: Path) -> Store:
    return open_store((out / "url").read_text() if (out / "url").exists() else out)


def compare_rows(our_place: Path, their_place: Path) -> str:
    ours, theirs = results_at(our_place), results_at(their_place)

    def content(value: str | bytes) -> int:
        return hash(value if isinstance(value, str) else Image.open(io.BytesIO(value)).tobytes())

    mine = [content(r["text"] or r["image"]["bytes"]) for r in Run.open(ours).records(["text", "image"])]
    files = (pa.BufferReader(theirs.get(name)) for name in theirs.names() if name.endswith(".parquet"))
    others = [row for file in files for row in pq.read_table(file).to_pylist()]
    if mine != [
        content(row.get("answer") or row["image"]) for row in sorted(others, key=lambda row: row["n"])
    ]:
        raise SystemExit(f"{their_place.name} wrote other rows.")
    sizes = [sum(stat.size for stat in folder.stats().values()) for folder in (ours / "data", theirs)]
    return f"same rows; {sizes[0] / 1e6:.0f} MB against {sizes[1] / 1e6:.0f} MB"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "kind", choices=["png", "fast-png", "text"], help="fast-png gives peers our PNG encoder"
    )
    parser.add_argument("--rows", type=int)
    parser.add_argument("--workers", type=int, default=1, help="ours, for text")
    parser.add_argument("--s3", action="store_true", help="write text to a MinIO on loopback")
    options = parser.parse_args()
    count, python = options.rows or (200_000 if options.kind == "text" else 500), install_peers()
    if options.s3 and not is_isolated():
        # The server and all contenders must share one namespace.
        os.execv(ROOT / "tests/loopback-only", ["loopback-only", *sys.orig_argv])
    with scratch() as folder, ExitStack() as servers:
        os.environ["BENCHMARK_PHOTOS"] = str(folder)
        for number in range(PHOTOS):
            photo(number).save(folder / f"{number}.bmp")
        prompts = itertools.cycle(questions(5000, seed=0))
        rows = [{"n": number, "prompt": next(prompts)} for number in range(count)]
        (shards := folder / "shards").mkdir()
        for core in range(CORES):
            write_rows(shards / f"{core}.jsonl", rows[core::CORES])
        data = f"data.path={write_rows(folder / 'rows.jsonl', rows)}"
        if options.kind == "text":
            ours, libraries = (
                genbatch("modality=text2text", f"ar.engine={ENGINE}", data, f"workers={options.workers}"),
                ["datatrove"],
            )
        else:
            ours = genbatch("modality=text2img", f"dit.engine={ENGINE}", data)
            libraries = ["daft", "ray", "datatrove", "datasets"]
        peers = {name: peer("free", name, shards, count, options.kind, python=python) for name in libraries}
        contenders = {OURS: ours, **peers}
        if options.s3:
            os.environ.update(servers.enter_context(s3.minio(folder / "minio")))
            contenders = {name: in_bucket(contender) for name, contender in contenders.items()}
        race(contenders, count, compare_rows, options, folder, isolated=not options.s3)


if __name__ == "__main__":
    main()
