"""One run never holds the pictures of two LoRAs."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from jobs import ROOT
from jobs.evaluation.redo import RedoCommands
from jobs.store import Run
from jobs.store.schema import SCHEMA
from pipelines.engines.pins import LORA_PINS
from tests.running.job import IMAGE

DEMO = ("+modality=text2img", "model=demo", "dit.steps=1")
FILE = "v1/ink.safetensors"
# The hub's library reads its environment once, so each command needs a process of its own.
PLAN = """
import json, sys
from jobs.cli import run_command
from jobs.generate import parse_arguments
from jobs.plan.drafts import draft_all
from jobs.plan.opening import open_plan
from jobs.plan.resume import examine

def main(arguments):
    invocation = parse_arguments(arguments)[0]
    points = [open_plan(examine(draft), invocation).task.dit for draft in draft_all(invocation)]
    print(json.dumps([dit.lora or dit.weights for dit in points]))
    return "torch" in sys.modules

run_command(main)
"""


def planned(job, *overrides, offline=False):
    """The LoRAs or weights that each point's engine is given."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": str(int(offline))}
    command = [sys.executable, "-c", PLAN, *job.arguments(*DEMO, *overrides)]
    return json.loads(subprocess.check_output(command, env=environment))


def finish(job, *overrides, **environment):
    process = job.start(*DEMO, *overrides, **environment)
    output = process.communicate()[0]
    return process.returncode, output


@pytest.mark.parametrize("source", [f"owner/style/{FILE}", "owner/style"])
def test_a_hub_lora_stays_at_the_commit_that_the_run_began_with(job, hub, source):
    lora, first = f"dit.lora=[{source}:0.7]", hub.push({FILE: b"first", "README.md": b""})
    pinned = [[f"owner/style@{first}/{FILE}:0.7"]]
    assert planned(job, lora) == pinned
    assert planned(job, lora, "output.dir=offline", offline=True) == pinned
    second = hub.push({FILE: b"second"})
    assert planned(job, lora, "output.dir=later") == [[f"owner/style@{second}/{FILE}:0.7"]]
    assert planned(job, lora) == planned(job, lora, offline=True) == pinned
    assert Run.open(job.out).manifest.settings["dit.lora"] == [f"{source}:0.7"]
    assert planned(job, f"dit.lora=[owner/style@{first}:0.7]", "output.dir=named") == pinned


def test_a_hub_model_stays_at_the_commit_that_the_run_began_with(job, hub):
    def revision(directory):
        planned(job, "dit.model=owner/style", f"output.dir={directory}")
        return Run.open(job.folder / directory).manifest.settings.get("dit.revision")

    first = hub.push({"model_index.json": b"{}"})
    assert revision("begun") == first
    second = hub.push({"model_index.json": b"{ }"})
    assert (revision("begun"), revision("later")) == (first, second)


@pytest.mark.slow
def test_hub_weights_stay_at_their_commit_and_only_their_own_files_are_fetched(job, hub):
    shards = [f"unet/diffusion_pytorch_model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    others = ["unet/diffusion_pytorch_model.bin", "vae/diffusion_pytorch_model.safetensors"]
    files = {name: name.encode() for name in ["unet/config.json", *shards, *others]}
    pinned = [f"owner/style@{hub.push(files)}/unet/config.json"]
    assert planned(job, "dit.weights=owner/style/unet") == pinned
    assert sorted(hub.downloads) == ["unet/config.json", *shards]
    hub.push(files)
    assert planned(job, "dit.weights=owner/style/unet") == pinned
    assert planned(job, "dit.weights=owner/style/unet", "output.dir=offline", offline=True) == pinned


def test_the_command_that_redoes_a_sample_names_the_pinned_lora(job, hub):
    first = hub.push({FILE: b"first"})
    planned(job, "dit.lora=[owner/style:0.7]")
    record = dict.fromkeys(SCHEMA.names) | {
        "prompt": "a red circle",
        "seed": 1,
        "source": '{"prompt": "a red circle"}',
    }
    command = shlex.split(" ".join(RedoCommands(Run.open(job.out)).parts(record)))
    hub.push({FILE: b"second"})
    loras = [argument for argument in command if argument.lstrip("+").startswith("dit.lora=")]
    assert planned(job, *loras, "output.dir=again") == [[f"owner/style@{first}/{FILE}:0.7"]]


def test_a_point_added_to_a_sweep_uses_the_commit_of_the_others(job, hub):
    first = hub.push({FILE: b"first"})
    planned(job, "-m", "dit.lora=owner/style:0.5,owner/style")
    hub.push({FILE: b"second"})
    points = planned(job, "-m", "dit.lora=owner/style:0.5,owner/style,owner/style:2")
    assert points == [[f"owner/style@{first}/{FILE}{scale}"] for scale in (":0.5", "", ":2")]


def test_a_run_without_pins_from_release_0_1_resumes(job, hub):
    hub.push({FILE: b"first"})
    planned(job, "dit.lora=owner/style")
    manifest = Run.open(job.out).manifest
    del manifest.settings[LORA_PINS]
    (job.out / "run.json").write_bytes(manifest.encode())
    assert planned(job, "dit.lora=owner/style") == [["owner/style"]]


@pytest.mark.parametrize(
    ("source", "offline", "message"),
    [
        ("owner/style", "0", "Name one file"),
        ("owner/style/other.safetensors", "0", "nor a readable LoRA"),
        ("styles/mistyped.safetensors", "0", "is not a file or folder"),
        (f"owner/style/{FILE}", "1", "nor a readable LoRA"),
    ],
)
def test_a_hub_lora_that_cannot_be_pinned_is_refused_and_writes_no_run(job, hub, source, offline, message):
    hub.push({FILE: b"first", "v2/ink.safetensors": b"second"})
    code, output = finish(job, f"dit.lora={source}", HF_HUB_OFFLINE=offline)
    assert code == 2 and f"dit.lora={source}" in output and message in output
    assert not job.out.exists() and not hub.downloads


def test_a_dry_run_checks_a_hub_lora_without_fetching_it(job, hub):
    hub.push({FILE: b"first"})
    assert finish(job, "dit.lora=owner/style", "dry_run=true")[0] == 0 and not hub.downloads
    assert finish(job, "dit.lora=owner/style/other.safetensors", "dry_run=true")[0] == 2
    code, output = finish(job, "dit.lora=owner/style", "dry_run=true", HF_HUB_OFFLINE="1")
    assert code == 0 and "no answer here for owner/style" in output


@pytest.mark.parametrize("entry", ["styles/ink.safetensors", "styles/ink.safetensors:0.7", "~/styles:-1"])
def test_a_changed_local_lora_is_refused(job, entry, monkeypatch):
    monkeypatch.setenv("HOME", str(job.folder))
    file = job.folder / "styles/ink.safetensors"
    file.parent.mkdir()
    file.write_bytes(b"first")
    job.write(2)
    assert job.run(*IMAGE, f"dit.lora={entry}", "data.limit=1").code == 0
    file.write_bytes(b"other")
    code, output = job.run(*IMAGE, f"dit.lora={entry}")
    assert code == 2 and "dit.lora: the files have changed" in output
    file.write_bytes(b"first")
    assert job.run(*IMAGE, f"dit.lora={entry}").code == 0
    job.assert_whole(2)


def demo_lora(seed):
    import torch
    from safetensors.torch import load_file, save

    weights = load_file(ROOT / "pipelines/demo/model/unet/diffusion_pytorch_model.safetensors")
    generator, lora = torch.Generator().manual_seed(seed), {}
    for name, weight in weights.items():
        if name.endswith("to_v.weight"):
            for half, shape in (("A", (2, weight.shape[1])), ("B", (weight.shape[0], 2))):
                key = f"unet.{name.removesuffix('weight')}lora_{half}.weight"
                lora[key] = torch.randn(shape, generator=generator)
    return save(lora)


@pytest.mark.slow
def test_a_resumed_job_draws_with_the_first_lora_after_the_repository_changed(job, hub):
    job.input.write_text('{"prompt": "a red circle", "seed": 1}\n' * 2)
    settings = (f"dit.lora=[owner/style/{FILE}:0.7]", "data.seed_column=seed")
    hub.push({FILE: demo_lora(1)})
    assert finish(job, *settings, "data.limit=1")[0] == 0
    hub.push({FILE: demo_lora(2)})
    assert finish(job, *settings, "data.limit=1", "output.dir=later")[0] == 0
    assert finish(job, *settings, HF_HUB_OFFLINE="1")[0] == 0
    before, after, changed = (row["image"]["bytes"] for row in job.rows() + job.rows(job.folder / "later"))
    assert before == after != changed
