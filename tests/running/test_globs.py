"""Sweeps that follow a trainer."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

import genbatch
from jobs import generate
from jobs.plan import weights
from jobs.plan.half_written import unfinished_part
from jobs.plan.points import Invocation, expand
from tests.reader.inputs import write
from tests.running.job import IMAGE, TEXT, wait_until

FILE = "diffusion_pytorch_model.safetensors"
WHOLE = save({"weight": np.zeros(64)})
SWEEP = ("-m", *IMAGE, "dit.weights=train/checkpoint-*/unet")


def save_checkpoint(job, step, cut=None):
    folder = job.folder / f"train/checkpoint-{step}/unet"
    write(folder / "config.json", "{}")
    write(folder / FILE, save({"weight": np.full(64, step)})[:cut])
    return folder


def steps_drawn(job):
    return [int(batch["weights"].split("/")[1].removeprefix("checkpoint-")) for batch in job.trace("batch")]


def test_the_same_command_follows_a_trainer_that_writes_and_deletes(job):
    job.write(1)
    code, output = job.run(*SWEEP)
    assert code == 2 and "matches nothing" in output
    assert "matches nothing" in job.run(*SWEEP[:-1], "dit.weights=train/checkpoint-?00").output
    first, _ = save_checkpoint(job, 50), save_checkpoint(job, 1000, cut=-8)
    code, output = job.run(*SWEEP)
    assert code == 0 and f"Left for next time: train/checkpoint-1000/unet has only part of {FILE}" in output
    shutil.rmtree(first.parent)
    assert job.run(*SWEEP).code == 0

    save_checkpoint(job, 1000), save_checkpoint(job, 200)
    code, output = job.run(*SWEEP, "dry_run=true")
    assert code == 0 and output.index("dit.weights: train/checkpoint-200") < output.index("checkpoint-1000")
    script = job.run(*SWEEP, "dry_run=true", "launcher=slurm", "workers=4").output
    assert "array of 2" in script and f"'{SWEEP[-1]}'" in script
    sweep = genbatch.sweep(*job.arguments(*SWEEP[1:]))
    assert (len(sweep), job.status()["done"], steps_drawn(job)) == (3, 3, [50, 200, 1000])
    assert len(job.trace("load")) == 2

    write(job.folder / "train/checkpoint-200/unet" / FILE, WHOLE)
    code, output = job.run(*SWEEP)
    assert code == 2 and "dit.weights: the files have changed" in output


@pytest.mark.slow
def test_a_checkpoint_that_is_deleted_before_its_turn_stops_no_other(job, monkeypatch):
    job.write(["wait"])
    folders = [save_checkpoint(job, step) for step in (1, 2, 3, 4, 5)]
    process = job.start(*SWEEP)
    wait_until(lambda: job.trace("batch"))
    shutil.rmtree(folders[0]), shutil.rmtree(folders[1]), (folders[2] / FILE).unlink()
    (job.folder / "go").touch()
    output = process.communicate()[0]
    assert process.returncode == 0 and output.count("was deleted before its turn came") == 2, output
    assert len(job.status()["points"]) == 3

    def deleting(file, digest=weights.whole_digest):
        if file.absolute().parent == doomed[1]:
            shutil.rmtree(doomed[0], ignore_errors=True)  # Its point has just been begun.
            (doomed[1] / FILE).unlink(missing_ok=True)
        return digest(file)

    doomed = [save_checkpoint(job, step) for step in (6, 7)]
    monkeypatch.setattr(weights, "whole_digest", deleting)
    assert job.run(*SWEEP).code == 0
    assert steps_drawn(job) == [1, 4, 5] and len(job.status()["points"]) == 3


@pytest.mark.slow
def test_weights_may_move_and_a_glob_needs_a_sweep(job):
    job.write(1)
    folder = save_checkpoint(job, 1)
    assert job.run(*IMAGE, f"dit.weights={folder}").code == 0
    assert "Add -m" in job.run(*SWEEP[1:]).output
    assert job.run(*IMAGE, f"dit.weights={folder.rename(job.folder / 'moved')}").code == 0
    assert len(job.requested()) == 1


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("dit.lora=null,a-*:0.5", [None, ["a-9:0.5"], ["a-10:0.5"]]),
        ("dit.lora=[base,a-*/]", [["base", "a-9"], ["base", "a-10"]]),
        ("dit.lora=[base,b*]", [["base", "b, 猫[1]"]]),
        ("ar.lora=a-[0-9]", ["a-9"]),
        ("dit.weights=null,a-[0-9]*", [None, "a-9", "a-10"]),
        ("ar.model=b*", ["b, 猫[1]"]),
        ("dit.weights='run[lr=1]/a-*'", ["run[lr=1]/a-1"]),
        ("dit.weights=~/run*/a-*", ["HOME/run[lr=1]/a-1"]),
        ("ar.model=served[1m]", ["served[1m]"]),
    ],
)
def test_each_match_is_a_value_that_its_own_argument_gives_again(job, monkeypatch, argument, values):
    monkeypatch.setenv("HOME", str(job.folder))
    values = [each.replace("HOME", str(job.folder)) if isinstance(each, str) else each for each in values]
    for name in ("a-10", "a-9", "b, 猫[1]", "run[lr=1]/a-1"):
        write(job.folder / name / "model.safetensors", WHOLE)
    matched = [point.assignments[0] for point in expand(Invocation([argument], sweep=True))]
    assert [each.value for each in matched] == values
    assert [expand(Invocation([each.argument]))[0].assignments[0].value for each in matched] == values


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", b"weights")
    return buffer.getvalue()


SHARDS = {f"model-0000{n}-of-00002.safetensors": WHOLE for n in (1, 2)} | {
    "model.safetensors.index.json": b"{}"
}
INDEX = json.dumps({"unet": ["diffusers", "UNet"], "safety_checker": [None, None]}).encode()


@pytest.mark.parametrize(
    ("key", "files"),
    [
        ("dit.weights", {"config.json": b"{}", "diffusion_pytorch_model.bin": zipped()}),
        ("dit.lora", {"pytorch_lora_weights.safetensors": WHOLE}),
        ("ar.lora", {"adapter_model.safetensors": WHOLE, "adapter_config.json": b"{}"}),
        ("ar.model", {"config.json": b"{}", **SHARDS, "tokenizer.json": b"{}"}),
        ("dit.model", {"unet/config.json": b"{}", f"unet/{FILE}": WHOLE, "model_index.json": INDEX}),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_a_checkpoint_is_whole_only_once_its_last_byte_is_there(tmp_path, key, files, order):
    for name in order(files):
        for length in (0, -1):
            assert unfinished_part(tmp_path, key)
            write(tmp_path / name, files[name][:length])
        assert unfinished_part(tmp_path, key)
        write(tmp_path / name, files[name])
    write(tmp_path / "optimizer.bin", b"PK")
    assert unfinished_part(tmp_path, key) is None


def test_a_sweep_begun_with_one_value_grows(job):
    job.write(1)
    for values in ("1", "2", "1,2,3", "1"):
        assert job.run("-m", *TEXT, f"ar.max_tokens={values}").code == 0
    assert sorted(job.status()["points"]) == ["ar.max_tokens=2", "ar.max_tokens=3", "point"]
    assert len(job.requested()) == 3


@pytest.mark.slow
def test_it_grows_in_its_default_folder_too(job):
    for values in ("1", "1,2"):
        assert job.call(generate.main, "-m", *TEXT, "prompt=hello", f"ar.max_tokens={values}").code == 0
    assert len(job.requested()) == 2


@pytest.mark.parametrize("engine", ["native", "omni", "openai"])
@pytest.mark.parametrize("setting", ["weights", "controlnet", "scheduler"])
def test_other_engines_refuse_the_settings_of_diffusers(job, engine, setting):
    job.write(1)
    server = ["dit.base_url=http://127.0.0.1:1/v1"] * (engine == "openai")
    code, output = job.run(
        "modality=text2img", "dit.model=x", f"dit.engine={engine}", f"dit.{setting}=x", *server
    )
    assert code == 2 and f"{engine} engine cannot honour dit.{setting}" in output
