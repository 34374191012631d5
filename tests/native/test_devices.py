"""FP8, half precision and several devices, as far as the platform under test can show them."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from pipelines.contract import Request
from pipelines.engines.native import KIND
from pipelines.hunyuan import experts
from pipelines.hunyuan.attention import Cache
from pipelines.hunyuan.config import Config
from pipelines.hunyuan.denoise import Canvas, denoise
from pipelines.hunyuan.model import Model
from pipelines.hunyuan.ops import linear
from pipelines.hunyuan.pixels import to_bytes, to_image
from pipelines.hunyuan.prompt import Prompt, prefill
from pipelines.hunyuan.relay import relay
from pipelines.hunyuan.slots import Slots
from pipelines.hunyuan.vae import VaeDecoder, VaeEncoder
from pipelines.hunyuan.weights import SafetensorsFolder, Weights
from prompt_utils.errors import SettingsError
from tests.native.parity import (
    CASES,
    CHECKPOINT,
    INDEX,
    levels_apart,
    open_image,
    request_of,
    task,
    task_of,
    tensors,
)

CPU = torch.device("cpu")


def on_three_devices(job):
    """A CPU plays them where there are fewer."""
    return job if torch.accelerator.device_count() >= 3 else replace(job, platform="cpu")


@pytest.mark.usefixtures("reference_numbers")
def test_layers_spread_over_devices_give_the_same_results():
    case = CASES["t2i_think_recaption_auto"]
    job = on_three_devices(task_of(case, devices=[0, 1, 2]))
    job.dit.batch_size = 1
    engine = KIND.load(job)
    assert [len(stage) for stage in engine.model.decoder.stages] == [1, 1, 1]
    request = request_of(case)
    other = replace(request, key=(99, 0), overrides=replace(request.overrides, size=(128, 384), steps=2))
    results = {result.key: result for result in engine.stream([request, other], job)}
    assert results[request.key].reply == results[other.key].reply == case["text_stage"]["generated_text"]
    assert levels_apart(results[request.key].image, open_image(case["image_stage"]["png"])) <= 1


def test_more_devices_than_layers_are_refused():
    with pytest.raises(SettingsError, match="3 layers"):
        KIND.load(replace(task("text2text", ar={}, devices=[0, 1, 2, 3]), platform="cpu"))


def test_the_relay_keeps_every_device_busy_and_queues_copies_before_work():
    events, stages = [], 3

    class Parcel:
        def to(self, device):
            events.append(("copy", device))
            return self

    def lane(name, steps):
        for stage in list(range(stages)) * steps:
            events.append(("work", stage))
            yield Parcel()
        return name

    lanes = (lane(name, steps) for name, steps in enumerate([2, 0, 3, 1, 2, 2, 2]))
    assert sorted(relay(lanes, range(stages))) == list(range(7))
    rounds = "".join(str(device) if kind == "work" else " " for kind, device in events).split()
    assert all(len(set(devices)) == len(devices) for devices in rounds)
    assert [len(devices) for devices in rounds[:11]] == [1, 2] + [3] * 9


@pytest.mark.parametrize("fp8", [False, True])
def test_on_cards_a_step_never_waits_and_every_tensor_is_where_it_is_used(fp8, monkeypatch):
    """Fake tensors take the CUDA paths. They check devices and the kernels' layouts, and have no values."""
    monkeypatch.setattr(FakeTensor, "is_cuda", True)
    monkeypatch.setattr(experts, "_is_hopper", lambda device: True)
    monkeypatch.setattr("torch.nn.attention.bias.causal_lower_right", lambda *_: None)  # It cannot be fake.
    config = Config.parse(
        json.loads((CHECKPOINT / "config.json").read_bytes()) | {"moe_intermediate_size": 48}
    )
    devices = [torch.device("meta", index) for index in range(3)]
    with FakeTensorMode(), torch.inference_mode():
        model = Model(lambda _, shape, __: torch.empty(shape), config, devices, torch.bfloat16, fp8)
        (opening,), _ = prefill(model.decoder, [Prompt((1, 2))], [Cache()])
        (prompt,), _ = prefill(model.decoder, [Prompt((1, 2, 3, 4))], [opening])
        slots = Slots(model.decoder, opening)
        slots.add(prompt)
        assert model.decoder.logits(slots.step([5])).shape == (1, config.vocabulary)
        prefix = slots.cache(0)
        canvas = Canvas(model.image_head, [prefix] * 2, torch.empty(8, 4, 6, device=devices[0]), 2, 2.5, 3.0)
        list(relay([denoise(model.decoder, [canvas])], devices))
    assert [stage[0].experts.up.weight.device for stage in model.decoder.stages] == devices
    assert (canvas.latents.device, canvas.latents.dtype) == (devices[0], torch.float32)


def test_the_portable_expert_products_equal_pytorch_s_kernels():
    torch.manual_seed(0)
    weights = Weights(lambda _, shape, __: torch.randn(shape) * torch.rand(shape[0], 1), CPU, torch.float32)
    plain = experts.Projection(weights, "up", experts=3, inputs=32, outputs=16)
    x, order, ends = (
        torch.randn(4, 32),
        torch.tensor([0, 2, 3, 0, 1]),
        torch.tensor([3, 3, 5], dtype=torch.int32),
    )
    grouped = torch.nn.functional.grouped_mm(x[order], plain.weight.mT, offs=ends)
    torch.testing.assert_close(plain(x, ends, order), grouped)

    coarse = experts.Fp8Projection(plain, compiled=False)
    rows, scales = experts.quantize(x[order])
    one = torch.ones(())  # In torch 2.11, the CPU's kernel takes only one scale for each side.
    scaled = [
        torch._scaled_mm(rows[span], coarse.weight[i].T, one, one, out_dtype=x.dtype)
        * scales[span, None]
        * coarse.scales[i]
        for i, span in ((0, slice(0, 3)), (2, slice(3, 5)))
    ]
    torch.testing.assert_close(coarse(x, ends, order), torch.cat(scaled))
    assert coarse.weight.nbytes == plain.weight.numel()


def test_a_widened_product_is_the_half_precision_one():
    torch.manual_seed(0)
    x, weight = torch.randn(3, 512).bfloat16(), torch.randn(2500, 512).bfloat16()
    torch.testing.assert_close(linear(x, weight), torch.nn.functional.linear(x, weight))


@torch.inference_mode()
def first_velocity(engine):
    model, stage = engine.model, CASES["t2i_square"]["image_stage"]
    prefixes, _ = prefill(
        model.decoder, [Prompt(tuple(stage["input_ids"][: stage["timestep_position"]]))], [Cache()]
    )
    noise = tensors()["t2i_square.image.noise"]
    canvas = Canvas(model.image_head, prefixes, noise.to(model.device), 1, 1.0, 3.0)
    list(relay([denoise(model.decoder, [canvas])], model.decoder.devices))
    return noise - canvas.latents.cpu()


@pytest.mark.parametrize(
    ("dtype", "quantization", "least", "most"),
    [
        (None, None, 0.002, 0.05),
        ("float16", None, 0.0002, 0.02),
        ("float32", "fp8", 0.005, 0.08),
        ("bfloat16", "fp8", 0.005, 0.08),
        ("float16", "fp8", 0.005, 0.08),
    ],
)
def test_lower_precision_stays_close_to_the_reference(dtype, quantization, least, most):
    job = task("text2text", ar={"max_tokens": 3, "temperature": 0}, dtype=dtype, quantization=quantization)
    engine, expected = KIND.load(job), tensors()["t2i_square.image.velocity0_positive"]
    assert least < (first_velocity(engine) - expected).norm() / expected.norm() < most
    (result,) = engine.stream([Request((0, 0), 0, "A fox.")], job)
    assert result.output_tokens == 3


@pytest.mark.parametrize(("dtype", "most"), [("bfloat16", 0.05), ("float16", 0.02)])
def test_half_precision_products_that_are_not_widened_stay_close_too(dtype, most, gpu_routes):
    engine = KIND.load(task("text2img", dit={}, dtype=dtype))
    expected = tensors()["t2i_square.image.velocity0_positive"]
    assert (first_velocity(engine) - expected).norm() / expected.norm() < most


@pytest.mark.slow
@torch.inference_mode()
def test_the_vae_in_a_gpu_s_float16_stays_close_to_the_reference(engine):
    model, case = engine.model, CASES["t2i_square"]
    weights = Weights(SafetensorsFolder(CHECKPOINT), model.device, torch.float16) / "vae"
    latents = tensors()["t2i_square.image.final_latents"].to(model.device)
    image = to_image(VaeDecoder(weights / "decoder", model.config.vae)(latents))
    assert levels_apart(image, open_image(case["image_stage"]["png"])) <= 3
    pixels = to_bytes(open_image(INDEX["preprocessed"]["input_a"]["vae_png"])).to(model.device) / 127.5 - 1
    mean, _ = VaeEncoder(weights / "encoder", model.config.vae)(pixels)
    torch.testing.assert_close(mean.cpu(), tensors()["input_a.vae_mean"], atol=0.03, rtol=0)


def test_sides_that_the_grouped_kernels_refuse_go_expert_by_expert(gpu_routes, monkeypatch):
    monkeypatch.setattr(experts, "_is_hopper", lambda device: True)
    weights = Weights(lambda _, shape, __: torch.ones(shape), CPU, torch.bfloat16)
    plain = experts.Projection(weights, "up", experts=2, inputs=12, outputs=16)
    x, ends = torch.ones(3, 12).bfloat16(), torch.tensor([1, 3], dtype=torch.int32)
    for projection in (plain, experts.Fp8Projection(plain, compiled=False)):
        torch.testing.assert_close(projection(x, ends), torch.full((3, 16), 12).bfloat16())


@pytest.mark.slow
def test_what_is_compiled_is_one_graph_and_gives_the_same_results(monkeypatch):
    """Generating and building the kernels is PyTorch's part, and would take a minute."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    plain, compiled = (
        first_velocity(KIND.load(task("text2img", dit={}, quantization="fp8", options={"compile": choice})))
        for choice in (False, True)
    )
    torch.testing.assert_close(compiled, plain)
