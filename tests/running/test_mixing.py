"""A run never holds the samples of two jobs, two inputs, two models or, unasked, two versions of code."""

import json
import os
import shutil
from dataclasses import replace
from urllib.parse import parse_qsl

import pytest
from PIL import Image

from jobs import export, report
from jobs.plan import code
from jobs.store import Run
from prompt_utils.redaction import redact_urls
from tests.running.job import IMAGE, LOOK, TEXT, on_disk_and_s3, wait_until

ENGINE_FILE = """
from pipelines.contract import Result
from wording import SUFFIX

class Mine:
    def __init__(self, task): pass
    def stream(self, requests, task):
        return (Result(request.key, text=request.prompt + SUFFIX) for request in requests)
    def close(self): pass
"""


def start_and_hold(job, *overrides, rows=64, **environment):
    """A job that has saved 20 rows, and waits for the file `go`."""
    job.write(["wait" if row == 20 else f"prompt {row}" for row in range(rows)])
    process = job.start(*TEXT, *overrides, ENGINE_MARK=" old", **environment)
    wait_until(lambda: (20, 0) in job.requested() and job.status()["done"] == 20)
    return process


def finish(job, process):
    (job.folder / "go").touch()
    output = process.communicate()[0]
    return process.returncode, output


def paint(folder, colour, count=6):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        Image.new("RGB", (4, 4), colour).save(folder / f"{number}.bmp")
    return folder


def test_what_a_careless_removal_leaves_is_no_part_of_the_next_run(job):
    process = start_and_hold(job)
    process.terminate()
    process.wait()
    shutil.rmtree(job.out / "data")
    (job.out / "run.json").unlink()
    job.write(64)
    assert "64 of 64 done" in job.run(*TEXT).output
    assert not any("old" in row["text"] for row in job.rows())
    assert len([name for name in os.listdir(job.out / ".work") if name != "logs"]) == 1


@on_disk_and_s3
@pytest.mark.parametrize("removed", ["", "run.json and data"])
def test_a_job_stops_when_its_directory_is_taken_from_it(job, removed):
    process = start_and_hold(job)
    job.store.delete(["run.json"])
    job.store.delete_tree("data" if removed else "")
    other = job.folder / "other.jsonl"
    other.write_text('"new"\n' * 8)
    assert job.run(*TEXT, f"data.path={other}").code == 0
    exit_code, output = finish(job, process)
    assert exit_code == 1
    assert "was moved, removed or started again" in output
    assert [row["prompt"] for row in job.rows()] == ["new"] * 8


def test_a_job_does_not_bring_back_a_directory_that_was_moved(job):
    process = start_and_hold(job)
    job.out.rename(job.folder / "old")
    assert finish(job, process)[0] == 1
    assert not job.out.exists()


@on_disk_and_s3
def test_a_job_stops_when_its_input_is_rewritten(job):
    process = start_and_hold(job, rows=20_000)
    job.input.write_text(job.input.read_text().replace("prompt 1", "PROMPT 1"))
    exit_code, output = finish(job, process)
    assert exit_code == 2
    assert "prompts.jsonl" in output
    assert not any("PROMPT" in record["prompt"] for record in Run.open(job.out).records(["prompt"]))


def test_a_second_input_cannot_join_live_workers(job):
    job.write(["hang"] * 40)
    job.start(*TEXT)
    wait_until(job.requested)
    other = job.folder / "other.jsonl"
    other.write_text('"other"\n' * 40)
    exit_code, output = job.run(*TEXT, f"data.path={other}")
    assert exit_code == 2
    assert "from another input" in output


def test_pictures_are_known_by_their_contents(job):
    red, blue = paint(job.folder / "red", "red"), paint(job.folder / "blue", "blue")
    assert job.run(*LOOK, f"data.path={red}", "data.limit=4").code == 0
    exit_code, output = job.run(*LOOK, f"data.path={blue}")
    assert exit_code == 2
    assert "row 0 (0.bmp): its picture differs" in output
    assert f"reuse={job.out}" in output

    copy = shutil.copytree(red, job.folder / "copy")
    shutil.copy(blue / "5.bmp", copy)  # It is not finished, so it may change.
    assert job.run(*LOOK, f"data.path={copy}").code == 0
    assert ["(0, 0, 255)" in row["text"] for row in job.rows()] == [False] * 5 + [True]

    before = (copy / "5.bmp").stat()
    shutil.copy(red / "5.bmp", copy)
    os.utime(copy / "5.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "row 5 (5.bmp): its picture differs" in job.run(*LOOK, f"data.path={copy}").output


@pytest.mark.slow
def test_a_picture_is_not_drawn_from_the_thought_about_another(job):
    folder = paint(job.folder / "photos", "red", count=1)
    edit = ("-m", *IMAGE, "++modality=img2img", "bot_task=recaption", "prompt=wait", f"data.path={folder}")
    process = job.start(*edit, "dit.guidance=1,2")
    wait_until(job.requested)
    paint(folder, "blue", count=1)
    exit_code, output = finish(job, process)
    assert (exit_code, job.requested("dit")) == (2, [])
    assert "since its thought was written" in output


def test_untouched_pictures_are_not_read_and_an_array_checks_once(job, monkeypatch):
    from jobs.reader import hashing

    command = (*LOOK, f"data.path={paint(job.folder / 'red', 'red')}")
    assert job.run(*command).code == 0
    calls = []
    for name in ("pictures_hash", "pictures_stamp"):
        real = getattr(hashing, name)
        monkeypatch.setattr(
            hashing, name, lambda refs, name=name, real=real: calls.append(name) or real(refs)
        )
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    assert [job.run(*command).code for _ in range(3)] == [0] * 3
    assert calls == ["pictures_stamp"] * 6


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_any_byte_of_a_checkpoint_counts_and_a_trainers_state_does_not(job, name):
    job.write(3)
    (model := job.folder / "weights").mkdir()
    with (model / name).open("wb") as file:
        file.truncate(40 << 20)
    assert job.run(*TEXT, f"ar.model={model}", "data.limit=1").code == 0
    (model / "optimizer.pt").write_bytes(b"later")
    (model / name).touch()
    assert job.run(*TEXT, f"ar.model={model}", "data.limit=2").code == 0
    with (model / name).open("r+b") as file:
        file.seek(100_000)
        file.write(b"\1")
    exit_code, output = job.run(*TEXT, f"ar.model={model}")
    assert exit_code == 2
    assert f"ar.model: {name} has changed" in output


@pytest.mark.slow
def test_a_checkpoint_that_changes_during_a_job_is_not_loaded_again(job):
    job.write(["a", "wait", "raise", "d"])
    (model := job.folder / "weights").mkdir()
    (model / "model.pt").write_bytes(b"first")
    process = job.start(*TEXT, f"ar.model={model}")
    wait_until(lambda: (1, 0) in job.requested())
    (model / "model.pt").write_bytes(b"other")
    exit_code, output = finish(job, process)
    assert (exit_code, job.status()["done"]) == (2, 2)
    assert "model.pt" in output


def test_edited_engine_code_needs_consent_and_each_sample_names_its_code(job):
    job.write(3)
    (job.folder / "mine.py").write_text(ENGINE_FILE)
    (job.folder / "wording.py").write_text("SUFFIX = '!'")
    command = ("modality=text2text", "ar.engine=mine.Mine")
    assert job.run(*command, "data.limit=1").code == 0
    (job.folder / "wording.py").write_text("SUFFIX = '???'")
    assert job.run(*command, "data.limit=1").code == 0  # Nothing is left to generate.
    exit_code, output = job.run(*command)
    assert exit_code == 2
    assert "the code of mine.Mine" in output
    assert job.run(*command, "data.limit=2", "accept_new_code=true").code == 0
    assert job.run(*command).code == 0
    old, new = Run.open(job.out).manifest.code
    assert [(row["text"][8:], row["code_hash"]) for row in job.rows()] == [
        ("!", old),
        ("???", new),
        ("???", new),
    ]


@pytest.mark.parametrize("change", ["minor", "patch", "wording"])
def test_a_librarys_minor_release_and_our_wording_count_as_code(job, monkeypatch, change):
    from pipelines import topology

    def pretend(version, wording):
        kind = replace(real("a.b"), computes_with=("library",), wording=lambda task: wording)
        monkeypatch.setattr(topology, "engine_kind", lambda name: kind)
        monkeypatch.setattr(code, "versions_of", lambda names: dict.fromkeys(names, version))

    real = topology.engine_kind
    job.write(2)
    assert job.run(*TEXT, "data.limit=1").code == 0
    pretend("5.27.0", "Rewrite it.")
    run = Run.open(job.out)
    stored = {"library": "5.27", "the built-in instruction": code.fingerprint_of("Rewrite it.")[:8]}
    run.amend(lambda manifest: replace(manifest, code={"first": stored}))
    assert job.run(*TEXT, "dry_run=true").code == 0
    pretend(
        {"minor": "5.28.0", "patch": "5.27.3"}.get(change, "5.27.0"),
        "Other." if change == "wording" else "Rewrite it.",
    )
    assert job.run(*TEXT, "dry_run=true").code == (0 if change == "patch" else 2)


def test_a_token_is_never_stored_or_shown_and_may_change(job, monkeypatch):
    secrets = [
        "hf_first_secret",
        "url-password",
        "signed-1234",
        "hf_in_setup",
        "hf_second_secret",
        "in,a mapping",
    ]
    job.write(["a", "leak", "c"])
    url = "ar.options.source='https://me:{}@example.org/w?X-Amz-Signature={}'"
    setup = f'slurm.setup=["export HF_TOKEN={secrets[3]}"]'
    first = (
        *TEXT,
        f"ar.options.token={secrets[0]}",
        url.format(*secrets[1:3]),
        setup,
        "ar.options.eos_token=end",
        f"ar.options.headers={{Authorization: 'Bearer {secrets[5]}'}}",
        f"ar.model=https://me:{secrets[1]}@example.org/model",
    )
    shown = [
        job.run(*first, "data.limit=2"),
        job.run(*first, "launcher=slurm", "workers=2", "dry_run=true", "platform=cpu"),
    ]
    shown += [job.run(*first, "--cfg=job")]
    shown += [job.run(*first, f"++ar.options.token={secrets[4]}", "++" + url.format("other", "other"))]
    shown += [job.call(report.main, job.out, "--to", job.folder / "report")]
    assert [each.code for each in shown] == [3, 0, 0, 3, 0], shown
    files = [
        path for folder in (job.out, job.folder / "report") for path in folder.rglob("*") if path.is_file()
    ]
    everything = json.dumps([shown, job.rows(), job.status()]).encode() + b"".join(
        p.read_bytes() for p in files
    )
    assert [secret for secret in secrets if secret.encode() in everything] == []
    assert job.run(*first, "++ar.options.eos_token=other").code == 2


@pytest.mark.parametrize(
    ("query", "hidden"),
    [
        ("key=red.png&policy=strict&st=3&page_token=2", ""),
        ("id=7&Expires=1&Signature=abc", "Expires Signature"),
        ("key=AIzaSyabc&access_token=abc", "key access_token"),
        ("sp=r&se=2027&sig=abc", "se sig"),
    ],
)
def test_only_a_urls_credentials_are_taken_for_secrets(query, hidden):
    redacted = parse_qsl(redact_urls(f"https://example.org/get?{query}").partition("?")[2])
    assert [name for name, value in redacted if value == "REDACTED"] == hidden.split()


@pytest.mark.parametrize("place", ["ftp://host/run", "hdfs://name/run", "s4://bucket"])
def test_an_unknown_scheme_is_refused(job, place):
    job.write(1)
    refused = [job.run(*TEXT, f"output.dir={place}")]
    assert job.run(*TEXT).code == 0
    refused += [job.call(report.main, job.out, "--to", place)]
    refused += [job.call(export.main, job.out, "--layout", "jsonl", "--to", place)]
    assert all(each.code == 2 and "s3://BUCKET" in each.output for each in refused)
    assert sorted(os.listdir(job.folder)) == ["out", "prompts.jsonl", "trace"]
