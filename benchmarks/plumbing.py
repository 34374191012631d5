"""An engine that costs nothing, from JSONL to Parquet, against general batch runners.

Peers get their input cut into one file per core. Compare whole processes: there is no model to load.
"""

import io
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image

from benchmarks.inputs import photo, questions, write_rows
from benchmarks.peers.free import CORES
from benchmarks.peers.free_model import PHOTOS
from benchmarks.race import OURS, ROOT, genbatch, parser_for, peer, race, scratch
from jobs.store import Run

ENGINE = "benchmarks.free_engine.FreeEngine"
PEERS = ROOT / ".venv-peers"


def install_peers() -> Path:
    subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
    packages = ["daft", "ray[data]", "datatrove[io]", "datasets", "imagecodecs", "orjson", "pillow"]
    subprocess.run([PEERS / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)
    return PEERS / "bin/python"


def compare_rows(ours: Path, theirs: Path) -> str:
    def content(value: str | bytes) -> int:
        return hash(value if isinstance(value, str) else Image.open(io.BytesIO(value)).tobytes())

    mine = [content(r["text"] or r["image"]["bytes"]) for r in Run.open(ours).records(["text", "image"])]
    others = [row for file in theirs.glob("*.parquet") for row in pq.read_table(file).to_pylist()]
    if mine != [
        content(row.get("answer") or row["image"]) for row in sorted(others, key=lambda row: row["n"])
    ]:
        raise SystemExit(f"{theirs.name} wrote other rows.")
    sizes = [
        sum(file.stat().st_size for file in folder.glob("*.parquet")) for folder in (ours / "data", theirs)
    ]
    return f"same rows; {sizes[0] / 1e6:.0f} MB against {sizes[1] / 1e6:.0f} MB"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "kind", choices=["png", "fast-png", "text"], help="fast-png gives peers our PNG encoder"
    )
    parser.add_argument("--rows", type=int)
    parser.add_argument("--workers", type=int, default=1, help="ours, for text")
    options = parser.parse_args()
    count, python = options.rows or (200_000 if options.kind == "text" else 500), install_peers()
    with scratch() as folder:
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
        race({OURS: ours, **peers}, count, compare_rows, options, folder)


if __name__ == "__main__":
    main()
