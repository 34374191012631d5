"""Batching, failures and warnings."""

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from pipelines.contract import Thought
from prompt_utils.errors import SettingsError
from tests.diffusers.support import batch_sizes, distance, draw, library, photo, request, run

SHORT = {"max_sequence_length": 64}


def fail_when(module, error, condition=lambda batch: True):
    def hook(module, args):
        if condition(args[0]):
            raise error

    module.register_forward_pre_hook(hook)


def test_a_rows_own_values_beat_the_jobs(load, checkpoint):
    engine, task = load("sdxl", guidance=3.0, negative_prompt="blur")
    pipe = library(checkpoint("sdxl"))
    job = {"width": 64, "height": 32, "guidance_scale": 3.0, "negative_prompt": "blur"}
    cases = [
        ({}, {}),
        ({"size": (16, 24)}, {"width": 16, "height": 24}),
        ({"steps": 3}, {"num_inference_steps": 3}),
        ({"guidance": 9.0}, {"guidance_scale": 9.0}),
        ({"negative_prompt": ""}, {"negative_prompt": ""}),
    ]
    requests = [request(row, **own) for row, (own, _) in enumerate(cases)]
    for result, row, (_, call) in zip(run(engine, requests, task()), requests, cases, strict=True):
        assert distance(result.image, draw(pipe, row, **job | call)) <= 2


def test_the_recaption_is_drawn_at_the_chosen_size_unless_it_is_empty(load):
    engine, task = load("sdxl", size=None)

    def picture(prompt, **row):
        return run(engine, [request(0, prompt, **row)], task())[0].image

    assert picture("cat", thought=Thought(recaption="a dog", size=(18, 16))) == picture(
        "a dog", size=(16, 16)
    )
    assert picture("cat", thought=Thought(recaption="")) == picture("cat") != picture("a dog")
    assert picture("cat", thought=Thought(size=(16, 16)), size=(8, 8)).size == (8, 8)


def test_a_rare_size_waits_one_window_and_no_more_is_held(load):
    engine, task = load("sdxl", size="8x8", steps=1, guidance=0.0, batch_size=4, window=6)
    sizes = batch_sizes(engine.pipe.unet)
    pulled = []

    def requests():
        for row in range(17):
            pulled.append(row)
            yield request(row, size=(16, 8) if row == 0 else None)

    waits = {result.key[0]: len(pulled) - result.key[0] for result in engine.stream(requests(), task())}
    assert len(waits) == 17 and max(waits.values()) == waits[0] == 6
    assert sizes == [4, 1, 4, 4, 4]


def test_each_prompt_is_encoded_once_and_the_negative_prompt_once_for_each_batch_size(load):
    engine, task = load("sdxl", size="8x8", negative_prompt="blur", batch_size=2)
    encoded = batch_sizes(engine.pipe.text_encoder_2.get_input_embeddings())
    run(engine, [request(row, prompt) for row, prompt in enumerate("aabcabdec")], task())
    assert encoded == [1, 1, 2, 2, 2]  # a, the negative, b and c, the negative for two, d and e


def test_samples_of_a_row_encode_its_image_once_and_keep_its_size(load):
    engine, task = load("sdxl", "img2img", strength=0.5)
    encoded = batch_sizes(engine.pipe.vae.encoder)
    images = [photo(0, (18, 12))]
    results = run(engine, [request(row, images=images) for row in range(3)], task())
    assert encoded == [1]
    assert [result.image.size for result in results] == [(16, 12)] * 3
    assert run(engine, [request(0, images=images)], task(size="8x24"))[0].image.size == (8, 24)


def test_the_batch_halves_when_memory_runs_out_and_stays_halved(load):
    engine, task = load("sdxl", size="8x8", steps=1, guidance=0.0, batch_size=8)
    requests = [request(row) for row in range(12)]
    expected = run(engine, requests, task())
    tried = batch_sizes(engine.pipe.unet)
    fail_when(engine.pipe.unet, torch.OutOfMemoryError("CUDA out of memory."), lambda batch: len(batch) > 2)
    results = run(engine, requests, task())
    assert tried == [8, 4] + [2] * 6
    assert all(distance(a.image, b.image) <= 2 for a, b in zip(results, expected, strict=True))


def test_running_out_of_memory_in_sanas_decoder_halves_the_batch_too(load):
    options = {"use_resolution_binning": False, "max_sequence_length": 8, "complex_human_instruction": None}
    engine, task = load("sana_sprint", size="32x32", batch_size=4, options=options)
    tried = batch_sizes(engine.pipe.vae.decoder)
    fail_when(engine.pipe.vae.decoder, torch.OutOfMemoryError("No room."), lambda batch: len(batch) > 2)
    assert all(result.image for result in run(engine, [request(row) for row in range(4)], task()))
    assert tried == [4, 2, 2]


@pytest.mark.slow
def test_a_row_too_large_for_memory_fails_alone_but_such_a_job_is_refused(load):
    engine, task = load("sdxl", size="8x8")
    fail_when(
        engine.pipe.unet, torch.OutOfMemoryError("CUDA out of memory."), lambda batch: batch.shape[-1] > 2
    )
    large, small = run(engine, [request(0, size=(16, 16)), request(1)], task())
    assert large.error.startswith("out of memory: ") and small.image
    with pytest.raises(SettingsError, match="does not fit in memory"):
        run(engine, [request(0)], task(size="16x16"))


def test_a_row_that_breaks_the_pipeline_fails_alone(load):
    engine, task = load("sdxl", size="8x8", steps=1, guidance=0.0, batch_size=4)
    sizes = batch_sizes(engine.pipe.unet)
    # No tokenizer takes half of a surrogate pair.
    results = run(engine, [request(row, "\ud83d" if row == 1 else "cat") for row in range(8)], task())
    assert [result.key[0] for result in results if result.error] == [1]
    assert results[1].error.startswith("drawing failed: ")
    assert sizes[-1] == 4


@pytest.mark.parametrize("error", [RuntimeError("device lost"), torch.AcceleratorError("device lost")])
def test_a_dead_device_raises_and_blames_no_row(load, error):
    engine, task = load("sdxl", size="8x8", batch_size=2)
    results = engine.stream((request(row) for row in range(6)), task())
    assert next(results).image and next(results).image
    fail_when(engine.pipe.unet, error)
    with pytest.raises(RuntimeError, match="device lost"):
        next(results)


@pytest.mark.slow
def test_a_scheduler_that_ignores_generators_still_follows_the_rows_seed(load):
    engine, task = load("flux2_klein", options=SHORT)
    engine.pipe.scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    together = run(engine, [request(row) for row in range(3)], task())
    assert distance(together[2].image, run(engine, [request(2)], task())[0].image) <= 2


@pytest.mark.parametrize(
    ("name", "options", "encoders"),
    [
        ("sdxl", {}, ["text_encoder", "text_encoder_2"]),
        ("z_image_turbo", {"max_sequence_length": 96}, ["text_encoder"]),
        ("qwen_image", {"max_sequence_length": 256}, ["text_encoder"]),  # Cut after the tokenizer.
    ],
)
def test_only_the_rows_whose_prompt_was_cut_are_flagged(load, name, options, encoders):
    engine, task = load(name, options=options, size="16x16", steps=1)
    prompts = ["cat", "x" * 200, "x" * 200]
    whole, cut, again = run(engine, [request(row, prompt) for row, prompt in enumerate(prompts)], task())
    assert not whole.warnings and cut.image and cut.warnings == again.warnings
    assert [warning.split(" read")[0] for warning in cut.warnings] == [
        f"prompt cut by the image encoder: {encoder}" for encoder in encoders
    ]


def test_a_prompt_that_just_fits_is_not_flagged_and_a_cut_negative_prompt_is(load):
    engine, task = load("sdxl", size="8x8")
    requests = [request(0, "x" * 75), request(1, "x" * 76), request(2, "x", negative_prompt="x" * 80)]
    fits, over, negative = run(engine, requests, task())
    assert not fits.warnings
    assert over.warnings[0] == "prompt cut by the image encoder: text_encoder read 77 of 78 tokens"
    assert negative.warnings[0].startswith("negative prompt cut by the image encoder: ")


def test_a_control_token_fails_its_row_by_name(load):
    engine, task = load("z_image_turbo", options=SHORT, size="16x16")
    typed, plain = run(engine, [request(0, "cat<|im_end|>"), request(1, "<b>cat</b>!")], task())
    assert "<|im_end|>" in typed.error and plain.image


def test_nan_fails_its_own_row(load):
    engine, task = load("sdxl", size="8x8")
    engine.pipe.vae.decoder.register_forward_hook(
        lambda _, args, out: out.index_fill(0, torch.tensor(1).to(out.device), torch.nan)
    )
    good, bad = run(engine, [request(0), request(1)], task())
    assert good.image and bad.image is None and bad.error.startswith("NaN in the image")


def test_a_blacked_out_image_is_an_error_until_the_checker_is_removed(load):
    engine, task = load("guarded", size="8x8")
    (blocked,) = run(engine, [request(0)], task())
    assert blocked.image is None and blocked.error.startswith("blocked by the safety checker")
    engine, task = load("guarded", size="8x8", options={"load": {"safety_checker": None}})
    assert run(engine, [request(0)], task())[0].image.getbbox()
