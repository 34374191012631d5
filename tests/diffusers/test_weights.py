"""The loading rules that the engines share."""

import pytest
import torch
import transformers

from pipelines.engines.devices import require_main_memory, weights_must_fit
from pipelines.engines.weights import compute_dtype, load_strictly
from prompt_utils.errors import SettingsError
from tests.diffusers import tiny
from tests.diffusers.support import renamed, rewrite


@pytest.fixture
def chat_model(tmp_path):
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**tiny.LANGUAGE_MODEL, head_dim=4))
    model.save_pretrained(tmp_path)
    return model


def load_chat_model(folder, **arguments):
    loader = transformers.AutoModelForCausalLM.from_pretrained
    return load_strictly(loader, str(folder), what="ar.model=tiny", stage="ar", **arguments)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.module.{name}",
        lambda name: "module." + name.replace("layers.1.", "layers.1._orig_mod._checkpoint_wrapped_module."),
    ],
)
def test_wrappers_are_removed_from_names(chat_model, tmp_path, rename):
    rewrite(tmp_path, renamed(rename))
    torch.testing.assert_close(load_chat_model(tmp_path).state_dict(), chat_model.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renamed(lambda name: f"ema.{name}"), r"missing: lm_head.weight, .* more\n  left over: ema\."),
        (lambda weights: weights | {"v_head.weight": torch.ones(1)}, "left over: v_head.weight\n.*unused_w"),
        (lambda weights: weights | {"model.norm.weight": torch.ones(3)}, "shape: model.norm.weight"),
    ],
)
def test_weights_that_do_not_match_are_named(chat_model, tmp_path, change, message):
    rewrite(tmp_path, change)
    with pytest.raises(SettingsError, match=message):
        load_chat_model(tmp_path)


def test_what_the_library_or_the_user_declares_unused_may_be_left_over(chat_model, tmp_path):
    extra = {"v_head.weight": torch.ones(1), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    rewrite(tmp_path, lambda weights: weights | extra)
    loaded = load_chat_model(tmp_path, unused=["v_head."])
    torch.testing.assert_close(loaded.state_dict(), chat_model.state_dict())


@pytest.mark.parametrize(
    ("device", "capability", "stored", "quantization", "expected"),
    [
        ("cuda", 9, torch.float32, None, torch.bfloat16),
        ("cuda", 9, None, None, torch.bfloat16),
        ("cuda", 7, torch.float32, None, torch.float32),
        ("cuda", 9, torch.float16, None, torch.float16),
        ("cuda", 9, torch.float32, {"bnb_4bit_compute_dtype": "float16"}, torch.float16),
        ("cuda", 9, torch.float16, {"bnb_4bit_compute_dtype": "float32"}, torch.float16),
        ("cpu", 0, torch.float32, None, torch.float32),
    ],
)
def test_the_default_dtype(monkeypatch, device, capability, stored, quantization, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert compute_dtype(torch.device(device), stored, quantization) == expected


@pytest.mark.parametrize("take", [lambda size: torch.empty(size, dtype=torch.uint8), require_main_memory])
def test_running_out_of_memory_gives_the_advice(take):
    with (
        pytest.raises(SettingsError, match=r"ar\.model=big does not fit in memory\. Try less\."),
        weights_must_fit("ar.model=big", "Try less."),
    ):
        take(2**60)
