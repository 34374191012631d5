"""Daft, Ray Data, datatrove and `datasets.map` around a model that costs nothing, from JSONL to Parquet."""

import functools
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.peers.free_model import answer, png
from benchmarks.peers.script import warm

CORES = len(os.sched_getaffinity(0))


def with_daft(shards: str, out: Path, make) -> None:
    import daft

    @daft.func(return_dtype=daft.DataType.binary(), use_process=False)
    def draw(row):
        return make(row)

    frame = daft.read_json(f"{shards}/*.jsonl").into_batches(16)
    frame.with_column("image", draw(daft.col("n"))).write_parquet(str(out), compression="uncompressed")


def with_ray(shards: str, out: Path, make) -> None:
    import ray

    ray.init(num_cpus=CORES, include_dashboard=False, _node_ip_address="127.0.0.1")
    rows = ray.data.read_json(shards, lines=True, file_extensions=["jsonl"])
    rows.map(lambda row: row | {"image": make(row["n"])}).write_parquet(str(out), compression="none")


def with_datasets(shards: str, out: Path, make) -> None:
    import datasets

    rows = datasets.load_dataset("json", data_dir=shards, split="train", cache_dir=str(out / "cache"))
    rows.map(lambda row: {"image": make(row["n"])}, num_proc=CORES).to_parquet(out / "all.parquet")


def with_datatrove(shards: str, out: Path | str, make) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import ParquetWriter

    def generate(documents, rank=0, world_size=1):
        for document in documents:
            document.metadata |= (
                {"image": make(document.metadata["n"])} if make else {"answer": answer(document.text)}
            )
            yield document

    steps = [JsonlReader(shards, text_key="prompt"), generate, ParquetWriter(str(out), expand_metadata=True)]
    LocalPipelineExecutor(steps, tasks=CORES, logging_dir=f"{out}/logs", start_method="fork").run()


def main(out: str, library: str, shards: str, rows: str, kind: str) -> None:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", DAFT_ANALYTICS_ENABLED="0", SCARF_NO_ANALYTICS="true")
    make = None if kind == "text" else functools.partial(png, fast=kind == "fast-png")
    with tempfile.TemporaryDirectory() as local, warm(local if "://" in out else out, int(rows)) as folder:
        globals()[f"with_{library}"](shards, out if "://" in out else folder, make)


if __name__ == "__main__":
    main(*sys.argv[1:])
