"""A batch line's own fields, against the job's settings and its engine."""

import json

import pytest

from jobs import generate
from jobs.store import Run
from tests.ar import tiny
from tests.reader.inputs import rows_of
from tests.running.job import TEXT
from tests.running.test_stored_runs import STORED


def write(job, *bodies):
    asked = {"messages": [{"role": "user", "content": "red"}]}
    job.input.write_text("".join(json.dumps({"body": asked | body}) + "\n" for body in bodies))


def test_an_engine_that_cannot_honour_a_field_stops_the_job_before_it_starts(job):
    write(job, *[{}] * 1200, {"max_tokens": 5, "tool_choice": "required"})
    code, output = job.run(*TEXT)
    assert code == 2 and "line 1201 has body.max_tokens, body.tool_choice," in output and not job.requested()
    code, output = job.run("+modality=text2text", "ar.engine=transformers", "ar.model=any/model")
    assert code == 2 and "line 1201 has body.tool_choice," in output


@pytest.mark.slow
def test_a_line_beats_a_preset_and_yields_to_a_typed_setting_and_no_run_mixes_the_two(job):
    model = tiny.text_model(job.folder / "model", generation={"eos_token_id": 2})
    presets = job.folder / "conf" / "model"
    presets.mkdir(parents=True)
    (presets / "mine.yaml").write_text(f"ar: {{model: {model}, engine: transformers, max_tokens: 6}}")
    settings = f"--config-dir={presets.parent}", "+modality=text2text", "model=mine"
    write(job, {"max_tokens": 2, "seed": 41}, {})

    def run(*typed):
        return job.call(generate.main, settings[0], *job.arguments(*settings[1:], *typed))

    assert run().code == 0
    assert [(row["output_tokens"], row["seed"] == 41) for row in job.rows()] == [(2, True), (6, False)]
    code, output = run("ar.max_tokens=6")
    assert code == 2 and "its request differs" in output
    job.out = job.folder / "typed"
    assert run("ar.max_tokens=6", "seed=0", "ar.logprobs=2").code == 0
    assert [(len(row["token_logprobs"]), row["seed"] == 41) for row in job.rows()] == [(6, False)] * 2


def test_a_version_1_run_did_not_use_a_rows_fields(job):
    write(job, {}, {"max_tokens": 2}, {"seed": 3})
    run = Run.open(STORED / "v1")
    plain, limited, seeded = map(run.misread, rows_of(job.input))
    assert plain is None and "without its max_tokens" in limited and "without its seed" in seeded
