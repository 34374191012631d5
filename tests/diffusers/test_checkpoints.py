"""Checkpoints as trainers and quantizers save them."""

import json
import operator
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import diffusers
import psutil
import pytest
import torch
from safetensors.torch import load_file

from pipelines.engines.diffusers import KIND
from pipelines.engines.diffusers.components import default_dtype
from prompt_utils.errors import SettingsError
from tests.diffusers import tiny
from tests.diffusers.support import library, load_as_for_a_card, renamed, rewrite, task


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda name: Path(shutil.copytree(checkpoint(name), tmp_path / "model"))


def assert_same_weights(loaded, original):
    for name, component in original.components.items():
        if isinstance(component, torch.nn.Module):
            torch.testing.assert_close(getattr(loaded, name).state_dict(), component.state_dict())


@pytest.mark.parametrize("name", ["sdxl", "qwen_image"])
@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module."])
def test_components_that_were_saved_inside_wrappers_get_their_weights(checkpoint, copy, name, prefix):
    folder = copy(name)
    for component in folder.iterdir():
        rewrite(component, renamed(lambda name: prefix + name))
    assert_same_weights(KIND.load(task(str(folder))).pipe, library(checkpoint(name)))


def test_so_does_a_sharded_variant_whose_blocks_were_compiled(checkpoint, tmp_path):
    pipe = library(checkpoint("qwen_image"))
    pipe.transformer.register_state_dict_post_hook(
        lambda _, weights, *rest: weights.update(
            {name.replace("blocks.0.", "blocks.0._orig_mod."): weights.pop(name) for name in list(weights)}
        )
    )
    pipe.save_pretrained(tmp_path, variant="ema", max_shard_size="20KB")
    assert "_orig_mod" in next(tmp_path.glob("transformer/*index*")).read_text()
    options = {"load": {"variant": "ema"}}
    loaded = KIND.load(task(str(tmp_path), options=options)).pipe
    torch.testing.assert_close(
        loaded.transformer.state_dict(), library(checkpoint("qwen_image")).transformer.state_dict()
    )


def test_so_does_a_pickled_denoiser(checkpoint, copy):
    folder = copy("sdxl")
    file = next(folder.glob("unet/*.safetensors"))
    torch.save(renamed("module.{}".format)(load_file(file)), file.with_suffix(".bin"))
    file.unlink()
    assert_same_weights(KIND.load(task(str(folder))).pipe, library(checkpoint("sdxl")))


@pytest.mark.parametrize("component", ["text_encoder_2", "unet", "vae"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: dict(sorted(weights.items())[1:]), "missing: "),
        (lambda weights: weights | {"ema.decay": torch.ones(1)}, "left over: ema.decay\n"),
    ],
)
def test_a_missing_or_left_over_weight_stops_the_job(copy, component, change, message):
    folder = copy("sdxl")
    rewrite(folder / component, change)
    with pytest.raises(SettingsError, match=f"model, {component}: .*\n  {message}"):
        KIND.load(task(str(folder)))


def test_old_buffers_unused_heads_and_what_the_user_names_may_be_left_over(checkpoint, copy):
    folder = copy("sdxl")
    # The published CLIP checkpoints have this layout.
    old = {
        "text_model.embeddings.position_ids": torch.arange(77)[None],
        "text_projection.weight": torch.ones(2),
    }
    nested = renamed(lambda name: "text_model." + name.removeprefix("text_model."))
    rewrite(folder / "text_encoder", lambda weights: nested(weights) | old)
    rewrite(folder / "unet", lambda weights: weights | {"ema.decay": torch.ones(1)})
    loaded = KIND.load(task(str(folder), options={"unused_weights": ["ema."]})).pipe
    assert_same_weights(loaded, library(checkpoint("sdxl")))


@pytest.mark.slow
def test_the_names_in_stable_diffusions_published_files_are_all_taken(checkpoint, tmp_path):
    pipe = library(checkpoint("guarded")).to("cpu")
    pipe.vae = diffusers.AutoencoderKL(**tiny.VAE | {"mid_block_add_attention": True})
    pipe.save_pretrained(tmp_path)
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        rewrite(tmp_path / "vae", renamed(operator.methodcaller("replace", new, old)))
    nested = "vision_model.vision_model."
    buffer = {f"{nested}embeddings.position_ids": torch.arange(5)[None]}
    rename = renamed(lambda name: re.sub(r"^(vision_model\.)+", nested, name))
    rewrite(tmp_path / "safety_checker", lambda weights: rename(weights) | buffer)
    assert_same_weights(KIND.load(task(str(tmp_path), platform="cpu")).pipe, pipe)


def test_a_text_encoder_runs_no_kernel_from_the_hub(load):
    assert load("qwen_image")[0].pipe.text_encoder.use_kernels is False


def test_a_cut_off_weights_file_is_a_settings_error(copy):
    folder = copy("sdxl")
    file = next(folder.glob("unet/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SettingsError, match="cannot be loaded"):
        KIND.load(task(str(folder)))


def dtypes_on_a_card(folder, monkeypatch):
    """The meta device stands in for a card: it is no CPU, and it holds weights of any dtype."""
    monkeypatch.setattr("pipelines.engines.diffusers.engine.find_devices", lambda *_: [torch.device("meta")])
    pipe = KIND.load(task(str(folder), dtype=None, platform="cuda")).pipe
    return {part.dtype for part in pipe.components.values() if isinstance(part, torch.nn.Module)}


@pytest.mark.parametrize(("name", "dtype"), [("sdxl", torch.float16), ("z_image_turbo", torch.bfloat16)])
def test_float32_files_run_in_their_familys_half_precision_on_a_card(checkpoint, monkeypatch, name, dtype):
    assert dtypes_on_a_card(checkpoint(name), monkeypatch) == {dtype}


def as_nf4(weights):
    """The names and dtypes in bitsandbytes' files. FLUX.2 has no biases, so the scales outnumber the rest."""
    stored = {}
    for name, weight in weights.items():
        stored[name] = weight.half()
        if weight.ndim == 2:
            stored[name] = torch.zeros(weight.numel() // 2, 1, dtype=torch.uint8)
            stored[f"{name}.absmax"] = torch.ones(weight.numel() // 64)
            stored[f"{name}.quant_map"] = torch.ones(16)
            stored[f"{name}.quant_state.bitsandbytes__nf4"] = torch.zeros(80, dtype=torch.uint8)
    return stored


# bitsandbytes declares float32 unless it is told otherwise.
@pytest.mark.parametrize(("declared", "dtype"), [("bfloat16", torch.bfloat16), ("float32", torch.float16)])
def test_an_nf4_checkpoint_runs_in_the_dtype_that_it_was_made_for(copy, declared, dtype):
    folder = copy("flux2_klein")
    rewrite(folder / "transformer", as_nf4)
    file, nf4 = folder / "transformer/config.json", {"bnb_4bit_compute_dtype": declared}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": nf4}))
    # Building its layers takes bitsandbytes, with which `test_devices` loads real files.
    assert default_dtype(folder, None, torch.device("meta")) == dtype


def test_weights_that_do_not_fit_a_card_give_the_advice(checkpoint, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 54.00 MiB.")

    monkeypatch.setattr(diffusers.DiffusionPipeline, "to", no_room)
    with pytest.raises(SettingsError, match=r"does not fit in memory\. Try dit\.options\.offload"):
        load_as_for_a_card(task(checkpoint("sdxl")))


def test_weights_that_do_not_fit_main_memory_are_refused_before_they_are_read(checkpoint, monkeypatch):
    folder = checkpoint("sdxl")
    size = sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=size * 0.6))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    with pytest.raises(SettingsError, match=r"does not fit in memory\. Try dit\.dtype=bfloat16"):
        KIND.load(task(folder, platform="cpu"))
    KIND.load(task(folder, platform="cpu", dtype="bfloat16"))
