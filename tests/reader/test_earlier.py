import json
import shutil
from dataclasses import replace

import pyarrow as pa
import pytest

from jobs.store import SCHEMA, Run
from jobs.store.parts import best_records, encode_part
from pipelines.contract import Thought
from prompt_utils.errors import SettingsError
from tests.evaluation.support import WRITE, make_run
from tests.reader.inputs import BLUE, RED, causes, colours, jsonl, png, rows_of, source_of, write
from tests.running.job import ENGINE, IMAGE, TEXT

FIELDS = {"prompt": "a fox", "tag": "animal", "system": "Be Dutch."}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    rows = [{"id": f"00{row}"} | FIELDS for row in range(2)]
    return make_run(tmp_path_factory.mktemp("made") / "run", rows, *WRITE, "samples=2")


@pytest.fixture
def stored_run(made, tmp_path):
    def with_results(results, **settings):
        """A real run of two rows and two samples, with these values put in its records."""
        run = Run.open(shutil.copytree(made, tmp_path / "run"))
        for chunk in run.grid:
            part = run.load_part(chunk.name)[0]
            records = best_records(part.batches).to_pylist()
            records = [
                record | {"text": None} | results[record["row"]][record["sample"]] for record in records
            ]
            run.directory.put(
                run.part_key(chunk.name), encode_part(pa.Table.from_pylist(records, SCHEMA), part.footer)
            )
        run.amend(lambda manifest: replace(manifest, settings=manifest.settings | settings))
        return tmp_path / "run"

    return with_results


def drawn(colour):
    return {"image": {"bytes": png(colour)}, "width": 8, "height": 8}


def test_each_sample_passes_on_its_own_thought(stored_run):
    cut = "rewrite cut off: raise ar.max_tokens"
    first = {"think": "hm", "recaption": "a red", "width": 64, "height": 32, "warnings": [cut, "blank image"]}
    first["source"] = source = json.dumps(FIELDS | {"prompt_token_ids": [1]})
    failed = {"error": "prompt too long"}
    run = stored_run([[first, failed], [failed, failed]])
    row, lost = rows_of(run)
    assert source_of(run).samples == 2
    assert (row.id, row.prompt, row.source, row.error) == ("000", "a fox", source, None)
    assert (row.rich_inputs, row.messages) == ({}, None)
    assert (row.earlier[0].thought, row.earlier[0].warnings) == (Thought("hm", "a red", (64, 32)), [cut])
    assert row.earlier[1].error == lost.error == "failed in the earlier run: prompt too long"


def test_a_question_can_be_asked_of_each_drawn_picture(stored_run):
    results = [[drawn(BLUE), drawn(BLUE)], [drawn(RED) | {"recaption": "red"}, drawn(BLUE)]]
    run = stored_run(results, **{"dit.engine": "diffusers"})
    _, row = rows_of(run, images=True, template="{id}: is {prompt} an {tag}?")
    assert (row.prompt, row.error) == ("001: is a fox an animal?", None)
    assert [colours(sample.images) for sample in row.earlier] == [[RED], [BLUE]]
    assert [sample.thought for sample in row.earlier] == [Thought(recaption="red"), None]
    row = rows_of(run, "Say.")[0]
    assert (row.prompt, row.earlier[0].images) == ("Say.", ())


def test_each_samples_answer_makes_its_own_prompt(stored_run):
    run = stored_run([[{"error": "cut"}, {"text": "an owl"}], [{}, {"text": "a bee"}]])
    rows = rows_of(run, template="Draw {run.text}")
    assert [[sample.error or sample.prompt for sample in row.earlier] for row in rows] == [
        ["failed in the earlier run: cut", "Draw an owl"],
        ["missing value: data.template needs 'run.text'", "Draw a bee"],
    ]
    assert causes(rows) == [None, None]
    with pytest.raises(SettingsError, match=r"data\.template"):
        source_of(run, "Draw {run.text}")


def test_an_image_job_asks_whether_to_draw_a_text_runs_questions_or_answers(job):
    job.write(["a fox"])
    assert job.run(*TEXT, "samples=2", "ar.temperature=1").code == 0
    answers = {row["sample"]: row["text"] for row in job.rows()}
    job.input, job.out = job.out, job.folder / "drawn"
    ended = job.run(*IMAGE)
    assert (
        ended.code == 2
        and "prompt_column=run.text" in ended.output
        and "prompt_column=prompt" in ended.output
    )
    assert job.run(*IMAGE, "data.prompt_column=run.text").code == 0
    assert {row["sample"]: row["prompt"] for row in job.rows()} == answers and answers[0] != answers[1]
    assert rows_of(job.input, draws=True, prompt_column="prompt")[0].prompt == "a fox"


def test_an_unfinished_run_is_refused_with_the_command_that_finishes_it(stored_run):
    directory = stored_run([[{}, {}], [{}, {}]])
    next((directory / "data").iterdir()).unlink()
    with pytest.raises(SettingsError, match=r"lacks \d of its samples.*\n  .*generate"):
        source_of(directory)


def test_thoughts_about_pictures_come_with_the_original_pictures(tmp_path, job):
    write(tmp_path / "r.png", png(RED))
    write(tmp_path / "b.png", png(BLUE))
    edits = [{"prompt": "add a hat", "image": name} for name in ("r.png", "gone.png", "b.png")]
    jsonl(job.input, *edits)
    ended = job.run("+modality=img2img", "+bot_task=recaption", "+topology=ar", f"ar.engine={ENGINE}")
    assert ended.code == 3, ended.output
    rows = rows_of(job.out, images=True, draws=True)
    assert causes(rows) == [None, "failed in the earlier run", None]
    assert [colours(row.images) for row in rows[::2]] == [[RED], [BLUE]]
    assert json.loads(rows[2].source) == edits[2]
    assert rows[2].earlier[0].thought.recaption.startswith("add a hat, seen by")
    jsonl(job.input, *reversed(edits))
    with pytest.raises(SettingsError, match="has changed since"):
        rows_of(job.out, images=True)
