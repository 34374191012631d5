"""Ray Data with checkpointing, on a running cluster, around a model that costs nothing."""

import sys

import ray
from ray.data.checkpoint import CheckpointConfig

from benchmarks.peers.free_model import png


def main(address: str, shards: str, out: str, encoder: str) -> None:
    ray.init(address, logging_level="ERROR")
    context = ray.data.DataContext.get_current()
    context.checkpoint_config = CheckpointConfig("n", f"{out}-checkpoint")
    context.enable_progress_bars = False
    # With lines=True the blocks are pandas', and Ray 2.61 cannot filter those when it resumes.
    files = ray.data.read_json(shards, file_extensions=["jsonl"])
    drawn = files.map(lambda row: row | {"image": png(row["n"], fast=encoder == "ours")})
    drawn.write_parquet(out, compression="none")


if __name__ == "__main__":
    main(*sys.argv[1:])
