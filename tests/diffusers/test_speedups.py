"""`dit.cache` and `dit.guidance_until` draw what diffusers draws for each row alone."""

import functools
import subprocess
import sys
from dataclasses import replace

import accelerate
import diffusers
import pytest
import torch
from diffusers import FirstBlockCacheConfig, TaylorSeerCacheConfig
from diffusers.hooks import apply_taylorseer_cache

from pipelines.demo import MODEL_DIR
from pipelines.engines.diffusers import KIND
from prompt_utils.errors import SettingsError
from tests.diffusers import tiny
from tests.diffusers.support import (
    DEVICE,
    batch_sizes,
    distance,
    draw,
    finetuned,
    library,
    load_as_for_a_card,
    photo,
    request,
    run,
    task,
    train,
)

slow = pytest.mark.slow
STEPS = 8
SIZE = {"width": 64, "height": 32, "num_inference_steps": STEPS}
SHORT = {"max_sequence_length": 16}
TRUE_CFG = {"true_cfg_scale": 4.0, "negative_prompt": " "}
REQUESTS = [request(row, prompt) for row, prompt in enumerate(["a red cube", "a big lake", "an old map"])]
SCHEDULE = "interval=3:warmup=2:order=2:stop=7"  # It computes steps 0, 1, 3, 6 and 7.


def taylor(**others):
    schedule = {"cache_interval": 3, "disable_cache_before_step": 2, "disable_cache_after_step": 7}
    return TaylorSeerCacheConfig(**schedule, max_order=2, taylor_factors_dtype=torch.float32, **others)


def images(engine, made, requests=REQUESTS):
    results = run(engine, requests, made)
    assert [result.error for result in results] == [None] * len(requests)
    return [result.image for result in results]


def gap(first, second):
    return max(distance(*pair) for pair in zip(first, second, strict=True))


def denoiser(pipe):
    return getattr(pipe, "transformer", None) or pipe.unet


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A tiny checkpoint with three blocks, whose weights are large enough for a cache to show."""

    @functools.cache
    def save(name):
        torch.manual_seed(0)
        pipe = getattr(tiny, name)()
        deeper = type(pipe.transformer).from_config(pipe.transformer.config, num_layers=3)
        pipe.register_modules(transformer=finetuned(deeper, by=0.3))
        pipe.save_pretrained(folder := tmp_path_factory.mktemp(name))
        return str(folder)

    return save


@pytest.mark.parametrize(
    ("name", "dit", "call", "caches"),
    [
        ("qwen_image", {"guidance": 4.0}, TRUE_CFG, 3),
        pytest.param("flux1", {"options": SHORT}, SHORT, 3, marks=slow),
        pytest.param("flux2_klein", {"options": SHORT, "guidance": 1.0}, SHORT, 2, marks=slow),
    ],
)
def test_each_cache_equals_the_library_and_leaves_nothing_behind(deep, name, dit, call, caches):
    model = deep(name)
    made, pipe = task(model, steps=STEPS, **dit), library(model)
    engine = KIND.load(made)
    plain = images(engine, made)
    configs = {
        f"taylor_lite:{SCHEDULE}": taylor(use_lite_mode=True),
        f"taylor:{SCHEDULE}": taylor(),
        "first_block:threshold=0.9": FirstBlockCacheConfig(threshold=0.9),
    }
    for cache, config in list(configs.items())[:caches]:
        pipe.transformer.enable_cache(config)
        expected = [draw(pipe, row, **SIZE, **call) for row in REQUESTS]
        pipe.transformer.disable_cache()
        assert gap(expected, plain) > 4, cache
        # In batches of two, the last row has a batch before it.
        assert gap(images(engine, task(model, steps=STEPS, cache=cache, batch_size=2, **dit)), expected) <= 1
    assert not any("forward" in vars(module) for module in engine.pipe.transformer.modules())
    assert gap(images(engine, made), plain) == 0


@slow
def test_first_block_decides_for_each_picture_where_the_library_decides_for_a_batch(deep):
    model = deep("flux1")
    pipe = library(model)
    pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=0.9))
    alone = [draw(pipe, row, **SIZE, **SHORT) for row in REQUESTS]
    generators = [torch.Generator().manual_seed(row.seed) for row in REQUESTS]
    together = pipe([row.prompt for row in REQUESTS], generator=generators, **SIZE, **SHORT).images
    assert gap(together, alone) > 4
    made = task(model, steps=STEPS, options=SHORT, batch_size=3, cache="first_block:threshold=0.9")
    assert gap(images(KIND.load(made), made), alone) <= 1


def without_negative_branch(pipe, steps):
    """Arguments with which a pipeline that batches both branches weighs only the positive after `steps`."""
    unguided = 1e-9 + (not isinstance(pipe, diffusers.ZImagePipeline))  # Any less would end the batching.

    def lower(pipe, step, timestep, tensors):
        if step + 1 == steps:
            pipe._guidance_scale = unguided
        return tensors

    return {"callback_on_step_end": lower}


@pytest.mark.parametrize(
    ("name", "options"),
    [("sdxl", {}), pytest.param("z_image_turbo", SHORT, marks=slow)],
)
def test_a_batched_negative_branch_is_not_computed_after_its_share(checkpoint, name, options):
    model = checkpoint(name)
    made = task(model, steps=4, guidance=9.0, guidance_until=0.5, options=options)
    pipe, engine = library(model), KIND.load(made)
    call = SIZE | options | {"num_inference_steps": 4, "guidance_scale": 9.0}
    expected = [draw(pipe, row, **call, **without_negative_branch(pipe, 2)) for row in REQUESTS]
    assert distance(expected[0], draw(pipe, REQUESTS[0], **call)) > 2
    inner = denoiser(engine.pipe)
    sizes = batch_sizes(inner.layers[0] if name == "z_image_turbo" else inner.conv_in)
    assert gap(images(engine, made), expected) <= 1
    assert sizes == [6, 6, 3, 3]


def test_a_second_call_is_not_made_after_its_share(deep):
    model = deep("qwen_image")
    made = task(model, steps=STEPS, guidance=4.0, guidance_until=0.3)
    pipe, engine = library(model), KIND.load(made)
    outputs = []

    def repeat_the_positive(module, args, output):
        outputs.append(output)
        step, is_negative = divmod(len(outputs) - 1, 2)
        return outputs[-2] if is_negative and step % STEPS >= 3 else output

    pipe.transformer.register_forward_hook(repeat_the_positive)
    expected = [draw(pipe, row, **SIZE, **TRUE_CFG) for row in REQUESTS]
    sizes = batch_sizes(engine.pipe.transformer.img_in)
    assert gap(images(engine, made), expected) <= 1
    assert sizes == [3] * (STEPS + 3)


def test_a_unet_is_cached_across_the_end_of_guidance():
    made = task(str(MODEL_DIR), steps=STEPS, guidance=5.0, guidance_until=0.25, size="64x64")
    made = replace(made, dit=replace(made.dit, cache=f"taylor_lite:{SCHEDULE}"))
    pipe, engine = library(MODEL_DIR), KIND.load(made)
    apply_taylorseer_cache(pipe.unet, taylor(cache_identifiers=["conv_out"]))
    call = {"num_inference_steps": STEPS, "guidance_scale": 5.0} | without_negative_branch(pipe, 2)
    rows = [request(0, "one red circle"), request(1, "two blue stars")]
    expected = draw(pipe, rows[0], **call)
    sizes = batch_sizes(engine.pipe.unet.conv_in)
    assert distance(images(engine, made, rows)[0], expected) <= 1
    assert sizes == [4, 4, 2, 2, 2]


@slow
def test_a_controlnet_steers_the_positive_branch(checkpoint, tmp_path):
    model = checkpoint("sd")
    finetuned(tiny.controlnet("sd"), by=0.3).save_pretrained(tmp_path)
    rows = [replace(row, control=photo(index)) for index, row in enumerate(REQUESTS)]
    made = task(model, steps=4, guidance=9.0, guidance_until=0.5, controlnet=str(tmp_path), batch_size=2)
    made = replace(made, conditions=("control",))
    controlnet = diffusers.ControlNetModel.from_pretrained(tmp_path)
    pipe = diffusers.StableDiffusionControlNetPipeline.from_pretrained(model, controlnet=controlnet)
    call = SIZE | {"num_inference_steps": 4, "guidance_scale": 9.0} | without_negative_branch(pipe, 2)
    expected = [draw(pipe, row, image=row.control, **call) for row in rows]
    assert gap(images(KIND.load(made), made, rows), expected) <= 1


@slow
@pytest.mark.parametrize(
    ("name", "dit"),
    [
        ("sdxl", {"guidance": 4.0}),
        ("z_image_turbo", {"guidance": 4.0, "options": SHORT}),
        ("flux1", {"options": SHORT | {"true_cfg_scale": 4.0}}),
    ],
)
def test_img2img_counts_the_steps_that_strength_leaves(checkpoint, name, dit):
    dit = dit | {"steps": 8, "strength": 0.5}
    made = task(checkpoint(name), "img2img", guidance_until=0.5, cache="taylor_lite:warmup=1", **dit)
    engine = KIND.load(made)
    first = next(each for each in denoiser(engine.pipe).modules() if hasattr(each, "to_q"))
    sizes = []
    first.to_q.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    images(engine, made, [request(0, images=[photo(0)])])
    assert sum(sizes) == 2 + 1  # Both branches of step 0, and the positive one of step 2.


@slow
@pytest.mark.parametrize("offload", [None, "model", "sequential"])
def test_a_sweep_over_caches_weights_and_loras_equals_fresh_engines(deep, tmp_path, monkeypatch, offload):
    if DEVICE == "cpu":  # Diffusers would name it cpu:0, which accelerate takes for another device.
        real = accelerate.cpu_offload
        monkeypatch.setattr(accelerate, "cpu_offload", lambda model, _, **more: real(model, "cpu", **more))
    model = deep("flux1")
    finetuned(library(model).transformer).save_pretrained(tmp_path / "weights")
    train(library(model).transformer).save_pretrained(tmp_path / "lora")
    points = [
        {"cache": "taylor", "guidance_until": 0.5},
        {"cache": "first_block:threshold=0.9", "weights": str(tmp_path / "weights")},
        {"cache": "taylor_lite", "lora": [str(tmp_path / "lora")]},
        {},
    ]
    options = SHORT | {"true_cfg_scale": 4.0}
    placed = {"steps": 6, "options": options | {"offload": offload}}
    engine = load_as_for_a_card(task(model, **placed))
    for point in points:
        made = task(model, steps=6, options=options, **point)
        swept = images(engine, task(model, **placed, **point), REQUESTS[:1])
        assert gap(swept, images(KIND.load(made), made, REQUESTS[:1])) <= 1, point


@slow
def test_no_cache_compiles_the_blocks_again(deep, monkeypatch):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=counting))
    torch.compiler.reset()
    model = deep("qwen_image")
    engine = KIND.load(task(model, options={"compile": True}))
    compiled = []
    for cache in (None, "taylor", "first_block", "taylor_lite", None):
        images(engine, task(model, steps=5, cache=cache, options={"compile": True}))
        compiled.append(len(graphs))
    assert compiled[0] > 0 and compiled == compiled[:1] * 5
    assert engine._compiler.active


@pytest.mark.parametrize(
    ("dit", "message"),
    [
        ({"cache": "teacache"}, "names no cache. Choose from: taylor_lite, taylor, first_block"),
        ({"cache": "taylor_lite:interval=2,order=2"}, "Join parameters with colons, or add -m"),
        ({"cache": "taylor_lite:4"}, "takes interval, .* as in taylor_lite:interval=5"),
        ({"cache": "taylor_lite:order=1:order=2"}, "at most once"),
        ({"cache": "taylor_lite:interval=2.5"}, "interval must be a whole number, 1 or more"),
        ({"cache": "taylor_lite:warmup=0"}, "warmup must be"),
        ({"cache": "first_block:threshold=nan"}, "threshold must be a number, 0 or more"),
        (
            {"cache": "taylor"},
            "StableDiffusionPipeline cannot honour dit.cache=taylor. Choose from: taylor_l",
        ),
        ({"cache": "first_block", "controlnet": "a/b"}, "dit.controlnet's output twice"),
        ({"guidance_until": 0.5, "options": {"pipeline": "StableDiffusionPAGPipeline"}}, "PAG.* cannot hon"),
        ({"cache": "taylor_lite", "options": {"skip_guidance_layers": [7]}}, "third branch"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_loading(dit, message):
    with pytest.raises(SettingsError, match=message):
        KIND.check(task(str(MODEL_DIR), **dit))


@pytest.mark.parametrize(("name", "guidance"), [("sd", 1.0), ("qwen_image", None)])
def test_guidance_until_is_refused_without_a_negative_branch(load, name, guidance):
    engine, make_task = load(name, guidance=guidance)
    assert "dit.guidance_until" not in KIND.speedups(make_task())
    with pytest.raises(SettingsError, match="runs no negative branch"):
        run(engine, REQUESTS, make_task(guidance_until=0.5))


def test_speedups_are_listed_without_a_model_library():
    script = (
        "import sys; from pipelines.engines.diffusers import KIND; from pipelines.settings import *\n"
        f"task = Task(None, dit=DitSettings(model={str(MODEL_DIR)!r}, steps=50))\n"
        "print(*KIND.speedups(task), *{'torch', 'diffusers'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["dit.cache", "dit.guidance_until"]
