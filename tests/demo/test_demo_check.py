import json
import random
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from pipelines.demo import demo_data
from pipelines.demo.captions import CHOICES, HELD_OUT, TRAINING, Scene, parse
from pipelines.demo.check import mistakes, read, score
from pipelines.demo.shapes import PALETTE, draw


def rows(modality):
    return [json.loads(line) for line in demo_data(modality).read_text().splitlines()]


def test_held_out_scenes_are_new_combinations_of_known_words():
    assert not set(HELD_OUT) & set(TRAINING)
    for split in (HELD_OUT, TRAINING):
        assert [set(values) for values in zip(*split, strict=True)] == [set(values) for values in CHOICES]


def test_every_caption_parses_back_to_its_scene():
    assert all(parse(scene.caption) == scene for scene in HELD_OUT + TRAINING)


@pytest.mark.parametrize(
    ("text", "scene"),
    [
        ("A photo of 2 RED stars, (center)!", Scene("red", "star", "two", "centre")),
        ("a blue square and three red stars", Scene("blue", "square", "one")),
        ("a bored starling 猫 🙂", Scene()),
    ],
)
def test_parsing_takes_the_first_mention_and_skips_other_words(text, scene):
    assert parse(text) == scene


def test_check_accepts_true_pictures_and_names_the_one_wrong_property():
    rng = random.Random(0)
    for scene in HELD_OUT:
        image = draw(scene, rng)
        assert score({"prompt": scene.caption, "image": image}) == 1
        for name, values in zip(Scene._fields, CHOICES, strict=True):
            other = rng.choice([value for value in values if value != getattr(scene, name)])
            assert mistakes(scene._replace(**{name: other}).caption, image) == [name]


def test_check_rejects_blank_and_noisy_pictures():
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    for image in (Image.new("RGB", (64, 64), PALETTE["red"]), Image.fromarray(noise)):
        assert score({"prompt": "a red square", "image": image}) == 0


@pytest.mark.parametrize(
    ("box", "fill", "fault"),
    [((12, 26, 52, 38), PALETTE["red"], "shape"), ((22, 22, 42, 42), (150, 40, 40), "colour")],
)
def test_check_rejects_near_misses(box, fill, fault):
    image = Image.new("RGB", (64, 64))
    ImageDraw.Draw(image).rectangle(box, fill)
    assert mistakes("a red square in the centre", image) == [fault]


def test_check_rejects_a_group_with_an_odd_one_out():
    image = draw(Scene("red", "star", "two", "top"), random.Random(0))
    image.paste(draw(Scene("blue", "circle", "two", "top"), random.Random(0)).crop((0, 0, 32, 64)))
    assert mistakes("two red stars at the top", image) == ["colour", "shape"]


def test_check_reads_any_size_and_mode():
    image = draw(HELD_OUT[0], random.Random(0)).resize((256, 256)).convert("RGBA")
    assert read(image) == HELD_OUT[0]


def test_prompt_that_names_no_shape_scores_zero():
    image = draw(Scene("red", "star", "one", "top"), random.Random(0))
    assert score({"prompt": "a red car", "image": image}) == 0


def test_demo_prompts_are_held_out():
    assert {parse(row["prompt"]) for row in rows("text2img")} <= set(HELD_OUT)


@pytest.mark.parametrize("modality", ["text2img", "img2img", "img2text", "text2text"])
def test_demo_rows_have_distinct_ids_and_their_images(modality):
    data = rows(modality)
    assert len({row["id"] for row in data}) == len(data) > 1
    for row in data:
        assert ("image" in row) == modality.startswith("img")
        if "image" in row:
            assert None not in read(Image.open(demo_data(modality).parent / row["image"]))


def test_data_and_check_need_no_torch():
    code = "import sys, pipelines.demo.check; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=demo_data("text2img").parents[3])
