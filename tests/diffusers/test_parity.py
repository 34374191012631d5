"""Each preset, on a tiny instance of its class, draws what the library draws for each row alone."""

from pathlib import Path

import pytest
import torch
import yaml

from pipelines.engines.diffusers import KIND
from pipelines.engines.diffusers.cpu import tune_for_cpu
from tests.diffusers.support import (
    PLATFORM,
    PROMPTS,
    batch_sizes,
    distance,
    draw,
    library,
    load_as_for_a_card,
    photo,
    request,
    run,
    task,
)

ROOT = Path(__file__).parents[2]
SHORT = {"max_sequence_length": 48}
UNBINNED = SHORT | {"use_resolution_binning": False, "complex_human_instruction": ["enhance"]}
QWEN = {"true_cfg_scale": 4.0, "negative_prompt": " "}
slow = pytest.mark.slow


def preset_guidance(name):
    file = ROOT / f"conf/model/{name}.yaml"
    return yaml.safe_load(file.read_text())["dit"]["guidance"] if file.exists() else None


def assert_parity(model, pipe, requests, call, modality="text2img", **dit):
    """Returns the largest batch that the denoiser saw."""
    expected = [draw(pipe, request, **call(request)) for request in requests]
    assert distance(expected[0], expected[1]) > 10
    engine = KIND.load(task(model, modality, **dit))
    sizes = batch_sizes(getattr(engine.pipe, "transformer", None) or engine.pipe.unet)
    trials = [(engine, 8), (engine, 1)]
    if PLATFORM == "cpu":  # A CPU gets rearranged layers, which a card does not.
        trials.append((load_as_for_a_card(task(model, modality, **dit)), 8))
    for each, batch_size in trials:
        results = run(each, requests, task(model, modality, batch_size=batch_size, **dit))
        assert [result.error for result in results] == [None] * len(requests)
        assert (
            max(distance(result.image, image) for result, image in zip(results, expected, strict=True)) <= 2
        )
    return max(sizes)


@pytest.mark.parametrize(
    ("name", "options", "call", "largest_batch"),
    [
        ("sdxl", {}, {"guidance_scale": 5.0}, 16),
        ("flux2_klein", SHORT, {"guidance_scale": 1.0}, 8),
        ("sana_sprint", UNBINNED, {"guidance_scale": 4.5}, 8),
        # These pad to the longest prompt, so only the four prompts of ten bytes share a batch.
        ("z_image_turbo", SHORT, {"guidance_scale": 0.0}, 4),
        ("qwen_image", {}, QWEN, 4),
        pytest.param("flux1", SHORT, {}, 8, marks=slow),
    ],
)
def test_text2img_equals_the_library(checkpoint, name, options, call, largest_batch):
    model = checkpoint(name)
    requests = [request(row, prompt) for row, prompt in enumerate(PROMPTS)]
    call = call | options | {"width": 64, "height": 32}
    dit = {"guidance": preset_guidance(name), "options": options}
    assert assert_parity(model, library(model), requests, lambda request: call, **dit) == largest_batch


@pytest.mark.parametrize(
    ("name", "pipeline", "options", "call"),
    [
        ("sdxl", "StableDiffusionXL", {}, {"guidance_scale": 5.0}),
        pytest.param("sana_sprint", "SanaSprint", UNBINNED, {"guidance_scale": 4.5}, marks=slow),
        pytest.param("z_image_turbo", "ZImage", SHORT, {"guidance_scale": 0.0}, marks=slow),
        pytest.param("qwen_image", "QwenImage", {}, QWEN, marks=slow),
        pytest.param("flux1", "Flux", SHORT, {}, marks=slow),
    ],
)
def test_img2img_equals_the_library(checkpoint, name, pipeline, options, call):
    model = checkpoint(name)
    requests = [request(row, prompt, [photo(row // 2)]) for row, prompt in enumerate(PROMPTS)]
    call = call | options | {"strength": 0.9} | ({} if name == "sdxl" else {"width": 64, "height": 32})
    pipe = library(model, f"{pipeline}Img2ImgPipeline")
    dit = {"guidance": preset_guidance(name), "options": options, "strength": 0.9}
    assert (
        assert_parity(model, pipe, requests, lambda row: call | {"image": row.images[0]}, "img2img", **dit)
        > 2
    )


def editing_requests():
    first, second, third = (photo(seed, (64, 64)) for seed in range(3))
    images = [[first], [first], [second], [first, second], [first, second], [second, first], [third], [first]]
    return [request(row, prompt, images[row]) for row, prompt in enumerate(PROMPTS)]


@slow
def test_an_edit_sees_only_its_own_references(checkpoint):
    model = checkpoint("flux2_klein")

    def call(row):
        return SHORT | {"image": row.images, "guidance_scale": 1.0}

    assert assert_parity(model, library(model), editing_requests(), call, "img2img", options=SHORT) == 3


@slow
@pytest.mark.parametrize(
    ("name", "dit", "call"),
    [
        ("pix2pix", {}, {}),
        (
            "kontext",
            {"size": "64x32", "options": SHORT | {"_auto_resize": False}},
            SHORT | {"_auto_resize": False, "width": 64, "height": 32, "max_area": 64 * 32},
        ),
    ],
)
def test_other_editors_equal_the_library(checkpoint, name, dit, call):
    model = checkpoint(name)
    requests = [request(row, prompt, [photo(row // 2)]) for row, prompt in enumerate(PROMPTS[:4])]
    assert_parity(
        model, library(model), requests, lambda row: call | {"image": row.images[0]}, "img2img", **dit
    )


def makers_positions(tokens, grids, image_token):
    """Qwen2.5-VL's rule: text counts up on all three axes, and an image's tokens by row and column."""
    positions, grids = [], iter(grids)
    while len(positions) < len(tokens):
        start = max(map(max, positions), default=-1) + 1
        if tokens[len(positions)] == image_token:
            _, rows, columns = next(grids)  # In patches, which merge two by two.
            positions += [
                (start, start + y, start + x) for y in range(rows // 2) for x in range(columns // 2)
            ]
        else:
            positions.append((start,) * 3)
    return torch.tensor(positions).T[:, None]


def give_makers_positions(encoder, args, kwargs):
    tokens, grids = kwargs["input_ids"], kwargs["image_grid_thw"].tolist()
    positions = makers_positions(tokens[0].tolist(), grids, encoder.config.image_token_id)
    kwargs["position_ids"] = positions.to(tokens.device)


def test_the_text_encoder_gives_an_image_rows_and_columns(load):
    encoder = load("qwen_image")[0].pipe.text_encoder
    config, device = encoder.config, encoder.device
    tokens = [1, config.vision_start_token_id, *[config.image_token_id] * 6, config.vision_end_token_id, 2]
    inputs = {  # All that Qwen-Image-Edit's pipeline passes on.
        "input_ids": torch.tensor([tokens], device=device),
        "attention_mask": torch.ones(1, len(tokens), dtype=torch.long, device=device),
        "pixel_values": torch.randn(24, 3 * 2 * 14 * 14, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 6]], device=device),
    }
    positions = makers_positions(tokens, [(1, 4, 6)], config.image_token_id).to(device)
    torch.testing.assert_close(encoder(**inputs).logits, encoder(**inputs, position_ids=positions).logits)


@pytest.mark.vision
def test_qwen_image_edit_equals_the_library_with_the_makers_positions(checkpoint, monkeypatch):
    module = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus"
    monkeypatch.setattr(f"{module}.VAE_IMAGE_SIZE", 32 * 32)  # Inputs are scaled to this area.
    model = checkpoint("qwen_image_edit")

    def call(row):
        return QWEN | {"image": row.images, "width": 64, "height": 32}

    pipe, first = library(model), editing_requests()[0]
    hook = pipe.text_encoder.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"mm_token_type_ids": None}), with_kwargs=True
    )
    without = draw(pipe, first, **call(first))
    hook.remove()
    pipe.text_encoder.register_forward_pre_hook(give_makers_positions, with_kwargs=True)
    assert distance(without, draw(pipe, first, **call(first))) > 4
    dit = {"guidance": preset_guidance("qwen_image_edit"), "size": "64x32"}
    assert assert_parity(model, pipe, editing_requests(), call, "img2img", **dit) == 1


@slow
@pytest.mark.parametrize("modality", ["text2img", "img2img"])
def test_the_demo_equals_the_library(modality):
    model = str(ROOT / "pipelines/demo/model")
    edits = modality == "img2img"
    pipe = library(model, "StableDiffusionImg2ImgPipeline" if edits else "DiffusionPipeline")
    requests = [request(row, prompt, [photo(row, (64, 64))] * edits) for row, prompt in enumerate(PROMPTS)]

    def call(row):
        return {"image": row.images[0]} if edits else {}

    assert assert_parity(model, pipe, requests, call, modality, size=None) == 16


def test_prompts_encoded_together_keep_a_second_prompt_from_the_options(checkpoint):
    model, options = checkpoint("sdxl"), {"prompt_2": "in ink"}
    requests = [request(row, prompt) for row, prompt in enumerate(PROMPTS[1:4])]
    call = options | {"width": 64, "height": 32}
    assert assert_parity(model, library(model), requests, lambda request: call, options=options) == 6


@pytest.mark.parametrize("name", ["sdxl", "demo"])
def test_a_decoder_tuned_for_the_cpu_computes_the_same_values(checkpoint, name):
    pipe = library(str(ROOT / "pipelines/demo/model") if name == "demo" else checkpoint(name)).to("cpu")
    latents = torch.randn(3, pipe.vae.config.latent_channels, 31, 25, generator=torch.manual_seed(0))
    with torch.no_grad():
        expected = pipe.vae.decode(latents).sample
        tune_for_cpu(pipe.components.values())
        sizes = batch_sizes(pipe.vae.decoder.layers if name == "demo" else pipe.vae.decoder.conv_in)
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(pipe.vae.decode(latents).sample, expected, atol=1e-4, rtol=1e-4)
    operations = {event.name for event in profile.events()}
    assert "aten::conv_transpose2d" in operations and "aten::upsample_nearest2d" not in operations
    assert sizes == [2, 1]
