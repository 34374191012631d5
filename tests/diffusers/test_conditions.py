"""Inpainting and ControlNet, against diffusers called directly on one row at a time."""

import random
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from pipelines.demo import MODEL_DIR, shapes
from pipelines.demo.captions import Scene
from pipelines.engines.diffusers import KIND
from prompt_utils.errors import SettingsError
from tests.diffusers import tiny
from tests.diffusers.support import DEVICE, batch_sizes, distance, draw, finetuned, photo, request, run, task

MASK, CONTROL, BOTH = ("mask",), ("control",), ("mask", "control")
slow = pytest.mark.slow


def mask(number, size=(64, 32)):
    image = Image.new("L", size)
    image.paste(255, (16 * number, 0, 16 * number + size[0] // 2, size[1]))
    return image


def rows_for(modality, conditions):
    return [
        replace(
            request(row, prompt, [photo(row)] * (modality == "img2img")),
            mask=mask(row) if "mask" in conditions else None,
            control=[photo(10), mask(0).convert("RGB")][row] if "control" in conditions else None,
        )
        for row, prompt in enumerate(["a red cube", "a big lake"])
    ]


def task_for(model, modality, conditions, **dit):
    return replace(task(model, modality, **{"size": None} | dit), conditions=conditions)


@pytest.mark.parametrize(
    ("name", "modality", "conditions", "pipeline", "batch"),
    [
        ("sdxl", "img2img", MASK, "StableDiffusionXLInpaint", 2),
        ("sdxl", "text2img", CONTROL, "StableDiffusionXLControlNet", 2),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("sdxl", "img2img", CONTROL, "StableDiffusionXLControlNetImg2Img", 2),
                ("sdxl", "img2img", BOTH, "StableDiffusionXLControlNetInpaint", 2),
                ("sd", "img2img", MASK, "StableDiffusionInpaint", 2),
                ("sd", "text2img", CONTROL, "StableDiffusionControlNet", 2),
                ("sd", "img2img", CONTROL, "StableDiffusionControlNetImg2Img", 2),
                ("sd", "img2img", BOTH, "StableDiffusionControlNetInpaint", 2),
                ("flux1_keen", "img2img", MASK, "FluxInpaint", 2),
                ("flux1_keen", "text2img", CONTROL, "FluxControlNet", 2),
                ("flux1_keen", "img2img", CONTROL, "FluxControlNetImg2Img", 2),
                ("flux1_keen", "img2img", BOTH, "FluxControlNetInpaint", 2),
                ("qwen_image", "img2img", MASK, "QwenImageInpaint", 2),
                ("qwen_image_keen", "text2img", CONTROL, "QwenImageControlNet", 2),
                ("z_image_turbo", "img2img", MASK, "ZImageInpaint", 2),
                ("flux2_klein", "img2img", MASK, "Flux2KleinInpaint", 1),
            ]
        ),
    ],
)
def test_each_row_gets_the_librarys_picture(
    checkpoint, tmp_path, name, modality, conditions, pipeline, batch
):
    parts, options, dit = {}, {}, {}
    if "control" in conditions:
        parts["controlnet"] = finetuned(tiny.controlnet(name), by=0.5).eval()
        parts["controlnet"].save_pretrained(tmp_path)
        dit["controlnet"], options["controlnet_conditioning_scale"] = str(tmp_path), 2
    if name.startswith("flux"):
        options["max_sequence_length"] = 32
    point = task_for(checkpoint(name), modality, conditions, options=options, **dit)
    KIND.check(point)
    engine, rows = KIND.load(point), rows_for(modality, conditions)
    calls = batch_sizes(engine.pipe.vae.decoder)
    results = run(engine, rows, point)
    assert type(engine.pipe).__name__ == f"{pipeline}Pipeline" and max(calls) == batch

    pipe = getattr(diffusers, f"{pipeline}Pipeline").from_pretrained(checkpoint(name), **parts).to(DEVICE)
    options |= {"controlnet_conditioning_scale": 2.0} if parts else {}

    def direct(row, steered_as):
        control = "image" if pipeline.startswith("Stable") and not row.images else "control_image"
        given = {"image": row.images and row.images[0], "mask_image": steered_as.mask} | {
            control: steered_as.control
        }
        torch.manual_seed(row.seed)
        return draw(pipe, row, width=64, height=32, **options, **{k: v for k, v in given.items() if v})

    for row, result in zip(rows, results, strict=True):
        assert distance(result.image, direct(row, row)) <= 2
    assert distance(results[1].image, direct(rows[1], rows[0])) > 4


@slow
def test_a_controlnet_of_another_family_is_the_settings_fault_and_no_rows(checkpoint, tmp_path):
    tiny.controlnet("sd").save_pretrained(tmp_path)
    point = task_for(checkpoint("sdxl"), "text2img", CONTROL, controlnet=str(tmp_path))
    with pytest.raises(SettingsError, match=r"Check that dit\.controlnet can go with"):
        run(KIND.load(point), rows_for("text2img", CONTROL), point)


@slow
def test_the_demo_repaints_only_under_the_mask_though_its_latents_have_eight_channels():
    def half(image, left):
        return image.crop((0, 0, 32, 64) if left else (32, 0, 64, 64))

    source = shapes.draw(Scene("red", "circle", "one", "right"), random.Random(0))
    row = replace(request(0, "a blue square on the left", [source]), mask=mask(0, (64, 64)))
    point = task_for(str(MODEL_DIR), "img2img", MASK, steps=10, guidance=2.0)
    engine = KIND.load(point)
    for weights in (None, str(MODEL_DIR / "unet")):
        (result,) = run(engine, [row], replace(point, dit=replace(point.dit, weights=weights)))
        changes = [
            np.abs(np.asarray(half(result.image, left), int) - half(source, left)).mean() for left in (1, 0)
        ]
        assert changes[0] > 2 * changes[1]


@slow
def test_a_mask_is_scaled_but_never_stretched_and_one_engine_serves_points_with_and_without(checkpoint):
    plain = task_for(checkpoint("sdxl"), "img2img", (), strength=1.0)
    engine, row = KIND.load(plain), rows_for("img2img", MASK)[0]
    masks = [row.mask, mask(0, (128, 64)), mask(0, (32, 64)), Image.new("L", (64, 32))]
    rows = [replace(row, key=(number, 0), mask=each) for number, each in enumerate(masks)]
    same, larger, turned, empty = run(engine, rows, replace(plain, conditions=MASK))
    assert distance(same.image, larger.image) <= 2
    assert turned.error == "mask of another shape: it is 32x64, and the picture 64x32."
    assert same.warnings == [] and empty.warnings[0].startswith("empty mask")
    assert distance(run(engine, [replace(row, mask=None)], plain)[0].image, same.image) > 2


@pytest.mark.parametrize(
    ("name", "modality", "conditions", "controlnet", "message"),
    [
        ("sdxl", "text2img", (), "unet", "Name its column in data.control_column"),
        ("sdxl", "text2img", CONTROL, "unet", "is not a folder whose config.json names a ControlNet"),
        pytest.param("sdxl", "text2img", CONTROL, None, "Set dit.controlnet", marks=slow),
        pytest.param(
            "sana_sprint", "img2img", MASK, None, "cannot do img2img with data.mask_column", marks=slow
        ),
    ],
)
def test_what_a_model_cannot_follow_is_refused(checkpoint, name, modality, conditions, controlnet, message):
    model = checkpoint(name)
    point = task_for(model, modality, conditions, controlnet=controlnet and f"{model}/{controlnet}")
    with pytest.raises(SettingsError, match=message):
        KIND.check(point)
        KIND.load(point)
