import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from diffusers import AutoPipelineForImage2Image, AutoPipelineForText2Image
from PIL import Image

from pipelines.demo import MODEL_DIR, demo_data, train
from pipelines.demo.captions import HELD_OUT
from pipelines.demo.check import mistakes, read
from pipelines.demo.checkpoints import train_with_checkpoints
from pipelines.demo.measure import sample

PRESET = yaml.safe_load((Path(__file__).parents[2] / "conf/model/demo.yaml").read_text())
DEFAULTS = {"num_inference_steps": PRESET["dit"]["steps"], "guidance_scale": PRESET["dit"]["guidance"]}
CAPTIONS = [scene.caption for scene in HELD_OUT]


@pytest.fixture(scope="module")
def pipe():
    return AutoPipelineForText2Image.from_pretrained(MODEL_DIR, local_files_only=True)


def share_right(pipe, prompts, **options):
    images = sample(pipe, prompts, **DEFAULTS | options)
    return np.mean([not mistakes(prompt, image) for prompt, image in zip(prompts, images, strict=True)])


def test_draws_nine_in_ten_held_out_captions_right(pipe):
    assert share_right(pipe, CAPTIONS) >= 0.9


def test_case_punctuation_and_filler_words_do_no_harm(pipe):
    prompts = [
        f"A photo of {caption.upper()}, studio lighting, highly detailed!" for caption in CAPTIONS[:20]
    ]
    assert share_right(pipe, prompts) >= 0.9


def test_one_step_is_worse_than_the_default(pipe):
    assert share_right(pipe, CAPTIONS[:20], num_inference_steps=1) < 0.9


def test_seed_changes_the_picture_but_not_the_scene(pipe):
    images = sample(pipe, CAPTIONS[:1] * 4, **DEFAULTS)
    assert {read(image) for image in images} == {HELD_OUT[0]}
    assert np.std(images, axis=0).mean() > 4


@pytest.mark.parametrize("change", [{"guidance_scale": 1}, {"negative_prompt": ["blue squares"]}])
def test_guidance_changes_the_picture(pipe, change):
    (plain,), (changed,) = (sample(pipe, CAPTIONS[:1], **DEFAULTS | options) for options in ({}, change))
    assert np.abs(np.int16(plain) - np.int16(changed)).max() > 16


def test_any_text_gives_a_picture(pipe):
    images = sample(pipe, ["", "一只猫在睡觉", "🙂🚀", "word " * 5000, "[SEP] [PAD] \x00"], **DEFAULTS)
    assert all(image.size == (64, 64) and np.std(image, axis=(0, 1)).max() > 10 for image in images)


@pytest.mark.parametrize("size", [(32, 32), (72, 56), (128, 96)])
def test_runs_at_other_sizes(pipe, size):
    (image,) = sample(pipe, CAPTIONS[:1], width=size[0], height=size[1], num_inference_steps=2)
    assert image.size == size


def test_demo_edits_follow_their_prompts(pipe):
    data = demo_data("img2img")
    editor = AutoPipelineForImage2Image.from_pipe(pipe)
    for row in map(json.loads, data.read_text().splitlines()):
        source = Image.open(data.parent / row["image"])
        options = DEFAULTS | PRESET["modalities"]["img2img"]["dit"]
        (edited,) = sample(editor, [row["prompt"]], image=source, **options)
        assert mistakes(row["prompt"], source)
        assert not mistakes(row["prompt"], edited)


@pytest.mark.slow
def test_a_short_training_leaves_checkpoints_that_differ_and_fit_the_bundled_model(pipe, tmp_path):
    train_with_checkpoints(tmp_path, steps=3, every=2)
    early, last = (type(pipe.unet).from_pretrained(tmp_path / f"checkpoint-{n}/unet") for n in (2, 3))
    assert last.state_dict().keys() == pipe.unet.state_dict().keys()
    assert not torch.equal(early.conv_in.weight, last.conv_in.weight)


def test_model_fits_in_ten_megabytes():
    assert sum(file.stat().st_size for file in MODEL_DIR.rglob("*")) < 10e6


def test_training_script_builds_the_bundled_architecture(pipe, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train", str(tmp_path), "--effort", "0.0005"])
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # It would outlive this test.
    train.main()
    fresh = AutoPipelineForText2Image.from_pretrained(tmp_path)
    assert fresh.tokenizer.get_vocab() == pipe.tokenizer.get_vocab()
    for name in train.STAGES:
        getattr(fresh, name).load_state_dict(getattr(pipe, name).state_dict(), strict=True)
