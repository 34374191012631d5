"""Driving `jobs.generate` with the quick engine, and checking what it leaves."""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs import ROOT, generate, status
from jobs.cli import run_command
from jobs.store import open_store

ENGINE = "tests.quick_engine.QuickEngine"
TEXT = ("+modality=text2text", f"ar.engine={ENGINE}")
IMAGE = ("+modality=text2img", f"ar.engine={ENGINE}", f"dit.engine={ENGINE}")
JUDGE = ("ar.engine=tests.evaluation.judge.Engine", "data.template={prompt}")
PROVENANCE = ("input_hash", "code_hash", "device_seconds")
LOOK = ("+modality=img2text", f"ar.engine={ENGINE}", "prompt=look")

on_disk_and_s3 = pytest.mark.parametrize(
    "job", ["disk", pytest.param("s3", marks=pytest.mark.s3)], indirect=True
)


class Ended(NamedTuple):
    code: int
    output: str


def seed_of(row, sample):
    """The documented formula, for seed=0."""
    return (row * 0x9E3779B1 + sample * 0x85EBCA6B) % 2**31


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


class Job:
    def __init__(self, folder, capsys, out):
        self.folder, self.capsys = folder, capsys
        self.input, self.out = folder / "prompts.jsonl", out
        self.processes = []

    def write(self, prompts):
        prompts = [f"prompt {row}" for row in range(prompts)] if isinstance(prompts, int) else prompts
        self.input.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

    def append(self, prompts):
        with self.input.open("a") as file:
            file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)

    @property
    def store(self):
        return open_store(self.out)

    def arguments(self, *overrides):
        return [f"++data.path={self.input}", f"++output.dir={self.out}", *overrides]

    def call(self, main, *arguments):
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            run_command(main, [str(argument) for argument in arguments])
        return Ended(exit.value.code, "".join(self.capsys.readouterr()))

    def run(self, *overrides):
        return self.call(generate.main, *self.arguments(*overrides))

    def status(self):
        return json.loads(self.call(status.main, self.out, "--json").output)

    def start(self, *overrides, inside=(), **environment):
        process = subprocess.Popen(
            [*inside, sys.executable, "-m", "jobs.generate", *self.arguments(*overrides)],
            env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.processes.append(process)
        return process

    def rows(self, directory=None):
        data = open_store(directory or self.out) / "data"
        return [
            row for name in data.names() for row in pq.read_table(pa.BufferReader(data.get(name))).to_pylist()
        ]

    def results(self, directory=None):
        """Without what tells how and when each was made."""
        return [{name: row[name] for name in row if name not in PROVENANCE} for row in self.rows(directory)]

    def trace(self, event):
        path = self.folder / "trace"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def requested(self, stage=None):
        batches = (batch for batch in self.trace("batch") if stage in (None, batch["stage"]))
        return [tuple(key) for batch in batches for key in batch["keys"]]

    def snapshot(self):
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in self.out.rglob("*")}

    def assert_whole(self, rows, samples=1, failed=()):
        """Each sample is there exactly once, with its seed and its own prompt's result."""
        found = sorted(self.rows(), key=lambda row: (row["row"], row["sample"]))
        wanted = [(row, sample, seed_of(row, sample)) for row in range(rows) for sample in range(samples)]
        assert [(row["row"], row["sample"], row["seed"]) for row in found] == wanted
        assert {row["row"] for row in found if row["error"]} == set(failed)
        for row in found:
            assert row["error"] or row["image"] or row["text"].startswith(f"{row['prompt']}|{row['seed']}")
