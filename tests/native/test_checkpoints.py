"""A second checkpoint, sharded and with other sizes and ids, and the checkpoints that are refused."""

import json
from dataclasses import replace

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

from benchmarks.hunyuan_gpu import random_tensor
from pipelines.contract import Overrides, Request
from pipelines.engines import omni
from pipelines.engines.native import KIND
from pipelines.engines.native.engine import NativeEngine
from pipelines.hunyuan.pixels import to_image
from prompt_utils.errors import SettingsError
from prompt_utils.hunyuan import Template, Vocabulary
from tests.native.parity import CHECKPOINT, levels_apart, open_image, task, variant
from tests.native.plain import Plain
from tests.native.support import SMALL, by_key, foxes


def other_config():
    config = json.loads((CHECKPOINT / "config.json").read_bytes())
    config["vae"] |= {"block_out_channels": [32, 32, 64, 64, 32], "latent_channels": 4, "layers_per_block": 2}
    config["vae"]["scaling_factor"] = 0.8
    config["vit"] |= {"hidden_size": 24, "num_hidden_layers": 1, "num_patches": 9, "patch_size": 8}
    config["vit_processor"] |= {"max_num_patches": 20, "patch_size": 8}
    return config | {
        **{"hidden_size": 64, "num_hidden_layers": 2, "patch_embed_hidden_dim": 64, "image_base_size": 128},
        **{"num_attention_heads": 4, "num_key_value_heads": 1, "attention_head_dim": 24, "rope_theta": 500.0},
        **{
            "num_experts": 5,
            "moe_topk": [1, 4],
            "moe_intermediate_size": [16, 28],
            "num_shared_expert": [2, 1],
        },
        **{"vocab_size": 2415, "rms_norm_eps": 1e-2},
    }


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder, config, weights = tmp_path_factory.mktemp("other"), other_config(), {}
    tokenizer = json.loads(
        (CHECKPOINT / "tokenizer.json").read_text().replace("img_size_256", "img_size_128")
    )
    special = tokenizer["added_tokens"]
    tokenizer["added_tokens"] = [
        new | {"id": old["id"]} for old, new in zip(special, special[::-1], strict=True)
    ]
    generation = {
        "sequence_template": "instruct",
        "diff_infer_steps": 2,
        "diff_guidance_scale": 3,
        "flow_shift": 2,
    }
    for name, content in {"config": config, "tokenizer": tokenizer, "generation_config": generation}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))

    def made_up(name, shape, device):
        return weights.setdefault(name, random_tensor(name, shape, device).bfloat16())

    model = NativeEngine(task("text2img", dit={}, model=str(folder)), made_up).model
    assert model.image_head and model.vae_encoder and model.vae_decoder and model.vision
    save_torch_state_dict(dict(weights), folder, max_shard_size="1MB")
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 5
    save_file({"lm_head.weight": torch.zeros(1)}, folder / "stale.safetensors")
    return folder, KIND.load(task("text2text", ar={}, model=str(folder))), Plain(config, weights)


def test_it_writes_what_plain_arithmetic_does(other):
    folder, engine, plain = other
    job = task(
        "text2text", ar={"max_tokens": 6}, model=str(folder)
    )  # Greedy: this one does not ask to sample.
    template = Template(folder, job.preset, job.system_prompt)
    assert template.vocabulary["<think>"] != Template(CHECKPOINT, job.preset, "").vocabulary["<think>"]
    ids = list(template.text_prompt("A fox.").ids)
    for _ in range(6):
        ids.append(plain.next_token(ids))
    (result,) = engine.stream([Request((0, 0), 0, "A fox.")], job)
    assert result.reply == template.vocabulary.decode(ids[-6:])


def test_it_draws_what_plain_arithmetic_does_with_its_own_defaults(other):
    folder, engine, plain = other
    job = task("text2img", dit={"size": "160x96"}, model=str(folder))
    template = Template(folder, job.preset, job.system_prompt)
    tokens = template.conversation("A fox.") + template.image_ending(12)
    latents = torch.randn(1, 4, 6, 10, generator=torch.Generator().manual_seed(7)).bfloat16().float()
    for sigma, following in ((1, 2 / 3), (2 / 3, 0)):
        positive, negative = (
            plain.velocity(ids, latents, 1000 * sigma) for ids in (tokens.ids, tokens.negative_ids)
        )
        latents += (following - sigma) * (negative + 3 * (positive - negative))
    (result,) = engine.stream([Request((0, 0), 7, "A fox.")], job)
    assert levels_apart(result.image, to_image(plain.decode(latents))) <= 1


def test_it_encodes_what_plain_arithmetic_does(other):
    _, engine, plain = other
    pixels = torch.rand(3, 32, 48, generator=torch.Generator().manual_seed(0)) * 2 - 1
    torch.testing.assert_close(
        engine.model.vae_encoder(pixels).flatten(0, 1), plain.encode(pixels), atol=1e-4, rtol=0
    )


def test_it_edits_and_gives_the_input_s_shape_back(other):
    folder, engine, _ = other
    job = task("img2img", "recaption", ar={"max_tokens": 3}, dit={}, model=str(folder))
    job = replace(job, dit=replace(job.dit, options={"align_to_input": True}))
    image = open_image("images/input_a.png").resize((170, 100))
    (result,) = engine.stream([Request((0, 0), 1, "Snow.", [image], overrides=Overrides((160, 96)))], job)
    assert (result.error, result.image.size) == (None, (167, 98))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_mla": True}, "use_mla=True.*omni engine"),
        ({"moe_intermediate_size": 48}, "of another shape: model.layers.0.mlp.experts.0.down_proj"),
        ({"num_experts": 9}, "missing: model.layers.0.mlp.experts.8"),
        ({"num_hidden_layers": 2}, "left over: model.layers.2"),
        ({"vit_aligner": {}}, "lacks 'depth'"),
    ],
)
def test_a_config_that_it_cannot_follow_is_refused(config, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        KIND.load(task("text2text", ar={}, model=str(variant(tmp_path, config))))


@pytest.mark.parametrize("damage", ["missing", "cut", "quantized"])
def test_damaged_weights_are_refused(damage, tmp_path):
    file = variant(tmp_path) / "model.safetensors"
    content, weights = file.read_bytes(), load_file(file)
    file.unlink()
    if damage == "cut":
        file.write_bytes(content[: len(content) // 2])
    elif damage == "quantized":
        save_file({name: tensor.to(torch.float8_e4m3fn) for name, tensor in weights.items()}, file)
    with pytest.raises(
        SettingsError, match={"missing": "missing: final_layer", "cut": "cannot be read"}.get(damage, damage)
    ):
        KIND.load(task("text2text", ar={}, model=str(tmp_path)))


def saved_with(folder, change):
    """The parity checkpoint, with the weights that `change` returns."""
    file = variant(folder) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in change(load_file(file)).items()}
    file.unlink()
    save_file(weights, file)
    return str(folder)


EXPERT = "model.layers.1.mlp.experts.3.down_proj.weight"
LORA = "model.layers.0.self_attn.o_proj.lora_A.weight"


@pytest.mark.parametrize("kind", [KIND, omni.KIND], ids=["native", "omni"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {name: weights[name] for name in weights.keys() - {EXPERT}}, f"missing: {EXPERT}"),
        (lambda weights: weights | {LORA: torch.ones(1)}, f"left over: {LORA}"),
        (lambda weights: weights | {f"module.{EXPERT}": torch.ones(1)}, f"{EXPERT} is in both"),
    ],
    ids=["missing", "left over", "twice"],
)
def test_weights_that_are_missing_or_left_over_stop_either_engine(kind, change, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        kind.load(task("text2text", ar={}, model=saved_with(tmp_path, change)))


def test_wrappers_the_released_vision_head_and_weights_declared_unused_change_nothing(engine, tmp_path):
    def trained(weights):
        weights |= {"value_head.weight": torch.ones(1), "vision_model.head.probe": torch.ones(1)}
        return {f"module._orig_mod.{name}": tensor for name, tensor in weights.items()}

    options = {"unused_weights": ["value_head."]}
    job = task("text2text", ar={"max_tokens": 4}, model=saved_with(tmp_path, trained), options=options)
    KIND.check(job)
    assert list(KIND.load(job).stream(foxes(1), job)) == list(engine.stream(foxes(1), job))


def test_a_picture_that_holds_nan_fails_alone(engine, tmp_path, latents_as_pixels):
    def spoiled(weights):
        weights["model.wte.weight"][Vocabulary(CHECKPOINT / "tokenizer.json").encode("~")] = torch.nan
        return weights

    job, requests = task("text2img", dit=SMALL, model=saved_with(tmp_path, spoiled)), foxes(2)
    requests[0].prompt = "~"
    failed, drawn = by_key(KIND.load(job).stream(requests, job))
    assert failed.error.startswith("image overflowed") and not failed.image
    assert levels_apart(drawn.image, next(engine.stream(requests[1:], job)).image) <= 1


@pytest.mark.parametrize("part", ["model.layers.2", "vae.decoder", "vision_model"])
def test_any_part_that_does_not_fit_stops_the_job_with_advice(part):
    def source(name, shape, device):
        return torch.empty(2**50) if name.startswith(part) else random_tensor(name, shape, device)

    job = task("img2img", dit=SMALL)
    with pytest.raises(SettingsError, match=r"does not fit in memory.*dit\.quantization=fp8"):
        list(NativeEngine(job, source).stream(foxes(1), job))


def test_a_checkpoint_saved_in_float32_runs_in_bfloat16_on_an_accelerator(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.engines.native.engine.find_devices", lambda *_: [torch.device("meta")])
    folder = variant(tmp_path, {"dtype": "float32", "torch_dtype": "float32"})
    job = replace(task("text2text", ar={}, model=str(folder), dtype=None), platform="cuda")
    assert KIND.load(job).model.decoder.embedding.dtype == torch.bfloat16


def test_weights_beyond_main_memory_are_refused_before_any_is_read(tmp_path):
    job = task("text2text", ar={}, model=str(variant(tmp_path, {"vocab_size": 2**40})))
    with pytest.raises(SettingsError, match=r"does not fit in memory.*ar\.dtype=bfloat16"):
        NativeEngine(job, lambda *_: pytest.fail("It read a weight."))


def test_the_system_prompt_is_read_without_running_the_checkpoint_s_code(engine, tmp_path):
    job = task("text2text", ar={"max_tokens": 4}, model=str(variant(tmp_path)), system_prompt=None)
    (tmp_path / "system_prompt.py").write_text("raise SystemExit\nunified_system_prompt_en = 'Be terse.'")
    request = Request((0, 0), 0, "A fox.")
    given = replace(job, system_prompt="Be terse.")
    assert list(KIND.load(job).stream([request], job)) == list(engine.stream([request], given))
