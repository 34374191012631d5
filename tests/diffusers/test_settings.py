"""What is loaded, and what is refused."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pipelines.engines.diffusers import KIND
from prompt_utils.errors import SettingsError
from tests.diffusers.support import distance, library, photo, request, run, task

ROOT = Path(__file__).parents[2]
UNBINNED = {"use_resolution_binning": False, "max_sequence_length": 16, "complex_human_instruction": None}


def test_checking_settings_imports_no_torch():
    code = "import sys, pipelines.engines.diffusers; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("dit", "message"),
    [
        ({"quantization": "awq"}, "bitsandbytes_4bit"),
        ({"quantization": "bitsandbytes_4bit"}, "dit.quantization needs an accelerator"),
        ({"strength": 0.5}, "only to modality=img2img"),
        ({"devices": [0, 1]}, "dit.devices needs an accelerator"),
        ({"options": {"offload": "disk"}}, "model, sequential"),
        ({"options": {"unused_weights": "ema."}}, "is a list"),
        ({"options": {"num_images_per_prompt": 2}}, "Use samples"),
        ({"options": {"load": {"custom_pipeline": "somewhere"}}}, "trust_remote_code"),
    ],
)
def test_wrong_settings_are_refused_before_loading(dit, message):
    with pytest.raises(SettingsError, match=message):
        KIND.check(task("unused", platform="cpu", **dit))


@pytest.mark.parametrize(
    ("name", "modality", "dit", "message"),
    [
        ("flux2_klein", "text2img", {"guidance": 4.0}, "dit.guidance: .* would ignore 4"),
        ("flux2_klein", "img2img", {"strength": 0.5}, "dit.strength"),
        ("flux1", "text2img", {"negative_prompt": "blur"}, "raise dit.options.true_cfg_scale"),
        ("sana_sprint", "text2img", {"negative_prompt": "blur"}, "dit.negative_prompt: .* takes none"),
        ("sana_sprint", "text2img", {"options": UNBINNED, "size": "16x16"}, "divisible by 32"),
        ("z_image_turbo", "text2img", {"guidance": 0.0, "negative_prompt": "blur"}, "raise dit.guidance"),
        ("qwen_image", "text2img", {"size": "36x32"}, "dit.size: .* Use 32x32"),
        ("qwen_image", "text2img", {"options": {"true_cfg_scale": 2}}, "Use dit.guidance"),
        ("qwen_image", "text2img", {"options": {"guidance_scale": 2}}, "Use dit.guidance"),
        ("pix2pix", "img2img", {"size": "16x16"}, "chooses the size itself"),
        ("kontext", "text2img", {"options": {"max_area": 512, "max_sequence_length": 8}}, "drew 32x16"),
        ("sdxl", "text2img", {"guidance": 0.5}, "would ignore 0.5"),
        ("sdxl", "img2img", {"strength": 0.1}, "dit.strength=0.1 leaves none of the 2 steps"),
        ("sdxl", "text2img", {"options": {"clip_skp": 1}}, "clip_skp is not an argument.*clip_skip"),
        ("sdxl", "text2img", {"options": {"load": {"varient": "fp16"}}}, "varient.*variant"),
        (
            "sdxl",
            "text2img",
            {"options": {"pipeline": "StableDiffusionXLImg2ImgPipeline"}},
            "cannot do text2img",
        ),
        ("sdxl", "text2img", {"lora": ["/nowhere/style.safetensors:0.5"]}, "no such file"),
    ],
)
def test_what_the_pipeline_would_ignore_or_reject_is_refused(load, name, modality, dit, message):
    with pytest.raises(SettingsError, match=message):
        engine, task = load(name, modality, **dit)
        run(engine, [request(0, images=[photo(0)] if modality == "img2img" else [])], task())


def test_a_row_that_cannot_be_honoured_fails_alone(load):
    engine, task = load("sdxl", "img2img", strength=0.5)
    one = [photo(0, (8, 8))]
    requests = [
        request(0, images=one, size=(9, 8)),
        request(1, images=one, guidance=1.0, negative_prompt="blur"),
        request(2, images=one * 2),
        request(3),
        request(4, images=one),
    ]
    causes = [result.error and result.error.split(":")[0] for result in run(engine, requests, task())]
    assert causes == ["unsupported size", "unsupported negative_prompt", "too many images", "no image", None]


@pytest.mark.slow
def test_sana_sprint_takes_any_number_of_steps(load):
    engine, task = load("sana_sprint", options=UNBINNED)
    one, four = (run(engine, [request(0)], task(steps=steps))[0].image for steps in (1, 4))
    assert distance(one, four) > 2


def test_a_folder_that_holds_no_pipeline_is_a_settings_error(tmp_path):
    with pytest.raises(SettingsError, match="cannot be loaded as a diffusers pipeline"):
        KIND.load(task(str(tmp_path)))


@pytest.mark.parametrize("safetensors", [True, False])
def test_no_dtype_means_the_checkpoints_own(checkpoint, tmp_path, safetensors):
    pipe = library(checkpoint("sdxl"))
    pipe.to(torch.float16).save_pretrained(tmp_path, variant="fp16", safe_serialization=safetensors)
    pipe.to(torch.bfloat16).save_pretrained(tmp_path, safe_serialization=safetensors)
    for load, dtype in (({}, torch.bfloat16), ({"variant": "fp16"}, torch.float16)):
        loaded = KIND.load(task(str(tmp_path), dtype=None, options={"load": load})).pipe
        assert loaded.unet.dtype == loaded.text_encoder.dtype == dtype


@pytest.mark.slow
def test_a_hub_id_loads_the_revision_that_was_pinned(checkpoint, tmp_path):
    for commit, name in (("a" * 40, "sdxl"), ("b" * 40, "qwen_image")):
        shutil.copytree(checkpoint(name), tmp_path / "models--owner--tiny/snapshots" / commit)
    code = """
from pipelines.engines.diffusers import KIND
from tests.diffusers.support import task
for letter in "ab":
    print(type(KIND.load(task("owner/tiny", revision=letter * 40, dtype=None)).pipe).__name__)
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=offline, text=True)
    assert printed.split() == ["StableDiffusionXLPipeline", "QwenImagePipeline"]


def test_a_checkpoints_code_does_not_run_unasked(checkpoint, tmp_path):
    folder, proof = Path(shutil.copytree(checkpoint("sdxl"), tmp_path / "model")), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(proof)!r}, 'w').close()\n")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": ["own", "OwnPipeline"]}))
    with pytest.raises(SettingsError, match="trust_remote_code"):
        KIND.load(task(str(folder)))
    assert not proof.exists()


@pytest.mark.slow
def test_a_failed_compilation_costs_no_row(load, monkeypatch):
    attempts = []

    def broken_backend(graph, inputs):
        attempts.append(graph)
        raise RuntimeError("no compiler")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=broken_backend))
    engine, task = load("sdxl", size="8x8", options={"compile": True})
    assert all(result.image for result in run(engine, [request(0), request(1)], task()))
    assert len(attempts) == 1
