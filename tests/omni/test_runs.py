"""The real vllm-omni, mostly through `python -m jobs.generate`. Starting it is slow, so runs are shared."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

from jobs import ROOT
from pipelines.contract import Request
from pipelines.engines.omni import KIND
from pipelines.topology import after_thinking
from tests.native.support import by_key
from tests.omni.checkpoint import Sizes, build
from tests.omni.tasks import PARITY, task_for

pytestmark = pytest.mark.omni

TIMEOUT_S = 900
SQUARE, CHOSEN = (128, 128), (160, 96)
# The last two differ in their seeds alone.
DRAWINGS = [{"prompt": prompt} for prompt in ("a cat", "x" * 3000, "an <img> tag", "two birds", "two birds")]
DRAWINGS.append({"prompt": "an overflow", "width": 256, "height": 64})
OWN_SIZES = ("data.width_column=width", "data.height_column=height")
GOOD, OVERFLOWING = (0, 3, 4), 5
UNUSED = ("dit.options.unused_weights=[value_head.]",)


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
            # A cluster's own setting, for jobs on several nodes.
            env=os.environ | {"OMNI_CPU_SAVE_KV": str(folder), "GLOO_SOCKET_IFNAME": "ib0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, code):
        self.listeners, self.output, deadline = set(), None, time.monotonic() + TIMEOUT_S
        try:
            while self.output is None:
                assert time.monotonic() < deadline
                self.listeners |= listeners()
                with suppress(subprocess.TimeoutExpired):
                    self.output = self.process.communicate(timeout=1)[0]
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


def listeners():
    """The addresses of the open TCP and UDP ports of this network namespace, which holds only the test."""
    sockets = psutil.net_connections("inet")
    return {each.laddr.ip for each in sockets if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}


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
    return Run(checkpoint, folder, DRAWINGS, "+modality=text2img", "dit.size=128x128", *OWN_SIZES).finish(3)


def test_a_fixed_size_is_drawn_on_the_ar_stages_kv(joined):
    rows = [joined.rows()[index] for index in GOOD]
    for row in rows:
        assert re.fullmatch("[A-D][E-H][I-L] [M-P][Q-T][U-X]", f"{row['think']} {row['recaption']}")
        assert (size(row), row["finish_reason"], row["warnings"] or []) == (SQUARE, "stop", [])
    rows.append(joined.rows()[OVERFLOWING])
    assert joined.reused_lengths == sorted(row["prompt_tokens"] + row["output_tokens"] - 1 for row in rows)


def test_every_listener_is_on_loopback(joined):
    assert joined.listeners == {"127.0.0.1"}


def test_a_picture_that_holds_nan_fails_its_row(joined):
    row = joined.rows()[OVERFLOWING]
    assert row["error"].startswith("image overflowed") and row["recaption"] and not row["image"]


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

    matches = [
        sum(kv.shape == reused.shape and agree(kv, reused) for kv in run.prefix_kv)
        for reused in joined.prefix_kv
    ]
    assert sorted(matches) == [0] + [1] * len(GOOD)  # The row that overflowed is not drawn again.
    assert run.listeners == {"127.0.0.1"}  # Here the stage runs inside the job's own worker.


def test_the_distilled_image_stage_edits_alone(checkpoint, tmp_path):
    distilled = build(tmp_path / "distilled", Sizes(base_size=128, distilled=1))
    rows = [{"prompt": "Add a hat", "images": pictures(1)}]
    run = Run(distilled, tmp_path, rows, "+modality=img2img", "+topology=dit").finish(0)
    assert [size(row) for row in run.rows()] == [CHOSEN]  # Also the input image's bucket.
    assert [kv.shape[1] for kv in run.prefix_kv] == [1]  # It has no negative branch.


def test_an_automatic_size_is_drawn_in_two_passes_from_the_same_thoughts(checkpoint, joined, tmp_path):
    run = Run(checkpoint, tmp_path, DRAWINGS, "+modality=text2img", "dit.batch_size=2", *OWN_SIZES).finish(3)
    rows = run.rows()
    assert [size(rows[index]) for index in GOOD] == [CHOSEN] * 3
    assert thoughts(rows) == thoughts(joined.rows())
    assert rows[OVERFLOWING]["error"].startswith("image overflowed")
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


def test_edits_reuse_kv_and_a_dead_stage_is_started_again(checkpoint, tmp_path):
    rows = [{"prompt": "Add a hat", "images": pictures(count)} for count in (1, 2) * 2]
    run = Run(checkpoint, tmp_path, rows, "+modality=img2img", "ar.batch_size=2")
    deadline = time.monotonic() + TIMEOUT_S
    while len(run.reused_lengths) < 2 and run.process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)
    family = psutil.Process(run.process.pid).children(recursive=True)
    drawing = int(re.search(r"DiffusionWorker pid=(\d+)", run.log)[1])
    next(process for process in family if process.pid == drawing).kill()
    run.finish(0)

    assert "target size=96x160 (AR ratio_idx=12)" in run.log
    for process in family:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE
    assert min(run.reused_lengths) > 128  # The input images' KV was handed over too.
    assert run.log.count("vLLM-Omni deploy file") == 2
    assert [size(row) for row in run.rows()] == [CHOSEN] * len(rows)


@pytest.fixture(scope="module")
def fine_tune(checkpoint, tmp_path_factory):
    """Saved from inside a trainer's wrappers, with a head of its own. Its rewrites tokenise differently."""
    folder = build(tmp_path_factory.mktemp("fine_tune"), Sizes(base_size=128, merges=1))
    weights = load_file(folder / "model.safetensors") | {"value_head.weight": torch.zeros(1)}
    wrapped = {f"module._orig_mod.{name}": tensor.clone() for name, tensor in weights.items()}
    save_file(wrapped, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def engine_task(checkpoint, *overrides):
    small = ("ar.options.max_model_len=2048", "ar.options.max_num_batched_tokens=2048", "dit.steps=2")
    devices = ("platform=cpu", "ar.devices=[0]", "dit.devices=[0]")
    return task_for(
        "modality=img2img", "dit.size=128x128", *small, *devices, *UNUSED, *overrides, folder=checkpoint
    )


def edit(row, seed):
    # The rich input keeps vLLM from taking an equal row's encoding from its cache.
    images, rich = [Image.open(*pictures(1)).convert("RGB")], {"mm_processor_kwargs": {"row": row}}
    return Request((row, 0), seed, "Add a hat", images, rich_inputs=rich)


@pytest.fixture(scope="module")
def edits(fine_tune, tmp_path_factory):
    """Reasoning cut in the thought, cut in the rewrite, and whole. A sweep would hand no KV over."""
    folder, task = tmp_path_factory.mktemp("edits"), engine_task(fine_tune)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNI_CPU_SAVE_KV", str(folder))
        with closing(KIND.load(task)) as engine:
            results = []
            for tokens, seeds in ((2, {0: 3}), (7, {1: 4}), (32, {2: 1, 3: 5, 4: 2, 5: 5})):
                limited = replace(task, ar=replace(task.ar, max_tokens=tokens))
                requests = [edit(row, seed) for row, seed in seeds.items()]
                results += zip(requests, by_key(engine.stream(requests, limited)), strict=True)
    return results, [torch.load(path) for path in folder.glob("*.embedded")]


def test_reasoning_that_the_kv_does_not_fit_is_drawn_as_a_later_run_draws_it(fine_tune, edits):
    results, task = edits[0][:3], engine_task(fine_tune, "topology=dit", "bot_task=think_recaption")
    assert [(result.error, len(result.recaption or "")) for _, result in results] == [
        (None, 0),
        (None, 2),
        (None, 3),
    ]
    with closing(KIND.load(task)) as engine:
        later = by_key(engine.stream([after_thinking(*pair) for pair in results], task))
    assert [result.image.tobytes() for result in later] == [result.image.tobytes() for _, result in results]


def test_an_input_images_noise_is_its_own_rows(edits):
    batches = edits[1]
    assert max(map(len, batches)) > 1
    first, second = (embedding for batch in batches for seed, embedding in batch if seed == 5)
    assert torch.equal(first, second)
    assert not any(torch.equal(first, other) for batch in batches for seed, other in batch if seed != 5)


def test_a_batch_of_denoising_steps_also_declines_kv_that_does_not_fit(fine_tune, tmp_path):
    overrides = ("+modality=text2img", "dit.size=128x128", "dit.batch_size=2", *UNUSED)
    run = Run(fine_tune, tmp_path, DRAWINGS[3:5], *overrides).finish(0)
    assert [size(row) for row in run.rows()] == [SQUARE] * 2
    assert not run.reused_lengths


def test_devices_that_the_worker_cannot_see_are_never_taken(checkpoint, tmp_path):
    overrides = ("+modality=text2img", "+topology=dit", "dit.devices=[4,5,6,7]")
    run = Run(checkpoint, tmp_path, DRAWINGS, *overrides).finish(2)
    assert "dit.devices=[4, 5, 6, 7], but this worker sees 1" in run.output


@pytest.mark.parametrize("stage", ["ar", "dit"])
def test_weights_that_do_not_fit_give_advice(checkpoint, tmp_path, stage):
    """The allocator itself refuses, before the stage looks for weight files."""
    huge = shutil.copytree(checkpoint, tmp_path / "huge", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((huge / "config.json").read_text()) | {"vocab_size": 2**42}
    (huge / "config.json").write_text(json.dumps(config))
    run = Run(huge, tmp_path, DRAWINGS, "+modality=text2img", f"+topology={stage}").finish(2)
    assert "does not fit in memory" in run.output and f"{stage}.quantization=fp8" in run.output


RANK = """
import sys, torch
from pipelines.engines.omni.loopback import confine_rendezvous

confine_rendezvous()
torch.distributed.init_process_group("gloo", "tcp://localhost:29500", rank=int(sys.argv[1]), world_size=2)
torch.distributed.all_reduce(total := torch.ones(1))
print(int(total), flush=True)
sys.stdin.read()
"""


def test_several_ranks_meet_on_loopback(checkpoint):
    """The CPU platform has one rank, so these are plain processes."""
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", RANK, rank], cwd=ROOT, **pipes))
            for rank in "01"
        ]
        assert [rank.stdout.readline() for rank in ranks] == ["2\n", "2\n"]
        assert listeners() == {"127.0.0.1"}
