"""`dit.quantization=fp8`, on real torchao where that is installed."""

import sys

import diffusers
import pytest
import torch

from pipelines.engines.diffusers import KIND
from pipelines.engines.diffusers.loading import denoiser_of
from prompt_utils.errors import SettingsError
from tests.diffusers.support import DEVICE, distance, draw, finetuned, library, request, run, task, train

pytestmark = pytest.mark.slow
ROWS = [request(0, "a red cube"), request(1, "a big lake")]


@pytest.mark.parametrize(("name", "part"), [("qwen_image", "transformer"), ("sdxl", "unet")])
def test_pictures_equal_the_library_s_with_other_weights_and_a_lora_too(checkpoint, tmp_path, name, part):
    torchao = pytest.importorskip("torchao.quantization")
    model = checkpoint(name)
    finetuned(denoiser_of(library(model))).save_pretrained(tmp_path / "tuned")
    train(denoiser_of(library(model))).save_pretrained(tmp_path / "lora")

    def expected(folder):
        config = diffusers.TorchAoConfig(torchao.Float8WeightOnlyConfig())
        denoiser = diffusers.AutoModel.from_pretrained(
            folder, dtype=torch.float32, quantization_config=config
        )
        pipe = diffusers.DiffusionPipeline.from_pretrained(model, **{part: denoiser}).to(DEVICE)
        return [draw(pipe, row, width=64, height=32) for row in ROWS]

    def drawn(**dit):
        KIND.check(made := task(model, quantization="fp8", **dit))
        return [result.image for result in run(engine, ROWS, made)]

    engine = KIND.load(task(model, quantization="fp8"))
    layers = [each for each in denoiser_of(engine.pipe).modules() if isinstance(each, torch.nn.Linear)]
    assert {layer.weight.qdata.dtype for layer in layers} == {torch.float8_e4m3fn}
    plain = drawn()
    assert max(map(distance, plain, expected(f"{model}/{part}"))) <= 1
    assert min(map(distance, plain, drawn(lora=[str(tmp_path / "lora")]))) > 1
    assert drawn() == plain
    assert max(map(distance, drawn(weights=str(tmp_path / "tuned")), expected(f"{tmp_path}/tuned"))) <= 1
    assert drawn(steps=6, cache="taylor_lite") != drawn(steps=6)


def test_the_missing_library_is_named(checkpoint, monkeypatch):
    model = checkpoint("sdxl")
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    with pytest.raises(SettingsError, match="fp8 needs torchao"):
        KIND.load(task(model, quantization="fp8"))
