"""What only a card does in a real job. `scripts/gpu-check` runs these on one, and a CPU rehearses them."""

import gc
import resource
from contextlib import contextmanager

import accelerate
import diffusers
import numpy as np
import psutil
import pytest
import torch
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer

from pipelines.engines.diffusers import KIND
from pipelines.engines.diffusers.loading import denoiser_of
from pipelines.engines.diffusers.options import QUANTIZATIONS
from prompt_utils.errors import SettingsError
from tests.diffusers.support import (
    DEVICE,
    PLATFORM,
    PROMPTS,
    batch_sizes,
    distance,
    draw,
    finetuned,
    library,
    load_as_for_a_card,
    request,
    run,
    task,
    train,
)

pytestmark = pytest.mark.slow
ROWS = [request(row, prompt) for row, prompt in enumerate(PROMPTS[:4])]
OPTIONS = {"sdxl": {}, "flux2_klein": {"max_sequence_length": 32}, "qwen_image": {}}
CARD = "cuda" if PLATFORM == "cpu" else PLATFORM
GIGABYTE = 2**30


def pictures(engine, task):
    results = run(engine, ROWS, task)
    assert [result.error for result in results] == [None] * len(ROWS)
    return [result.image for result in results]


def draw_with(model, **dit):
    return pictures(load_as_for_a_card(task(model, **dit)), task(model, **dit))


def save_finetuned(model, folder):
    finetuned(denoiser_of(library(model))).save_pretrained(folder)
    return str(folder)


def assert_close(first, second):
    """For a lower precision: much nearer to the same row's picture than to another row's."""

    def gap(pairs):
        return np.mean([np.abs(np.asarray(a, int) - np.asarray(b, int)).mean() for a, b in pairs])

    assert gap(zip(first, second, strict=True)) < gap(zip(first, second[::-1], strict=True)) / 2


@contextmanager
def memory_left(size):
    """The allocator itself refuses to take more than this, on top of what it holds."""
    if DEVICE == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(DEVICE not in ("cpu", "cuda"), reason="no way to limit this device's memory")
def test_a_job_recovers_when_memory_really_runs_out(load):
    engine, task = load("sdxl", guidance=0.0, steps=1, batch_size=4)
    expected, forward = pictures(engine, task()), engine.pipe.unet.forward

    def with_large_activations(latents, *args, **kwargs):
        # The failed call's frame holds these, so the next call fits only if the engine let go of it.
        activations = [torch.empty(GIGABYTE, dtype=torch.uint8, device=DEVICE) for _ in latents]
        return forward(latents[: len(activations)], *args, **kwargs)

    engine.pipe.unet.forward = with_large_activations
    tried = batch_sizes(engine.pipe.unet)
    with memory_left(int(2.8 * GIGABYTE)):
        assert max(map(distance, pictures(engine, task()), expected)) <= 2
    assert tried == [4, 2, 2]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a card")
def test_weights_that_really_exceed_the_memory_give_the_advice(checkpoint, tmp_path):
    pipe = library(checkpoint("sdxl")).to("cpu")
    pipe.text_encoder.resize_token_embeddings(2**22, mean_resizing=False)  # 256 MB
    pipe.save_pretrained(tmp_path)
    with memory_left(2**20), pytest.raises(SettingsError, match=r"does not fit in memory\. Try"):
        KIND.load(task(str(tmp_path)))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offloading_changes_no_picture_with_a_lora_or_other_weights_or_without(
    checkpoint, tmp_path, monkeypatch, name, offload
):
    if DEVICE == "cpu":  # Diffusers would name it cpu:0, which accelerate takes for another device.
        real = accelerate.cpu_offload
        monkeypatch.setattr(accelerate, "cpu_offload", lambda model, _, **more: real(model, "cpu", **more))
    model, options = checkpoint(name), OPTIONS[name]
    tuned = save_finetuned(model, tmp_path / "tuned")
    train(denoiser_of(library(model))).save_pretrained(tmp_path)
    plain = load_as_for_a_card(task(model))
    offloaded = load_as_for_a_card(task(model, options={"offload": offload}))
    for lora, weights in (([], None), ([str(tmp_path)], None), ([str(tmp_path)], tuned), ([], None)):
        point = task(model, options=options, lora=lora, weights=weights)
        offloading = task(
            model, platform=CARD, options=options | {"offload": offload}, lora=lora, weights=weights
        )
        assert max(map(distance, pictures(offloaded, offloading), pictures(plain, point))) <= 2
        parts = (offloaded.pipe.text_encoder, denoiser_of(offloaded.pipe))
        idle = {weight.device.type for part in parts for weight in part.parameters()}
        assert all(hasattr(part, "_hf_hook") for part in parts)
        assert idle == {"cpu" if offload == "model" else "meta"}


def test_compiling_changes_no_picture(checkpoint, caplog, tmp_path):
    model, options = checkpoint("flux2_klein"), OPTIONS["flux2_klein"]
    torch.compiler.reset()
    point = task(model, options=options | {"compile": True})
    engine = load_as_for_a_card(point)
    compiled = pictures(engine, point)
    assert "failed" not in caplog.text  # The engine would go on without compiling.
    tuned = save_finetuned(model, tmp_path)
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        swapped = pictures(engine, task(model, options=options | {"compile": True}, weights=tuned))
    assert max(map(distance, swapped, draw_with(model, options=options, weights=tuned))) <= 2
    assert any("Compiled" in event.name for event in profile.events())
    assert max(map(distance, compiled, draw_with(model, options=options))) <= 2


@pytest.mark.parametrize(
    ("name", "dtype"), [("sdxl", "float16"), ("flux2_klein", "bfloat16"), ("qwen_image", "bfloat16")]
)
def test_half_precision_stays_close_to_the_librarys(checkpoint, name, dtype):
    model, options = checkpoint(name), OPTIONS[name]
    pipe = library(model, dtype=getattr(torch, dtype))
    expected = [draw(pipe, row, width=64, height=32, **options) for row in ROWS]
    assert_close(draw_with(model, dtype=dtype, options=options), expected)


@pytest.fixture
def bitsandbytes(monkeypatch):
    pytest.importorskip("bitsandbytes")
    if DEVICE == "cpu":  # Only diffusers insists on a card.
        for quantizer in (BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer):
            monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
            monkeypatch.setattr(quantizer, "update_device_map", lambda *_: {"": "cpu"})


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_bitsandbytes_stays_close_to_the_plain_weights(bitsandbytes, checkpoint, quantization):
    model, dit = checkpoint("flux2_klein"), {"options": OPTIONS["flux2_klein"], "dtype": "float16"}
    quantized, plain = draw_with(model, quantization=quantization, **dit), draw_with(model, **dit)
    assert quantized != plain
    assert_close(quantized, plain)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_a_16_bit_lora_works_on_quantized_weights(bitsandbytes, checkpoint, tmp_path, quantization):
    model, dit = checkpoint("flux2_klein"), {"options": OPTIONS["flux2_klein"], "dtype": "float16"}
    train(library(model).transformer).half().save_pretrained(tmp_path)
    dit["lora"] = [str(tmp_path)]
    assert_close(draw_with(model, quantization=quantization, **dit), draw_with(model, **dit))


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_swapped_weights_are_quantized_as_a_whole_model_is(bitsandbytes, checkpoint, tmp_path, quantization):
    model, pipe = checkpoint("flux2_klein"), library(checkpoint("flux2_klein"))
    finetuned(pipe.transformer)
    pipe.save_pretrained(tmp_path)
    dit = {"options": OPTIONS["flux2_klein"], "dtype": "float16", "quantization": quantization}
    engine = load_as_for_a_card(task(model, **dit))
    swapped = pictures(engine, task(model, weights=str(tmp_path / "transformer"), **dit))
    assert engine.pipe.transformer.is_quantized and swapped == draw_with(str(tmp_path), **dit)


def test_a_checkpoint_that_bitsandbytes_saved_loads_whole_in_its_dtype(bitsandbytes, checkpoint, tmp_path):
    model, options = checkpoint("flux2_klein"), OPTIONS["flux2_klein"]
    made = task(model, options=options, dtype="float16", quantization="bitsandbytes_4bit")
    transformer = load_as_for_a_card(made).pipe.transformer
    pipe = diffusers.DiffusionPipeline.from_pretrained(model, transformer=transformer, dtype=torch.float16)
    pipe.save_pretrained(tmp_path)
    point = task(str(tmp_path), options=options, dtype=None)
    engine = load_as_for_a_card(point)
    assert engine.pipe.text_encoder.dtype == torch.float16
    assert max(map(distance, pictures(engine, point), pictures(load_as_for_a_card(made), made))) <= 2
    over_the_base = draw_with(model, options=options, dtype="float16", weights=str(tmp_path / "transformer"))
    assert over_the_base == pictures(engine, point)


@pytest.mark.skipif(DEVICE == "cpu" or torch.accelerator.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("devices", [[1], [0, 1]])
def test_other_cards_change_no_picture(checkpoint, devices):
    model = checkpoint("sdxl")
    assert max(map(distance, draw_with(model, devices=devices), draw_with(model))) <= 2
