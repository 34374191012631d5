"""What is checked and decided before a chat model writes anything."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

from pipelines.engines import engine_kind
from pipelines.engines.transformers import KIND, loading
from prompt_utils.errors import SettingsError
from tests.ar import tiny
from tests.ar.tiny import prefixed, resaved, with_value_head

UP = "model.layers.1.mlp.up_proj.weight"


FAULTS = [
    (lambda weights: {name: weights[name] for name in weights.keys() - {UP}}, f"missing: {UP}"),
    (lambda weights: weights | {UP: weights[UP][:8]}, f"of another shape: {UP}"),
    (with_value_head, "left over: v_head.summary.weight"),
]


def texts(folder, modality="text2text", **ar):
    task = tiny.task(folder, modality, **ar)
    requests = tiny.requests(3) if modality == "text2text" else tiny.picture_requests()[:2]
    return [result.reply for result in tiny.run(KIND.load(task), task, requests)]


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_trainers_prefix_is_removed(chat_model, tmp_path, prefix):
    assert texts(resaved(chat_model, tmp_path / "model", prefixed(prefix))) == texts(chat_model)


def test_a_trainers_prefix_is_removed_before_the_librarys_own_renaming(tmp_path):
    plain = tiny.vision_model(tmp_path / "plain", "llava")
    wrapped = resaved(plain, tmp_path / "wrapped", prefixed("module."))
    assert texts(wrapped, "img2text") == texts(plain, "img2text")


@pytest.mark.parametrize("name", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize(("change", "named"), FAULTS)
def test_weights_that_do_not_match_stop_the_job_by_name(chat_model, tmp_path, name, change, named):
    with pytest.raises(SettingsError, match=named):
        engine_kind(name).load(tiny.task(resaved(chat_model, tmp_path / "model", change)))


def test_weights_that_the_library_or_the_user_declares_unused_are_skipped(chat_model, tmp_path):
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    folder = resaved(chat_model, tmp_path / "model", lambda weights: with_value_head(weights) | old)
    assert texts(folder, options={"unused_weights": ["v_head"]}) == texts(chat_model)


def test_no_kernels_are_fetched_from_the_hub_unasked(chat_model):
    assert not KIND.load(tiny.task(chat_model)).model.use_kernels


@pytest.fixture
def pretend_card(monkeypatch):
    """Loads on the CPU whatever was meant for a card, and returns the task for a folder."""
    load = loading.load_model
    monkeypatch.setattr(loading, "find_devices", lambda *_: [torch.device("cuda")])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(loading, "load_model", lambda *args, device_map, **kwargs: load(*args, **kwargs))
    return lambda folder, **ar: replace(tiny.task(folder, **{"dtype": None} | ar), platform="cuda")


@pytest.mark.parametrize(
    ("stored", "declared", "typed", "expected"),
    [
        (torch.float32, True, None, torch.bfloat16),
        (torch.float32, True, "float32", torch.float32),
        (torch.float16, True, None, torch.float16),
        (torch.float16, False, None, torch.float16),
    ],
)
def test_a_card_computes_in_the_makers_dtype(pretend_card, tmp_path, stored, declared, typed, expected):
    folder = tiny.text_model(tmp_path, stored=stored)
    if not declared:
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": None}))
    assert KIND.load(pretend_card(folder, dtype=typed)).model.dtype == expected


def test_nf4_layers_compute_in_the_models_dtype_and_not_in_their_default(chat_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = shutil.copytree(chat_model, tmp_path / "nf4")
    transformers.AutoModelForCausalLM.from_pretrained(
        chat_model, quantization_config=nf4, device_map=tiny.DEVICE, use_kernels=False
    ).save_pretrained(folder)
    assert '"bnb_4bit_compute_dtype": "float32"' in (folder / "config.json").read_text()
    task = tiny.task(str(folder), dtype=None)
    engine = KIND.load(task)
    assert all(result.text for result in tiny.run(engine, task, tiny.requests(2)))
    assert engine.model.model.layers[0].mlp.up_proj.compute_dtype == torch.bfloat16


def test_a_full_card_gives_advice(pretend_card, chat_model, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", run_out)
    with pytest.raises(SettingsError, match=r"does not fit in memory.*ar\.devices=\[0,1\]"):
        KIND.load(pretend_card(chat_model))


def test_weights_larger_than_main_memory_give_advice_before_they_are_read(chat_model, monkeypatch):
    stored = (Path(chat_model) / "model.safetensors").stat().st_size
    real = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: real._replace(total=stored * 1.5))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    with pytest.raises(SettingsError, match=r"does not fit in memory\. Set ar\.dtype=bfloat16"):
        KIND.load(replace(tiny.task(chat_model), platform="cpu"))
    KIND.load(replace(tiny.task(chat_model, dtype="bfloat16"), platform="cpu"))


@pytest.mark.parametrize("name", ["transformers", "vllm"])
@pytest.mark.parametrize(
    ("generation", "ar", "advice"),
    [
        ({"temperature": 0.7}, {}, "ar.temperature=0.7,"),
        ({"do_sample": True}, {"temperature": 0.0}, "ar.temperature=0.7,"),
        ({"do_sample": True, "temperature": 1e-6}, {}, "ar.temperature=0.7,"),
        ({"do_sample": True, "top_k": 1, "top_p": 0.001}, {"temperature": 1.0}, "ar.top_k=50 ar.top_p=0.9"),
        ({"do_sample": True}, {"choices": ["Yes", "No"]}, "ar.choices draws nothing"),
        ({"do_sample": True}, {}, None),
        ({}, {"temperature": 0.5}, None),
        ({}, {"top_p": 0.9}, None),
    ],
)
def test_samples_that_would_all_be_equal_are_refused_without_weights(
    chat_model, tmp_path, name, generation, ar, advice
):
    folder = shutil.copytree(chat_model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    task, request = replace(tiny.task(str(folder), **ar), needs_variety=True), tiny.requests(1)[0]
    if advice is None:
        assert request.prompt in engine_kind(name).preview(task, request)
        return
    with pytest.raises(SettingsError, match=advice):
        engine_kind(name).preview(task, request)
    with pytest.raises(SettingsError, match=advice):
        KIND.load(task)
