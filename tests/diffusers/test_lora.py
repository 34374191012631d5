"""A LoRA, as each trainer saves it, gives the trained model's picture or stops the job."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from packaging.version import Version
from peft import LoKrConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from prompt_utils.errors import SettingsError
from tests.diffusers.support import (
    TARGETS,
    distance,
    draw,
    library,
    photo,
    renamed,
    request,
    rewrite,
    run,
    train,
)
from tests.running.hub import Hub

slow = pytest.mark.slow
needs_lokr = pytest.mark.skipif(
    Version(diffusers.__version__) < Version("0.44"), reason="this diffusers may not load LoKr"
)
SHORT = {"max_sequence_length": 16}
OPTIONS = {
    "sdxl": {},
    "flux1": SHORT,
    "flux2_klein": SHORT,
    "z_image_turbo": SHORT,
    "qwen_image": {},
    "sana_sprint": SHORT | {"use_resolution_binning": False, "complex_human_instruction": None},
}
PATTERNS = {"rank_pattern": {"to_v": 2}, "alpha_pattern": {r"to_out\.0": 24}}


@pytest.fixture
def pictures(load, checkpoint):
    """The library's pipeline to train, and ways to draw with it and with the engine."""

    class Pictures:
        def __init__(self, name):
            self.pipe, self.options = library(checkpoint(name)), OPTIONS[name]
            self.denoiser = getattr(self.pipe, "transformer", None) or self.pipe.unet
            self.engine, self.task = load(name, size="32x32", options=self.options)
            self.plain = self.trained()

        def trained(self):
            return draw(self.pipe, request(0), width=32, height=32, **self.options)

        def ours(self, *loras, **options):
            task = self.task(lora=[str(lora) for lora in loras], options=self.options | options)
            return run(self.engine, [request(0)], task)[0].image

        def assert_trained(self, *loras, **options):
            trained = self.trained()
            assert distance(self.ours(*loras, **options), trained) <= 2 < 8 < distance(trained, self.plain)

    return Pictures


def save_for_diffusers(pipe, folder, spell=dict, **wrappers):
    """As diffusers' training scripts do, with each config in the file's header."""
    arguments = {}
    for name, wrapper in wrappers.items():
        layers = get_peft_model_state_dict(wrapper)
        arguments[f"{name}_lora_layers"] = spell(renamed(lambda key: key.split(".", 2)[2])(layers))
        arguments[f"{name}_lora_adapter_metadata"] = wrapper.peft_config["default"].to_dict()
    pipe.save_lora_weights(folder, **arguments)
    return folder


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("flux2_klein", {}),
        ("sdxl", PATTERNS | {"use_rslora": True}),
        *(pytest.param(name, {}, marks=slow) for name in OPTIONS if name != "flux2_klein"),
        *(pytest.param(name, PATTERNS, marks=slow) for name in OPTIONS),
        pytest.param("sdxl", {"target_modules": ["conv1", "to_v"], "lora_dropout": 0.5}, marks=slow),
        pytest.param("sdxl", {"use_dora": True}, marks=slow),
        pytest.param("qwen_image", {"lora_bias": True, "target_modules": "all-linear"}, marks=slow),
        pytest.param(
            "flux2_klein",
            {"config": LoKrConfig(r=2, alpha=12, target_modules=TARGETS)},
            marks=[slow, needs_lokr],
        ),
    ],
)
def test_a_peft_folder_gives_the_trained_models_picture(pictures, tmp_path, name, settings):
    model = pictures(name)
    train(model.denoiser, **settings).save_pretrained(tmp_path)
    model.assert_trained(tmp_path)
    assert distance(model.ours(f"{tmp_path}/adapter_model.safetensors:0.5"), model.trained()) > 2
    assert distance(model.ours(), model.plain) <= 2


@pytest.mark.vision
def test_so_it_does_when_editing(load, checkpoint, tmp_path, monkeypatch):
    for constant in ("VAE_IMAGE_SIZE", "CONDITION_IMAGE_SIZE"):
        monkeypatch.setattr(f"diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.{constant}", 32 * 32)
    engine, task = load("qwen_image_edit", "img2img", size="32x32")
    rows = [request(0, images=[photo(0)])]
    (plain,) = run(engine, rows, task())
    wrapper = train(library(checkpoint("qwen_image_edit")).transformer)
    wrapper.save_pretrained(tmp_path)
    (ours,) = run(engine, rows, task(lora=[str(tmp_path)]))
    engine.pipe.transformer = wrapper.merge_and_unload()
    (trained,) = run(engine, rows, task())
    assert distance(ours.image, trained.image) <= 2 < 8 < distance(trained.image, plain.image)


@slow
def test_a_text_encoders_peft_folder_finds_its_own_encoder(pictures, tmp_path):
    model = pictures("sdxl")
    for name in ("text_encoder", "text_encoder_2"):
        train(getattr(model.pipe, name), target_modules=["v_proj"]).save_pretrained(tmp_path / name)
    model.assert_trained(tmp_path / "text_encoder_2", tmp_path / "text_encoder")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("unet.", "unet._orig_mod."),
        pytest.param(
            lambda name: "module." + name.replace("attentions.0.", "attentions.0._orig_mod."), marks=slow
        ),
        pytest.param(lambda name: name.replace("unet.", "unet.module."), marks=slow),
    ],
)
def test_wrappers_are_removed_and_the_headers_strength_is_kept(pictures, tmp_path, rename):
    model = pictures("sdxl")
    unet, encoder = (
        train(model.denoiser, **PATTERNS),
        train(model.pipe.text_encoder_2, target_modules=["v_proj"]),
    )
    save_for_diffusers(
        model.pipe, tmp_path, convert_state_dict_to_diffusers, unet=unet, text_encoder_2=encoder
    )
    rewrite(tmp_path, renamed(rename))
    model.assert_trained(tmp_path)


@slow
def test_a_peft_folder_from_a_compiled_model(pictures, tmp_path):
    model = pictures("z_image_turbo")
    train(model.denoiser).save_pretrained(tmp_path)
    rewrite(tmp_path, renamed(lambda name: name.replace("base_model.model.", "base_model.model._orig_mod.")))
    model.assert_trained(tmp_path)


def kohya(wrapper, spell=lambda layer: "lora_unet_" + layer.replace(".", "_")):
    tensors = {}
    for name, tensor in get_peft_model_state_dict(wrapper).items():
        layer, _, half = name.removeprefix("base_model.model.").partition(".lora_")
        tensors[f"{spell(layer)}.lora_{'down' if half[0] == 'A' else 'up'}.weight"] = tensor
        tensors[f"{spell(layer)}.alpha"] = torch.tensor(8.0)
    return tensors


def with_processors(wrapper):
    """From before diffusers used PEFT."""
    spellings = {
        ".default": "",
        ".0.lora": ".lora",
        ".lora_A": "_lora.down",
        ".lora_B": "_lora.up",
        ".to_": ".processor.to_",
    }
    tensors = with_adapter_name(wrapper)
    for old, new in spellings.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return {f"unet.{name}": tensor for name, tensor in tensors.items()}


def with_adapter_name(wrapper):
    state = wrapper.get_base_model().state_dict()
    return {name: tensor * (2 if "lora_B" in name else 1) for name, tensor in state.items() if "lora" in name}


@slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("sdxl", kohya),
        (
            "sdxl",
            lambda wrapper: kohya(wrapper, lambda layer: "lora_unet__orig_mod_" + layer.replace(".", "_")),
        ),
        ("sdxl", with_processors),
        ("qwen_image", kohya),
        ("qwen_image", lambda wrapper: kohya(wrapper, str)),
        ("qwen_image", with_adapter_name),
        ("z_image_turbo", lambda wrapper: kohya(wrapper, lambda layer: f"diffusion_model.{layer}")),
        ("z_image_turbo", with_adapter_name),
    ],
)
def test_other_trainers_layouts(pictures, tmp_path, name, layout):
    model = pictures(name)
    save_file(layout(train(model.denoiser)), tmp_path / "style.safetensors")
    model.assert_trained(tmp_path)


@slow
def test_kohyas_sdxl_file_with_convolutions_both_encoders_and_several_alphas(pictures, tmp_path):
    model, tensors = pictures("sdxl"), {}
    attention = [*TARGETS, "to_k", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"]
    convolutions = ["conv1", "conv2", "conv_shortcut", "time_emb_proj", "samplers.0.conv"]
    unet = train(model.denoiser, target_modules=attention + convolutions, alpha_pattern={"conv1": 1})
    for name, tensor in kohya(unet).items():
        tensors[name] = torch.tensor(1.0) if name.endswith("conv1.alpha") else tensor
    for number, encoder in enumerate((model.pipe.text_encoder, model.pipe.text_encoder_2), 1):
        wrapper = train(encoder, target_modules=["q_proj", "v_proj", "out_proj", "fc1", "fc2"])
        start = f"lora_te{number}_text_model_"
        tensors |= kohya(
            wrapper, lambda layer, s=start: s + layer.removeprefix("text_model.").replace(".", "_")
        )
    save_file(tensors, tmp_path / "style.safetensors")
    model.assert_trained(tmp_path)


@slow
@pytest.mark.parametrize(
    ("name", "layer", "halves"),
    [
        ("flux1", "lora_unet_double_blocks_0_img_attn_qkv", ("down", "up")),
        ("flux2_klein", "base_model.model.double_blocks.0.img_attn.qkv", ("A", "B")),
    ],
)
def test_flux_in_its_makers_fused_layout_loads_as_the_library_loads_it(
    pictures, tmp_path, name, layer, halves
):
    model, generator = pictures(name), torch.Generator().manual_seed(0)
    shapes = dict(zip(halves, ((4, 16), (48, 4)), strict=True))
    tensors = {
        f"{layer}.lora_{half}.weight": 3 * torch.randn(shape, generator=generator)
        for half, shape in shapes.items()
    }
    save_file(tensors, tmp_path / "style.safetensors")
    model.pipe.load_lora_weights(tmp_path / "style.safetensors")
    model.assert_trained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renamed(lambda name: name.replace("to_v", "value")), r"left over: unet\.down_blocks.*value.* more"),
        (lambda weights: dict(sorted(weights.items())[1:]), r"missing: unet\.down_blocks.*lora_A"),
        pytest.param(
            renamed(lambda name: name.replace("unet.up_", "refiner.up_")), "left over: refiner", marks=slow
        ),
        pytest.param(
            lambda weights: weights | {"unet.gate": torch.ones(1)}, "left over: unet.gate", marks=slow
        ),
    ],
)
def test_a_lora_that_matches_in_part_stops_the_job(pictures, tmp_path, change, message):
    model = pictures("sdxl")
    rewrite(save_for_diffusers(model.pipe, tmp_path, unet=train(model.denoiser)), change)
    with pytest.raises(SettingsError, match=message):
        model.ours(tmp_path)


@slow
def test_weights_that_a_converter_would_drop_stop_the_job_until_they_are_named_unused(pictures, tmp_path):
    model = pictures("sdxl")
    extra = "lora_unet_mid_block_attentions_0_proj_in.dora_scale"
    save_file(kohya(train(model.denoiser)) | {extra: torch.ones(8)}, tmp_path / "style.safetensors")
    with pytest.raises(SettingsError, match=f"left over: {extra}"):
        model.ours(tmp_path)
    model.assert_trained(tmp_path, unused_weights=["lora_unet_"])  # Those that match are still used.


@slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "its strength is in adapter_config.json"),
        ({"r": 8}, "has rank 4, and its config says 8"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the model"),
        ({"peft_type": "LOHA"}, "LOHA adapter"),
    ],
)
def test_a_peft_folder_that_cannot_give_the_trained_picture_is_refused(pictures, tmp_path, config, message):
    model, file = pictures("qwen_image"), tmp_path / "adapter_config.json"
    train(model.denoiser).save_pretrained(tmp_path)
    if config:
        file.write_text(json.dumps(json.loads(file.read_text()) | config))
    else:
        file.unlink()
    with pytest.raises(SettingsError, match=message):
        model.ours(tmp_path)


def test_each_stream_gets_its_own_loras_and_scales(pictures, checkpoint, tmp_path):
    model, first, second = pictures("sdxl"), tmp_path / "a", tmp_path / "b"
    for folder, targets in ((first, ["to_v"]), (second, TARGETS)):
        pipe = library(checkpoint("sdxl"))
        unet, encoder = (
            train(pipe.unet, target_modules=targets),
            train(pipe.text_encoder_2, target_modules=["v_proj"]),
        )
        save_for_diffusers(pipe, folder, unet=unet, text_encoder_2=encoder)
        model.pipe.load_lora_weights(folder, adapter_name=folder.name)
    model.pipe.set_adapters(["a", "b"], [0.5, 1.0])
    plain = model.ours()
    model.assert_trained(f"{first}:0.5", f"{second}/pytorch_lora_weights.safetensors")
    assert distance(model.ours(first), model.trained()) > 2
    shutil.copy(first / "pytorch_lora_weights.safetensors", second / "other.safetensors")
    with pytest.raises(SettingsError, match="Name one file"):
        model.ours(first, second)
    assert model.ours() == plain


@slow
def test_a_lora_for_another_model_is_refused(pictures, checkpoint, tmp_path):
    other = library(checkpoint("sdxl"))
    with pytest.raises(SettingsError, match="has no weights for ZImagePipeline"):
        pictures("z_image_turbo").ours(save_for_diffusers(other, tmp_path, unet=train(other.unet)))


@slow
def test_a_hub_adapters_config_comes_from_the_commit_of_its_weights(tmp_path):
    code = """
import sys
from pipelines.engines.diffusers.lora import find_file
print(find_file(sys.argv[1]).with_name("adapter_config.json").read_text(), "torch" in sys.modules)
"""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        first, _ = (
            hub.push({"unet/adapter_model.safetensors": b"same", "unet/adapter_config.json": config})
            for config in (b"first", b"second")
        )

        def config_of(source, **more):
            environment = os.environ | hub.environment(tmp_path) | more
            command = [sys.executable, "-c", code, source]
            return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)

        pinned = f"owner/style@{first}/unet/adapter_model.safetensors"
        assert config_of("owner/style") == "second False\n"
        assert config_of(pinned) == config_of(pinned, HF_HUB_OFFLINE="1") == "first False\n"
        hub.shutdown()
