import json

import pyarrow as pa
import pytest

from jobs.store import SCHEMA, Manifest, Run
from jobs.store.parts import write_part
from pipelines.contract import Thought
from prompt_utils.errors import SettingsError
from tests.reader.inputs import BLUE, RED, causes, colours, jsonl, png, prompts, rows_of, source_of, write
from tests.running.job import ENGINE, Job

SOURCE = '{"prompt": "a fox", "tag": "animal", "prompt_token_ids": [1]}'


def stored_run(directory, results, **settings):
    """`results` has a list of samples for each row, and each row is a chunk."""
    (directory / "data").mkdir(parents=True)
    sizes = {"input_rows": len(results), "rows": len(results), "samples": len(results[0]), "chunk_size": 1}
    unused = {"asked": {}, "versions": {}, "data": {}, "arguments": [], "working_directory": ""}
    manifest = Manifest(
        fingerprint="f00",
        platform="cpu",
        input_samples=1,
        settings=settings,
        command="genbatch again",
        **sizes,
        **unused,
    )
    manifest.write(directory, replace=False)
    for row, samples in enumerate(results):
        shared = {"id": f"00{row}", "row": row, "prompt": "a fox", "source": SOURCE, "warnings": []}
        records = [shared | {"sample": number} | sample for number, sample in enumerate(samples)]
        write_part(Run(directory, manifest).part(row), [pa.RecordBatch.from_pylist(records, SCHEMA)])
    return directory


def drawn(colour):
    return {"image": {"bytes": png(colour)}, "width": 8, "height": 8}


def test_each_sample_passes_on_its_own_thought(tmp_path):
    cut = "rewrite cut off: raise ar.max_tokens"
    first = {"think": "hm", "recaption": "a red", "width": 64, "height": 32, "warnings": [cut, "blank image"]}
    failed = {"error": "prompt too long"}
    run = stored_run(tmp_path, [[first, failed], [failed, failed]])
    source = source_of(run)
    assert (source.samples, source.count(), source.digest()) == (2, 2, "f00")
    row, lost = rows_of(run)
    assert (row.id, row.prompt, row.source, row.rich_inputs, row.error) == ("000", "a fox", SOURCE, {}, None)
    assert (row.earlier[0].thought, row.earlier[0].warnings) == (Thought("hm", "a red", (64, 32)), [cut])
    assert row.earlier[1].error == lost.error == "failed in the earlier run: prompt too long"


def test_a_question_can_be_asked_of_each_drawn_picture(tmp_path):
    results = [[drawn(BLUE), drawn(BLUE)], [drawn(RED) | {"recaption": "red"}, drawn(BLUE)]]
    run = stored_run(tmp_path, results, **{"dit.engine": "diffusers"})
    (row,) = source_of(run, images=True, template="{id}: is {prompt} an {tag}?").read([range(1, 2)])
    assert (row.index, row.prompt, row.error) == (1, "001: is a fox an animal?", None)
    assert [colours(sample.images) for sample in row.earlier] == [[RED], [BLUE]]
    assert [sample.thought for sample in row.earlier] == [Thought(recaption="red"), None]
    row = rows_of(run, "Say.")[0]
    assert (row.prompt, row.earlier[0].images) == ("Say.", ())


def test_a_runs_answers_can_be_the_next_prompts(tmp_path):
    assert prompts(stored_run(tmp_path, [[{"text": "an owl"}]]), prompt_column="run.text") == ["an owl"]


def test_an_unfinished_run_is_refused_with_the_command_that_finishes_it(tmp_path):
    Run.open(stored_run(tmp_path, [[{"text": "a"}], [{"text": "b"}]])).part(1).unlink()
    with pytest.raises(SettingsError, match=r"lacks 1 of its samples.*\n  genbatch again"):
        source_of(tmp_path)


def test_thoughts_about_pictures_come_with_the_original_pictures(tmp_path, capsys):
    write(tmp_path / "r.png", png(RED))
    write(tmp_path / "b.png", png(BLUE))
    job = Job(tmp_path, capsys)
    edits = [{"prompt": "add a hat", "image": name} for name in ("r.png", "gone.png", "b.png")]
    jsonl(job.input, *edits)
    ended = job.run("+modality=img2img", "+bot_task=recaption", "+topology=ar", f"ar.engine={ENGINE}")
    assert ended.code == 3, ended.output
    assert causes(rows_of(job.out, images=True)) == [None, "failed in the earlier run", None]
    rows = list(source_of(job.out, images=True).read([range(1), range(2, 3)]))
    assert [colours(row.images) for row in rows] == [[RED], [BLUE]]
    assert json.loads(rows[1].source) == edits[2]
    assert rows[1].earlier[0].thought.recaption.startswith("add a hat, seen by")
    jsonl(job.input, *reversed(edits))
    with pytest.raises(SettingsError, match="has changed since"):
        source_of(job.out, images=True)
