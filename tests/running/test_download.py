"""`jobs.download`, and tasks that then leave the hub alone."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

from jobs import ROOT
from jobs.store import Run
from tests.reader.hub import DatasetHub
from tests.reader.inputs import BLUE, RED, png
from tests.reader.test_hub import lines, parquet
from tests.running.hub import Hub, files_in
from tests.running.job import LOOK

CHAT = ("+modality=text2text", "ar.model=owner/style", "ar.max_tokens=2", "platform=cpu")
FILES = {"config.json": b"{}", "tokenizer_config.json": b"{ }", "model.safetensors": b"weights"}
NEEDS_HUB = """
import sys
from jobs.generate import parse_arguments
from jobs.plan.drafts import draft_all
from jobs.plan.opening import open_plan
from jobs.plan.resume import examine
from pipelines.engines.downloads import needs_hub

invocation = parse_arguments(sys.argv[1:])[0]
print(needs_hub(open_plan(examine(draft_all(invocation)[0]), invocation).task))
"""


def python(job, *arguments, overrides):
    """The hub's library reads its environment once, so each command needs a process of its own."""
    command = [sys.executable, *arguments, *job.arguments(*overrides)]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True).strip()


def download(job, *overrides):
    return python(job, "-m", "jobs", "download", overrides=overrides)


def needs_hub(job, *overrides):
    return {"True": True, "False": False}[python(job, "-c", NEEDS_HUB, overrides=overrides)]


def run_as_task(job, hub, *overrides, **environment):
    hub.calls.clear()
    task = job.start(*overrides, SLURM_JOB_ID="1", **environment)
    output = task.communicate()[0]
    assert task.returncode == 0, output
    assert hub.calls == []


@pytest.mark.slow
def test_one_copy_of_the_weights_is_fetched_and_no_run_is_begun(job, hub):
    commit = hub.push(FILES | dict.fromkeys(("pytorch_model.bin", "original/consolidated.pth"), b"again"))
    assert download(job, *CHAT) == f"In the cache: owner/style@{commit}"
    assert sorted(hub.downloads) == sorted(FILES)
    assert Run.find(job.out) is None
    hub.push({"config.json": b"{}", "pytorch_model.bin": b"only"})
    download(job, *CHAT)
    assert hub.downloads[-1] == "pytorch_model.bin"


@pytest.mark.slow
def test_a_run_that_has_begun_gets_its_own_commit_and_a_cleared_cache_is_noticed(job, hub):
    first = hub.push(FILES)
    assert needs_hub(job, *CHAT)
    hub.push(FILES | {"model.safetensors": b"newer"})
    assert download(job, *CHAT).endswith(first)
    assert not needs_hub(job, *CHAT)
    draft = ("ar.options.speculative_config.model=owner/draft", f"ar.revision={first}", "output.dir=other")
    assert needs_hub(job, *CHAT, *draft)
    shutil.rmtree(job.folder / "hf/hub/models--owner--style/blobs")
    assert needs_hub(job, *CHAT)


@pytest.mark.parametrize(
    "engine",
    [pytest.param("transformers", marks=pytest.mark.slow), pytest.param("vllm", marks=pytest.mark.vllm)],
)
def test_after_a_download_a_task_makes_no_call_and_takes_that_commit(job, hub, engine):
    from tests.ar import tiny
    from tests.ar.conftest import CPU

    tiny.text_model(job.folder / "model")
    commit = hub.push(files_in(job.folder / "model") | {"pytorch_model.bin": b"never fetched"})
    quick = ("ar.options.enforce_eager=true", "ar.options.max_model_len=512") * (engine == "vllm")
    download(job, *CHAT, f"ar.engine={engine}", *quick)
    hub.push(FILES)
    run_as_task(job, hub, *CHAT, f"ar.engine={engine}", *quick, **CPU)
    assert job.status()["done"] == 1
    assert Run.open(job.out).manifest.settings["ar.revision"] == commit


@pytest.mark.slow
def test_a_run_that_has_loaded_its_model_once_needs_no_download(job, hub):
    from tests.ar import tiny

    job.write(2)
    tiny.text_model(job.folder / "model")
    hub.push(files_in(job.folder / "model"))
    assert "1 of 1 done" in job.start(*CHAT, "data.limit=1").communicate()[0]
    run_as_task(job, hub, *CHAT)
    assert job.status()["done"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("owner/set", {"train.parquet": parquet([{"image": "a.png"}, {"image": "b.png"}])}),
        ("owner/set", {"train.jsonl": lines({"image": "a.png"}, {"image": "b.png"})}),
        ("hf://datasets/owner/set/*.png", {}),
    ],
    ids=["parquet", "converted", "pictures"],
)
def test_after_a_download_a_task_reads_a_dataset_with_no_call(job, monkeypatch, path, files):
    with DatasetHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        for name, value in hub.environment(job.folder / "hf").items():
            monkeypatch.setenv(name, value)
        commit = hub.push(files | {"a.png": png(RED), "b.png": png(BLUE)})
        assert download(job, *LOOK, f"data.path={path}").endswith(commit)
        hub.push(files | {"a.png": png(BLUE), "b.png": png(BLUE)})
        run_as_task(job, hub, *LOOK, f"data.path={path}")
        hub.shutdown()
    assert [row["text"].partition(" ")[2] for row in job.rows()] == [str(RED), str(BLUE)]


@pytest.mark.slow
def test_a_text_models_adapter_is_fetched_with_its_config(job, hub):
    adapter = {"tuned/adapter_model.safetensors": b"lora", "tuned/adapter_config.json": b'{"r": 2}'}
    hub.push(FILES | adapter)
    (job.folder / "base").mkdir()
    command = (*CHAT, "++ar.model=base", "ar.lora=owner/style/tuned")
    download(job, *command)
    assert sorted(hub.downloads) == sorted(adapter)
    assert not needs_hub(job, *command)


def test_a_job_with_a_local_model_needs_nothing(job):
    from jobs.download import main

    job.write(1)
    code, output = job.call(
        main, *job.arguments("+modality=text2img", "model=demo", "dit.options.offload=model")
    )
    assert (code, output) == (0, "This job needs nothing from the hub.\n")


@pytest.mark.slow
def test_submitting_asks_the_hub_that_slurm_setup_names_and_stops_if_the_download_fails(job, hub):
    job.write(1)
    hub.push({"model_index.json": b"not JSON"})
    lines = f"module load x; export A='a;b' HF_ENDPOINT={os.environ['HF_ENDPOINT']} && touch ran"
    command = ("modality=text2img", "dit.model=owner/style", "platform=cpu", "launcher=slurm", "workers=1")
    (programs := job.folder / "bin").mkdir()  # Without Slurm's: this machine's own cluster is not ours.
    for name in ("bash", "env", "touch"):
        (programs / name).symlink_to(shutil.which(name))
    with Hub() as other:
        threading.Thread(target=other.serve_forever, args=[0.01]).start()
        login_shell = {"HF_ENDPOINT": other.environment(job.folder)["HF_ENDPOINT"], "PATH": str(programs)}
        process = job.start(*command, f'slurm.setup=["{lines}"]', **login_shell)
        output = process.communicate()[0]
        other.shutdown()
    assert (bool(hub.calls), other.calls) == (True, [])
    assert process.returncode
    assert "nothing was submitted" in output
    assert not (job.folder / "ran").exists()
