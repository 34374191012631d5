"""Runs that releases have written. Each must always open, and go on where the results would be the same."""

import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import genbatch
from jobs import generate
from jobs.reader.digest import digest_files
from jobs.store import SCHEMA, Run, progress_of
from jobs.store.version1 import Version1Run
from pipelines.engines.model_files import sampled_digest
from prompt_utils.errors import SettingsError
from tests.running.job import ENGINE, IMAGE, LOOK

STORED = Path(__file__).parents[1] / "data" / "runs"
RECAPTION = (*IMAGE, "bot_task=recaption")
SWEEP = ("-m", *RECAPTION, "dit.guidance=1,2")


def restore(job, name):
    shutil.copytree(STORED / name, job.out)
    job.input = Path(shutil.copy(STORED / "prompts.csv", job.folder))


def restore_unfinished(job):
    restore(job, "v1")
    rows = [json.loads(record["source"]).values() for record in Run.open(job.out).records(["source"])]
    with job.input.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "prompt"), *rows, ("g", "a seventh")])


def scores(directory):
    return [list(row["scores"].values()) for row in genbatch.open_run(directory)]


@pytest.mark.parametrize(
    ("name", "counts", "scored"),
    [("v1", (7, 5, 1, 1), 0), ("v1-sweep/dit.guidance=2", (5, 4, 1, 0), 4), ("v2", (6, 4, 1, 1), 4)],
)
def test_a_stored_run_opens_whole(tmp_path, name, counts, scored):
    run = genbatch.open_run(shutil.copytree(STORED / name, tmp_path / "run"))
    progress, rows = run.progress, list(run)
    assert (progress.wanted, progress.done, progress.failed, progress.missing) == counts
    assert [row["id"] for row in rows] == ["007", *"bcdef"][: counts[1] + counts[2]]
    assert all(row["error"] or row["image"].size == (8, 8) for row in rows)
    assert sum(score is not None for row in rows for score in row["scores"].values()) == scored
    assert len(run.to_dataset()) == len(rows)


def test_an_unfinished_version_1_run_goes_on_and_keeps_its_journals_rows(job, monkeypatch):
    restore_unfinished(job)
    before = [record for record in Run.open(job.out).records() if not record["error"]]
    monkeypatch.setenv("ENGINE_MENDED", "1")
    assert job.run(*RECAPTION).code == 0
    job.assert_whole(7)
    assert len(job.requested("dit")) == 2
    kept = ("id", "seed", "recaption", "image")
    assert all(job.rows()[old["row"]][name] == old[name] for old in before for name in kept)
    assert all(pq.read_schema(part).equals(SCHEMA) for part in (job.out / "data").iterdir())
    assert Run.open(job.out).manifest.format_version == 2
    assert all(row["input_hash"] for row in job.rows())


def test_an_interrupted_upgrade_loses_nothing(job, monkeypatch):
    restore_unfinished(job)
    upgrade = Version1Run._upgrade_chunk

    def interrupted(*arguments):
        upgrade(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Version1Run, "_upgrade_chunk", interrupted)
        assert job.run(*RECAPTION).code == 130
    assert progress_of(Run.open(job.out)).done == 5
    assert job.run(*RECAPTION).code == 3
    assert len(job.requested("dit")) == 1


def test_a_version_1_sweep_goes_on_with_its_scores_and_shared_thoughts(job):
    restore(job, "v1-sweep")
    point = job.out / "dit.guidance=1"
    scored, untouched = scores(point), job.snapshot()
    assert job.run(*SWEEP, "data.limit=1").code == 0
    assert job.snapshot() == untouched
    assert job.run(*SWEEP, "++dit.guidance=1,2,3").code == 3
    assert sorted(job.requested("ar")) == [(1, 0), (5, 0)]
    assert len(job.requested("dit")) == 1 + 1 + 5
    assert scores(point) == [*scored, [None]]


def test_a_run_is_found_again_once_a_preset_spells_out_what_it_had_detected(job):
    restore(job, "v1-sweep")
    (job.out / "dit.guidance=1").rename(job.out / "point")
    assert job.run(*SWEEP, "data.limit=1", "dit.dtype=float32").code == 0
    assert not job.requested() and len(job.status()["points"]) == 2
    for spelled in ([], ["dit.dtype=float32"]):
        assert job.call(generate.main, *IMAGE, "topology=dit", "prompt=a cat", *spelled).code == 0
    assert len(job.requested()) == 1


def test_a_version_1_run_refuses_an_edited_row_and_lends_the_others(job):
    restore_unfinished(job)
    job.input.write_text(job.input.read_text().replace("a sixth", "edited"))
    code, output = job.run(*RECAPTION)
    assert code == 2
    assert "row 5" in output
    assert "Reused 4 samples" in job.run(*RECAPTION, f"reuse={job.out}", "output.dir=second").output
    assert Run.open(job.out).manifest.format_version == 1
    assert job.run(*RECAPTION, "data.seed_column=id", f"reuse={job.out}", "output.dir=third").code == 2


def test_a_version_1_run_with_the_other_system_prompt_does_not_go_on(job):
    restore_unfinished(job)
    manifest = job.out / "run.json"
    text = manifest.read_text().replace(ENGINE, "native").replace('"recaption"', '"think_recaption"')
    fields = json.loads(text)
    model = STORED.parent / "hunyuan_parity" / "checkpoint"
    command = ("modality=text2img", "bot_task=think_recaption", "ar.engine=native", "dit.engine=native")
    command += (f"ar.model={model}", f"dit.model={model}", "platform=cpu")
    for stage in ("ar", "dit"):
        fields["settings"] |= {f"{stage}.model": model.name, f"{stage}.files": sampled_digest(model)}
    manifest.write_text(json.dumps(fields))
    code, output = job.run(*command, "accept_new_code=true")
    assert code == 2
    assert "another system prompt" in output


@pytest.mark.parametrize(
    ("stage", "engine", "model", "platform", "goes_on"),
    [
        ("ar", "transformers", "Qwen/Qwen3-8B", "cpu", "always"),
        ("ar", "vllm", "Qwen/Qwen3-8B", "cuda", "always"),
        ("ar", "vllm", "openai/gpt-oss-20b", "cuda", "if accepted"),
        ("ar", "vllm", "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "cuda", "if accepted"),
        ("ar", "vllm", "tencent/HunyuanOCR", "cuda", "never"),
        ("dit", "diffusers", "Qwen/Qwen-Image", "cuda", "if accepted"),
        ("dit", "diffusers", "Qwen/Qwen-Image-Edit-2511", "cpu", "never"),
    ],
)
def test_a_version_1_run_goes_on_only_where_its_results_would_be_the_same(
    stage, engine, model, platform, goes_on
):
    run = Run.open(STORED / "v1")
    settings = {"modality": "img2img", "bot_task": "auto", f"{stage}.engine": engine, f"{stage}.model": model}
    run = replace(run, manifest=replace(run.manifest, settings=settings, platform=platform))
    obstacles = sum(bool(run.upgrade_obstacles(accept_new_code=accept)) for accept in (False, True))
    assert ("always", "if accepted", "never")[obstacles] == goes_on


def test_a_version_1_run_does_not_go_on_over_other_embedded_pictures(job):
    def write(colour):
        Image.new("RGB", (4, 4), colour).save(picture := io.BytesIO(), "bmp")
        pq.write_table(pa.table({"image": [picture.getvalue()] * 2}), job.input)

    job.input = job.folder / "photos.parquet"
    write("red")
    restored = shutil.copytree(STORED / "v1-captions", job.out)
    fields = json.loads((restored / "run.json").read_text())
    fields["settings"]["data.contents"] = digest_files([job.input])  # pyarrow writes its version into it.
    (restored / "run.json").write_text(json.dumps(fields))
    write("blue")
    assert job.run(*LOOK).code == 2
    write("red")
    assert job.run(*LOOK).code == 0
    assert job.requested() == [(1, 0)]


def test_a_version_2_run_goes_on(job):
    restore(job, "v2")
    assert job.run(*IMAGE, "accept_new_code=true").code == 3
    assert sorted(job.requested()) == [(1, 0), (5, 0)]


def test_a_newer_format_is_refused(job):
    restore(job, "v2")
    manifest = job.out / "run.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(SettingsError, match="Upgrade genbatch"):
        Run.open(job.out)
