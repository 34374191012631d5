"""The first command in the README, on the platform under test."""

import io
import subprocess
import sys

import pytest
from PIL import Image

from jobs import ROOT
from jobs.store import Run
from pipelines.demo.check import mistakes
from tests.diffusers.support import PLATFORM


@pytest.mark.slow
@pytest.mark.parametrize("modality", ["text2img", "img2img"])
def test_the_demo_draws_what_its_prompts_ask_for(tmp_path, modality):
    settings = [f"+modality={modality}", f"platform={PLATFORM}", f"output.dir={tmp_path / 'run'}"]
    job = subprocess.run([sys.executable, "-m", "jobs.generate", *settings], cwd=ROOT, stderr=subprocess.PIPE)
    if job.returncode:
        sys.stderr.buffer.write(job.stderr)
        pytest.fail(job.stderr.decode().strip().rpartition("\n")[2])
    records = list(Run.open(tmp_path / "run").records(["prompt", "image"]))
    right = [not mistakes(row["prompt"], Image.open(io.BytesIO(row["image"]["bytes"]))) for row in records]
    assert len(right) >= 4 and sum(right) >= len(right) - 1
