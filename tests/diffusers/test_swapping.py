"""`dit.weights` and `dit.scheduler`, against diffusers called directly."""

import copy
import json
import re
import shutil
import weakref

import diffusers
import pytest
import torch
from diffusers.training_utils import EMAModel
from safetensors.torch import save_file

from pipelines.engines.diffusers import KIND
from pipelines.engines.diffusers.schedulers import scheduler_for
from pipelines.settings import DitSettings
from prompt_utils.errors import SettingsError
from tests.diffusers.support import (
    batch_sizes,
    distance,
    draw,
    finetuned,
    library,
    renamed,
    request,
    run,
    task,
    train,
)

ROWS = [request(0, "a red star"), request(1, "two blue squares")]
SIZE = {"width": 64, "height": 32}


def gap(engine, point, pipe, **arguments):
    results = run(engine, ROWS, point)
    expected = [draw(pipe, row, **SIZE, **arguments) for row in ROWS]
    return max(distance(result.image, image) for result, image in zip(results, expected, strict=True))


def test_a_sweep_swaps_only_the_denoiser_and_gives_the_base_its_own_back(checkpoint, load, tmp_path):
    base, tuned = library(checkpoint("sdxl")), library(checkpoint("sdxl"))
    finetuned(tuned.unet).save_pretrained(tmp_path / "unet")
    engine, task = load("sdxl", weights=str(tmp_path / "unet"))
    assert gap(engine, task(), tuned) <= 2 < gap(engine, task(), base)
    encoded, first = batch_sizes(engine.pipe.text_encoder), weakref.ref(engine.pipe.unet)
    encoder = engine.pipe.text_encoder
    assert gap(engine, task(weights=None), base) <= 2
    assert first() is None

    train(tuned.unet).save_pretrained(tmp_path / "lora")
    train(base.unet)
    for weights, pipe in ((str(tmp_path / "unet"), tuned), (None, base)):
        assert gap(engine, task(weights=weights, lora=[str(tmp_path / "lora")]), pipe) <= 2
    assert encoded == [] and engine.pipe.text_encoder is encoder


@pytest.mark.filterwarnings("ignore:.*sample_size")
def test_a_later_point_has_the_size_that_the_pipeline_gave_an_old_unet(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("sd"), tmp_path / "old")
    config = model / "unet/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_diffusers_version": "0.6.0"}))
    engine = KIND.load(task(str(model)))
    run(engine, [], task(str(model), weights=str(model / "unet")))
    assert engine.pipe.unet.config.sample_size == library(model).unet.config.sample_size == 64


def save_average(model, folder):
    EMAModel(model.parameters(), model_cls=type(model), model_config=model.config).save_pretrained(folder)


def as_file(change, name="step-200.safetensors"):
    def save(model, folder):
        save_file(change(model.state_dict()), folder / name)
        return folder if name == "model.safetensors" else folder / name

    return save


def as_its_makers_save_it(weights):
    """Z-Image's own layout, in which attention has one matrix."""
    for name in [name for name in weights if name.endswith("to_q.weight")]:
        parts = [weights.pop(name.replace("to_q", part)) for part in ("to_q", "to_k", "to_v")]
        weights[name.replace("to_q", "qkv")] = torch.cat(parts)
    for ours, theirs in {r"all_(\w+)\.2-1": r"\1", r"to_out\.0": "out", "norm_([qk])": r"\1_norm"}.items():
        weights = {re.sub(ours, theirs, name): tensor for name, tensor in weights.items()}
    return renamed("model.diffusion_model.{}".format)(weights)


LAYOUTS = {
    "moving average": save_average,
    "shards of a variant": lambda model, to: model.save_pretrained(to, variant="fp16", max_shard_size="50KB"),
    "pickle": lambda model, to: model.save_pretrained(to, safe_serialization=False),
    "accelerate's state": as_file(renamed("_orig_mod.{}".format), "model.safetensors"),
    "one file": as_file(dict),
    "a prefix": as_file(renamed("module.transformer._orig_mod.{}".format)),
    "original names": as_file(as_its_makers_save_it),
}


@pytest.fixture(scope="module")
def z_image(checkpoint):
    """An engine, the maker of its tasks, and a denoiser that has been trained further."""
    model = checkpoint("z_image_turbo")
    engine = KIND.load(task(model))

    def use(weights, **dit):
        run(engine, [], task(model, weights=str(weights), **dit))
        return engine.pipe.transformer.state_dict()

    return use, finetuned(copy.deepcopy(engine.pipe.transformer))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_load_as_trainers_save_them(z_image, tmp_path, layout):
    use, tuned = z_image
    torch.testing.assert_close(use(LAYOUTS[layout](tuned, tmp_path) or tmp_path), tuned.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: dict(sorted(weights.items())[1:]), "missing: all_final_layer"),
        (lambda weights: weights | {"x_pad_token": torch.ones(3)}, "of another shape: x_pad_token\n"),
        (
            lambda weights: renamed("net.{}".format)(weights) | {"vae.bias": torch.ones(1)},
            "left over: vae.bias\n",
        ),
        (
            lambda weights: as_its_makers_save_it(weights) | {"norm_final.weight": torch.ones(2)},
            "left over: norm_",
        ),
        (lambda weights: {"layers.0.to_q.lora_A.weight": torch.ones(1)}, "Give it as dit.lora"),
    ],
)
def test_weights_that_do_not_all_match_stop_the_point(z_image, tmp_path, change, message):
    use, tuned = z_image
    with pytest.raises(SettingsError, match=f"(?s)dit.weights=.*{message}"):
        use(as_file(change)(tuned, tmp_path))


def test_another_config_is_refused_and_what_the_user_names_may_be_left_over(z_image, tmp_path):
    use, tuned = z_image
    tuned.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 5}))
    with pytest.raises(SettingsError, match=r"rope_theta: 256.0 in dit.model, 5 here"):
        use(tmp_path)
    both = as_file(lambda w: renamed("net.{}".format)(w) | {f"ema.{name}": w[name] + 1 for name in w})
    loaded = use(both(tuned, tmp_path), options={"unused_weights": ["ema."]})
    torch.testing.assert_close(loaded, tuned.state_dict())
    average = use(
        both(tuned, tmp_path).rename(tmp_path / "b.safetensors"), options={"unused_weights": ["net."]}
    )
    torch.testing.assert_close(average, {name: weight + 1 for name, weight in tuned.state_dict().items()})


def test_a_whole_checkpoint_is_told_from_its_denoiser_before_anything_loads(checkpoint):
    with pytest.raises(SettingsError, match=r"holds no weights\. Name the model's own folder: .*/unet$"):
        KIND.check(task("x", weights=checkpoint("sdxl")))


def test_each_scheduler_gives_the_librarys_picture_and_none_is_left_for_the_next_point(checkpoint):
    model = checkpoint("sdxl")
    engine, pipe = KIND.load(task(model)), library(model)
    own = pipe.scheduler
    points = [
        ("EulerAncestralDiscreteScheduler", {}),
        ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
        ("UniPCMultistepScheduler", {}),
        (None, {}),
    ]
    for name, options in points:
        pipe.scheduler = getattr(diffusers, name).from_config(own.config, **options) if name else own
        point = task(model, steps=3, scheduler=name, options={"scheduler": options})
        assert gap(engine, point, pipe, num_inference_steps=3) <= 2


def test_another_scheduler_keeps_what_the_model_was_trained_with():
    own = diffusers.EulerDiscreteScheduler(rescale_betas_zero_snr=True)
    assert not scheduler_for(DitSettings(scheduler="DDIMScheduler"), own).config.clip_sample
    assert scheduler_for(DitSettings(scheduler="DDIMScheduler"), diffusers.DDPMScheduler()).config.clip_sample
    with pytest.raises(SettingsError, match="trained with rescale_betas_zero_snr"):
        scheduler_for(DitSettings(scheduler="HeunDiscreteScheduler"), own)
    seeded = DitSettings(scheduler="DPMSolverSDEScheduler", options={"scheduler": {"noise_sampler_seed": 0}})
    with pytest.raises(SettingsError, match="depend on its batch"):
        scheduler_for(seeded, diffusers.EulerDiscreteScheduler())


def test_a_scheduler_that_is_given_no_generator_draws_from_the_rows_seed(load, checkpoint):
    engine, task = load("flux1", scheduler="FlowMatchLCMScheduler")
    pipe = library(checkpoint("flux1"))
    pipe.scheduler = diffusers.FlowMatchLCMScheduler.from_config(pipe.scheduler.config)
    for row, result in reversed(list(zip(ROWS, run(engine, ROWS, task()), strict=True))):
        torch.manual_seed(row.seed)
        assert distance(result.image, draw(pipe, row, **SIZE)) <= 2


@pytest.mark.parametrize(
    ("name", "dit", "message"),
    [
        (
            "sdxl",
            {"scheduler": "euler"},
            "Did you mean EulerAncestralDiscreteScheduler or EulerDiscreteScheduler",
        ),
        ("sdxl", {"scheduler": "FlowMatchEulerDiscreteScheduler"}, "is for a schedule of betas"),
        ("flux1", {"scheduler": "DDIMScheduler"}, "is for flow matching"),
        ("sdxl", {"scheduler": "DDIMInverseScheduler"}, "turns pictures into noise"),
        (
            "flux1",
            {
                "scheduler": "UniPCMultistepScheduler",
                "options": {"scheduler": {"prediction_type": "flow_prediction"}},
            },
            "Try use_flow_sigmas=true",
        ),
        ("flux1", {"options": {"scheduler": {"shfit": 3}}}, "scheduler.shfit is not an argument"),
    ],
)
def test_a_scheduler_that_does_not_fit_is_refused(load, name, dit, message):
    with pytest.raises(SettingsError, match=message):
        engine, task = load(name, **dit)
        run(engine, [], task())
