"""The real vllm-omni, through `python -m jobs.generate`. Starting it is slow, so runs are shared."""

import io
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from PIL import Image

from jobs import ROOT
from tests.omni.checkpoint import Sizes, build
from tests.omni.tasks import PARITY

pytestmark = pytest.mark.omni

TIMEOUT_S = 900
SQUARE, CHOSEN = (128, 128), (160, 96)
# The last two differ in their seeds alone.
DRAWINGS = [{"prompt": prompt} for prompt in ("a cat", "x" * 3000, "an <img> tag", "two birds", "two birds")]
GOOD = (0, 3, 4)


class Run:
    def __init__(self, checkpoint, folder, rows, *overrides):
        self.directory, data = folder / "run", rows
        if isinstance(rows, list):
            data = folder / "rows.jsonl"
            data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.process = subprocess.Popen(
            [
                *(sys.executable, "-m", "jobs.generate", "model=hunyuan_image3", "trust_remote_code=true"),
                *(f"ar.model={checkpoint}", "ar.devices=[0]", "+ar.options.max_model_len=2048"),
                *(f"dit.model={checkpoint}", "dit.devices=[0]", "dit.steps=2"),
                *("+ar.options.max_num_batched_tokens=2048", f"data.path={data}"),
                *(f"output.dir={self.directory}", *overrides),
            ],
            cwd=ROOT,
            env=os.environ | {"OMNI_CPU_SAVE_KV": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, code):
        try:
            self.output = self.process.communicate(timeout=TIMEOUT_S)[0]
        finally:
            self.process.terminate()  # It ends its workers.
        assert self.process.returncode == code, self.output + self.log[-6000:]
        assert "omni_cpu refused" not in self.log
        return self

    @property
    def log(self):
        return "".join(path.read_text(errors="replace") for path in self.directory.glob(".work/logs/*"))

    @property
    def reused_lengths(self):
        return sorted(map(int, re.findall(r"KV reuse with positive_reuse_len=(\d+)", self.log)))

    @property
    def prefix_kv(self):
        """For each image drawn: (keys or values, guidance branch, token, head, channel)."""
        return [torch.load(path) for path in self.directory.parent.glob("*.kv")]

    def rows(self, point=""):
        parts = sorted(self.directory.glob(f"{point}{'/' if point else ''}data/*.parquet"))
        return [row for part in parts for row in pq.read_table(part).to_pylist()]


def size(row):
    return row["width"], row["height"]


def thoughts(rows):
    return [(rows[index]["think"], rows[index]["recaption"]) for index in GOOD]


def distance(first, second):
    pixels = [np.asarray(Image.open(io.BytesIO(row["image"]["bytes"])), float) for row in (first, second)]
    return np.abs(pixels[0] - pixels[1]).mean()


def pictures(count):
    return [str(PARITY.parent / "images" / name) for name in ("input_a.png", "input_b.png")[:count]]


@pytest.fixture(scope="module")
def joined(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    return Run(checkpoint, folder, DRAWINGS, "+modality=text2img", "dit.size=128x128").finish(3)


def test_a_fixed_size_is_drawn_on_the_ar_stages_kv(joined):
    rows = [joined.rows()[index] for index in GOOD]
    for row in rows:
        assert re.fullmatch("[A-D][E-H][I-L] [M-P][Q-T][U-X]", f"{row['think']} {row['recaption']}")
        assert (size(row), row["finish_reason"], row["warnings"] or []) == (SQUARE, "stop", [])
    assert joined.reused_lengths == sorted(row["prompt_tokens"] + row["output_tokens"] - 1 for row in rows)


def test_each_sample_has_its_own_seed(joined):
    rows = joined.rows()
    assert rows[3]["reply"] != rows[4]["reply"]
    assert distance(rows[3], rows[4]) > 5


def test_a_bad_request_fails_its_own_row_only(joined):
    errors = [row["error"] for row in joined.rows()]
    assert [index for index, error in enumerate(errors) if not error] == list(GOOD)
    assert errors[1].startswith("vLLM-Omni failed the request") and "2048" in errors[1]
    assert "<img>" in errors[2]


def test_reused_kv_equals_what_stored_thoughts_recompute(checkpoint, joined, tmp_path):
    """Scrambled or shifted KV would also log a reuse. This run also has a deploy file of its own."""
    stages = [{"stage_id": 0}, {"stage_id": 1, "devices": "0", "enforce_eager": True}]
    (tmp_path / "deploy.yaml").write_text(yaml.safe_dump({"stages": stages}))
    overrides = ("+modality=text2img", "+topology=dit", "+bot_task=think_recaption", "dit.size=128x128")
    run = Run(
        checkpoint,
        tmp_path,
        joined.directory,
        *overrides,
        "dit.devices=null",
        f"deploy_config={tmp_path / 'deploy.yaml'}",
    )
    assert thoughts(run.finish(3).rows()) == thoughts(joined.rows())
    assert not run.reused_lengths

    def agree(first, second):
        gap, scale = (torch.linalg.vector_norm(kv, dim=(0, 3, 4)) for kv in (first - second, first))
        return (gap > 0.05 * scale).sum() <= 2  # Rounding may send a token or two to another expert.

    assert len(joined.prefix_kv) == len(GOOD)
    for reused in joined.prefix_kv:
        assert sum(kv.shape == reused.shape and agree(kv, reused) for kv in run.prefix_kv) == 1


def test_the_distilled_image_stage_edits_alone(checkpoint, tmp_path):
    distilled = build(tmp_path / "distilled", Sizes(base_size=128, distilled=1))
    rows = [{"prompt": "Add a hat", "images": pictures(1)}]
    run = Run(distilled, tmp_path, rows, "+modality=img2img", "+topology=dit").finish(0)
    assert [size(row) for row in run.rows()] == [CHOSEN]  # Also the input image's bucket.
    assert [kv.shape[1] for kv in run.prefix_kv] == [1]  # It has no negative branch.


def test_an_automatic_size_is_drawn_in_two_passes_from_the_same_thoughts(checkpoint, joined, tmp_path):
    run = Run(checkpoint, tmp_path, DRAWINGS, "+modality=text2img", "dit.batch_size=2").finish(3)
    rows = run.rows()
    assert [size(rows[index]) for index in GOOD] == [CHOSEN] * 3
    assert thoughts(rows) == thoughts(joined.rows())
    assert not run.reused_lengths


def test_the_ar_stage_alone_answers_and_thinks(checkpoint, tmp_path):
    rich = [
        {"prompt_token_ids": [65, 66, 32]},
        {"mm_processor_kwargs": {"vae_generator_seed": 1}, "additional_information": {"note": ["kept"]}},
        {"prompt_embeds": [[0.0] * 128]},
    ]
    rows = [{"prompt": "Why?", "images": pictures(2)}]
    rows += [{"prompt": "Why?", "images": pictures(1)} | inputs for inputs in rich]
    sweep = ("-m", "+modality=text2text,img2text,text2img", "+topology=ar", "+bot_task=think")
    run = Run(checkpoint, tmp_path, rows, *sweep, "ar.max_tokens=2,32").finish(3)

    def point(modality, tokens):
        return run.rows(f"*{modality}*{tokens}") or run.rows(f"*{tokens}*{modality}")

    text, vision, thinking = (point(modality, "=32") for modality in ("text2text", "img2text", "text2img"))
    for row in (text[0], text[2], vision[0], vision[2]):
        assert re.fullmatch("[A-D][E-H][I-L] [0-2][3-5]", f"{row['think']} {row['text']}"), row
    assert text[1]["prompt_tokens"] == 3
    assert "prompt_embeds" in text[3]["error"]
    assert vision[0]["prompt_tokens"] > vision[2]["prompt_tokens"] > text[0]["prompt_tokens"] + 64
    # Left alone, vllm-omni would force a rewrite after every thought.
    assert (thinking[0]["reply"], size(thinking[0])) == (f"{thinking[0]['think']}</think>", CHOSEN)
    cut = point("text2img", "=2")[0]
    assert (cut["finish_reason"], size(cut)) == ("length", CHOSEN)
    assert cut["warnings"][0].startswith("thought cut off")
    assert run.log.count("vLLM-Omni deploy file") == 1


def test_edits_reuse_kv_and_a_dead_stage_ends_the_job_with_them_saved(checkpoint, tmp_path):
    rows = [{"prompt": "Add a hat", "images": pictures(count)} for count in (1, 2) * 10]
    run = Run(checkpoint, tmp_path, rows, "+modality=img2img", "ar.batch_size=2")
    deadline = time.monotonic() + TIMEOUT_S
    while len(run.reused_lengths) < 4 and run.process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)
    family = psutil.Process(run.process.pid).children(recursive=True)
    drawing = int(re.search(r"DiffusionWorker pid=(\d+)", run.log)[1])
    next(process for process in family if process.pid == drawing).kill()
    run.finish(1)

    assert "target size=96x160 (AR ratio_idx=12)" in run.log
    for process in family:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE
    assert min(run.reused_lengths) > 128  # The input images' KV was handed over too.
    assert "EngineDeadError" in run.output
    command = [sys.executable, "-m", "jobs.status", run.directory, "--json"]
    status = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True).stdout)
    assert status["done"] >= 2 and status["missing"] and not status["failed"]
