"""The engine's promises to a job: seeds, limits, bad rows, and work that is not repeated."""

import subprocess
import sys
from dataclasses import replace
from itertools import count

import pytest
from PIL import Image

from pipelines.contract import Overrides, Request, Thought
from pipelines.engines.native import KIND
from pipelines.hunyuan.decoder import Decoder
from pipelines.hunyuan.model import Model
from pipelines.hunyuan.slots import Slots
from prompt_utils.errors import SettingsError
from prompt_utils.hunyuan import Vocabulary
from tests.native.parity import (
    CASES,
    CHECKPOINT,
    Watch,
    levels_apart,
    open_image,
    request_of,
    task,
    task_of,
    variant,
)
from tests.native.support import SMALL, by_key, foxes


def test_sampled_thoughts_depend_on_the_seed_and_not_on_the_batch(engine):
    job = task("text2img", "think_recaption", ar={"max_tokens": 30})
    together = by_key(engine.stream(foxes(7), replace(job, ar=replace(job.ar, batch_size=3))))
    assert together == [result for request in foxes(7) for result in engine.stream([request], job)]
    assert together[0].reply != together[4].reply  # One prompt, two seeds.
    assert len({result.output_tokens for result in together}) > 1
    assert all(result.size for result in together)


def test_one_long_row_does_not_multiply_the_cache(engine, monkeypatch):
    job, requests = task("text2text", ar={"max_tokens": 5, "batch_size": 4}), foxes(9)
    requests[5].prompt *= 25
    roomy = by_key(engine.stream(requests, job))
    monkeypatch.setattr("pipelines.engines.native.writer._TOKENS_PER_ROW", 130)
    monkeypatch.setattr("pipelines.hunyuan.slots._GROWTH", 1)
    held, step = [], Slots.step

    def measured(slots, tokens):
        held.append((len(tokens), slots.own[0].shape[1] * slots.own[0].shape[3]))
        return step(slots, tokens)

    monkeypatch.setattr(Slots, "step", measured)
    assert by_key(engine.stream(requests, job)) == roomy
    assert max(rows for rows, _ in held) == 4 and 300 < max(tokens for _, tokens in held) <= 4 * 130


def test_a_cut_thought_is_kept_and_drawn_as_a_later_run_would_draw_it(engine, latents_as_pixels):
    job = task("text2img", "think_recaption", ar={"max_tokens": 4, "temperature": 0}, dit=SMALL)
    request = request_of(CASES["think"])
    (joined,) = engine.stream([request], job)
    assert (joined.think, joined.recaption, joined.finish_reason) == ("R|0r", None, "length")
    assert "thought cut off: raise ar.max_tokens" in joined.warnings
    (written,) = engine.stream([request], replace(job, dit=None))
    assert written == replace(joined, image=None) and written.size
    drawn, plain = (
        next(engine.stream([replace(request, thought=thought)], replace(job, ar=None)))
        for thought in (Thought(written.think, written.recaption, written.size), None)
    )
    assert levels_apart(drawn.image, joined.image) <= 1 < levels_apart(plain.image, joined.image)


def test_text_ends_before_a_stop_string(engine):
    case = CASES["text2text"]
    job = task_of(case)
    job.ar.stop = ["never", "NbP"]
    (result,) = engine.stream([request_of(case)], job)
    assert (result.text, result.finish_reason, result.output_tokens) == ("W;Okz", "stop", 8)


def test_a_row_s_size_beats_the_job_s_which_beats_the_thought_s(engine, latents_as_pixels):
    thought = Thought(size=(320, 192))
    chosen, own, neither = foxes(3)
    requests = [
        replace(chosen, thought=thought),
        replace(own, thought=thought, overrides=Overrides((700, 500))),
        neither,
    ]
    free = by_key(engine.stream(requests, task("text2img", dit={"steps": 1})))
    assert [result.image.size for result in free] == [(320, 192), (304, 208), (256, 256)]
    assert [list(result.warnings) for result in free] == [
        [],
        ["size changed: 700x500 became the model's 304x208"],
        [],
    ]
    fixed = by_key(engine.stream(requests, task("text2img", dit=SMALL)))
    assert [result.image.size for result in fixed] == [(128, 384), (304, 208), (128, 384)]


def test_a_row_s_steps_and_guidance_beat_the_job_s(engine, latents_as_pixels):
    (request,) = foxes(1)
    own = replace(request, key=(1, 0), overrides=Overrides(steps=2, guidance=0))
    usual, overridden = by_key(engine.stream([request, own], task("text2img", dit=SMALL)))
    (expected,) = engine.stream([request], task("text2img", dit=SMALL | {"steps": 2, "guidance": 1}))
    assert levels_apart(overridden.image, expected.image) <= 1 < levels_apart(usual.image, expected.image)


@pytest.mark.parametrize("ar", [None, {"max_tokens": 2}])
def test_bad_rows_fail_alone(ar, engine, latents_as_pixels):
    bad = {
        "prompt too long": {"prompt": "x" * 23000},
        "too many images": {"images": [Image.new("RGB", (8, 8))] * 4},
        "image too narrow": {"images": [Image.new("RGB", (5000, 1))]},
        "negative_prompt not supported": {"overrides": Overrides(negative_prompt="blur")},
        "unknown role": {"messages": [{"role": "tool", "content": "42"}]},
        None: {},
    }
    requests = [replace(request, **changes) for request, changes in zip(foxes(6), bad.values(), strict=True)]
    results = by_key(engine.stream(requests, task("img2img", "think", ar=ar, dit=SMALL)))
    assert [result.error and result.error.partition(":")[0] for result in results] == list(bad)
    assert [bool(result.image) for result in results] == [False] * 5 + [True]


def test_a_reply_stops_at_the_checkpoint_s_length(tmp_path):
    case = CASES["text2text"]
    job = task_of(case, model=str(variant(tmp_path, generation={"max_length": 94})))
    (result,) = KIND.load(job).stream([request_of(case)], job)
    assert (result.text, result.finish_reason) == ("W;O", "length")


@pytest.mark.parametrize("prompt", ["A fox.", "x" * 23000], ids=["good", "failing"])
def test_it_holds_no_more_requests_than_its_window(prompt, engine, latents_as_pixels):
    rows = count()
    job = task("text2img", "think", ar={"max_tokens": 2}, dit=SMALL, window=5)
    results = engine.stream((Request((row, 0), row, prompt) for row in rows), job)
    for _ in range(3):
        next(results)
    assert next(rows) <= 5 + 2


def test_the_system_prompt_and_a_shared_image_are_encoded_once(engine, monkeypatch):
    watch = Watch(monkeypatch, embed=(Decoder, "embed"), features=(Model, "features"))
    job = task("img2text", ar={"max_tokens": 8}, system_prompt="Mark ^^^ well.")
    caret = Vocabulary(CHECKPOINT / "tokenizer.json").encode("^")[0]
    images = [open_image("images/input_a.png")]
    first, second = by_key(engine.stream([Request((0, seed), seed, "What?", images) for seed in (0, 1)], job))
    assert first.text != second.text
    assert sum(ids.count(caret) for ids in watch.inputs("embed")[:3]) == 3
    assert len(watch.inputs("features")) == 1


def test_only_the_parts_that_a_task_needs_are_loaded():
    job = task("text2text", ar={"max_tokens": 1})
    engine = KIND.load(job)
    list(engine.stream(foxes(1), job))
    assert not vars(engine.model).keys() & {"image_head", "vae_encoder", "vae_decoder", "vision"}
    engine.close()
    engine.close()


@pytest.mark.parametrize(
    ("ar", "dit", "message"),
    [
        ({"json_schema": "{}"}, None, "ar.json_schema"),
        ({"choices": ["yes"]}, None, "ar.choices"),
        ({"stop": ["."]}, None, "ar.stop"),
        (None, {"lora": ["style"]}, "dit.lora"),
        (None, {"strength": 0.5}, "dit.strength"),
        (None, {"negative_prompt": "blur"}, "dit.negative_prompt"),
        (None, {"quantization": "int4"}, "only fp8"),
        (None, {"options": {"enforce_eager": True}}, "no dit.options.enforce_eager. Choose from"),
        (None, {"options": {"compile": "yes"}}, "true, false"),
        ({}, {"quantization": "fp8"}, "ar.quantization is None and dit.quantization is fp8"),
        ({"devices": [0]}, {"devices": [1]}, "ar.devices"),
        ({"dtype": "bfloat16"}, {}, "ar.dtype"),
        ({}, {"options": {"align_to_input": True}}, "ar.options.align_to_input"),
    ],
)
def test_what_it_cannot_honour_is_refused(ar, dit, message):
    with pytest.raises(SettingsError, match=message):
        KIND.check(task("text2img", "think", ar=ar, dit=dit))


def test_stages_join_when_they_name_the_same_weights():
    job = task("text2img", "think", ar={"batch_size": 8}, dit={"options": {"kv_reuse": False}})
    KIND.check(job)
    assert KIND.joins_stages(job)
    assert not KIND.joins_stages(task("text2img", "think", ar={}, dit={"model": "another/one"}))


def test_a_preview_shows_the_sequence_and_the_stops():
    case = CASES["img2text"]
    assert (
        KIND.preview(task_of(case), request_of(case))
        == case["text_stage"]["input_text"] + "\nStops: <|endoftext|>"
    )
    case = CASES["t2i_cot_wide"]
    assert (
        KIND.preview(task_of(case), request_of(case))
        == case["image_stage"]["input_text"].partition("<eoi>")[0]
    )


def test_planning_a_job_does_not_import_torch():
    code = "import sys, pipelines.engines.native; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
