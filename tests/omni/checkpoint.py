"""Build a random HunyuanImage-3 checkpoint in the official layout, for vllm-omni and the native engine.

The VAE and the vision encoder are the parity checkpoint's. Token ids are the release's, which vllm-omni
hard-codes. Usage: python -m tests.omni.checkpoint FOLDER [hidden=512 layers=8 ...]
"""

import json
import sys
from dataclasses import dataclass
from itertools import chain, pairwise, product
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

PARITY = Path(__file__).parents[1] / "data/hunyuan_parity/checkpoint"
FIRST_SPECIAL_ID, ID_OFFSET, VOCABULARY = 264, 127693, 133120

CONFIG_CLASS = """from transformers import PretrainedConfig


class HunyuanImage3Config(PretrainedConfig):
    model_type = "hunyuan_image_3_moe"

    def __init__(self, rope_theta=10000.0, use_cache=True, **kwargs):
        super().__init__(**kwargs)
        self.rope_theta, self.use_cache = rope_theta, use_cache
"""
SYSTEM_PROMPTS = """unified_system_prompt_en = "Look, <think>plan</think>, <recaption>say</recaption>, draw."
t2i_system_prompt_en_think_recaption = "Plan, rewrite and draw."
t2i_system_prompt_en_vanilla = "Just draw."
"""


@dataclass(frozen=True)
class Sizes:
    hidden: int = 128
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    experts: int = 4
    top_k: int = 2
    expert_width: int = 64
    patch_width: int = 32
    base_size: int = 256  # At 128, only the even ratio buckets are whole numbers of tokens.
    ratio: int = 12  # The bucket that the model always chooses.
    distilled: int = 0
    merges: int = 0  # Whether a rewrite's last two letters, which are written apart, tokenise as one.


def build(folder: Path, sizes: Sizes) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(sizes)
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    generation = _read("generation_config.json")
    generation |= {"eos_token_id": [ids["<|endoftext|>"]], "pad_token_id": ids["<pad>"]}
    files = {
        "config.json": json.dumps(_config(sizes)),
        "generation_config.json": json.dumps(generation),
        "tokenizer.json": json.dumps(tokenizer),
        "tokenizer_config.json": json.dumps(_read("tokenizer_config.json")),
        "configuration_hunyuan_image_3.py": CONFIG_CLASS,
        "system_prompt.py": SYSTEM_PROMPTS,
    }
    for name, text in files.items():
        (folder / name).write_text(text)

    generator = torch.Generator().manual_seed(0)
    weights = {name: _random(name, shape, generator) for name, shape in _shapes(sizes).items()}
    _plant_script(weights, ids, sizes)
    weights["model.wte.weight"][ids["<img_ratio_0>"]] = torch.nan  # So the widest pictures overflow.
    borrowed = load_file(PARITY / "model.safetensors")
    weights |= {
        name: tensor for name, tensor in borrowed.items() if name.startswith(("vae.", "vision_model."))
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _read(name):
    return json.loads((PARITY / name).read_text())


def _tokenizer(sizes):
    tokenizer = _read("tokenizer.json")
    unused = range(FIRST_SPECIAL_ID, FIRST_SPECIAL_ID + ID_OFFSET)
    merges = list(product("QRST", "UVWX")) if sizes.merges else []
    names = chain(map("".join, merges), (f"unused{id}" for id in unused))
    tokenizer["model"]["vocab"] |= dict(zip(names, unused, strict=False))
    tokenizer["model"]["merges"] += merges
    special = tokenizer["added_tokens"]
    for token in special:
        token["id"] += ID_OFFSET
    size = f"<img_size_{sizes.base_size}>"
    if all(token["content"] != size for token in special):
        special.append(special[-1] | {"id": special[-1]["id"] + 1, "content": size})
    return tokenizer


def _config(sizes):
    config = _read("config.json")
    for key in (
        "bos_token_id",
        "eos_token_id",
        "im_start_id",
        "im_end_id",
        "image_token_id",
        "pad_id",
        "pad_token_id",
    ):
        config[key] += ID_OFFSET
    config["vit_aligner"]["n_embed"] = sizes.hidden
    return config | {
        "auto_map": {"AutoConfig": config["auto_map"]["AutoConfig"]},
        "vocab_size": VOCABULARY,
        "hidden_size": sizes.hidden,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.hidden // sizes.heads,
        "attention_head_dim": sizes.hidden // sizes.heads,
        "num_experts": sizes.experts,
        "intermediate_size": sizes.expert_width,
        "moe_intermediate_size": [sizes.expert_width] * sizes.layers,
        "moe_topk": [sizes.top_k] * sizes.layers,
        "num_shared_expert": [1] * sizes.layers,
        "image_base_size": sizes.base_size,
        "patch_embed_hidden_dim": sizes.patch_width,
        "patch_size": 1,
        "img_proj_type": "unet",
        "cfg_distilled": bool(sizes.distilled),
        "use_meanflow": bool(sizes.distilled),
    }


def _shapes(sizes):
    hidden, patch, head = sizes.hidden, sizes.patch_width, sizes.hidden // sizes.heads
    config = _read("config.json")
    latent = config["vae"]["latent_channels"]
    unbiased = {"model.wte": (VOCABULARY, hidden), "lm_head": (VOCABULARY, hidden), "model.ln_f": (hidden,)}
    for index in range(sizes.layers):
        layer = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.qkv_proj": (hidden + 2 * sizes.kv_heads * head, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "self_attn.query_layernorm": (head,),
            "self_attn.key_layernorm": (head,),
            "mlp.gate.wg": (sizes.experts, hidden),
        }
        for expert in ("shared_mlp", *(f"experts.{number}" for number in range(sizes.experts))):
            layer[f"mlp.{expert}.gate_and_up_proj"] = (2 * sizes.expert_width, hidden)
            layer[f"mlp.{expert}.down_proj"] = (hidden, sizes.expert_width)
        unbiased |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}

    biased = {
        "patch_embed.model.0": (patch, latent, 3, 3),
        "final_layer.model.1.0": (patch,),
        "final_layer.model.1.2": (latent, patch, 3, 3),
        "vision_aligner.layers.0": (hidden, config["vit"]["hidden_size"]),
        "vision_aligner.layers.2": (hidden, hidden),
    }
    for block, width_in, width in (
        ("patch_embed.model.1", patch, hidden),
        ("final_layer.model.0", hidden, patch),
    ):
        biased |= {
            f"{block}.in_layers.0": (width_in,),
            f"{block}.in_layers.2": (width, width_in, 3, 3),
            f"{block}.emb_layers.1": (2 * width, hidden),
            f"{block}.out_layers.0": (width,),
            f"{block}.out_layers.3": (width, width, 3, 3),
            f"{block}.skip_connection": (width, width_in, 1, 1),
        }
    distilled = ("guidance_emb", "timestep_r_emb") if sizes.distilled else ()
    for embedder in ("timestep_emb", "time_embed", "time_embed_2", *distilled):
        biased |= {f"{embedder}.mlp.0": (hidden, 256), f"{embedder}.mlp.2": (hidden, hidden)}
    weights = {f"{name}.weight": shape for name, shape in (unbiased | biased).items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()}


def _random(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        noise = 0.1 * noise + name.endswith("weight")
    elif name != "model.wte.weight":
        noise /= noise[0].numel() ** 0.5
    return noise.bfloat16()


def _plant_script(weights, ids, sizes):
    """Random weights would never close a thought. Make each group of tokens lead to the next group.

    Which letter of a group comes is left to the prompt and the seed.
    """
    scripts = [
        [["<think>"], "ABCD", "EFGH", "IJKL", ["</think>"]],
        [["<recaption>"], "MNOP", "QRST", "UVWX", ["</recaption>"]],
        [[f"<img_size_{sizes.base_size}>"], [f"<img_ratio_{sizes.ratio}>"]],
        [["</think>"], ["<answer>"]],
        [["<answer>", "Ġ", "."], "012", "345", ["<|endoftext|>"]],  # Ġ is a space.
    ]
    steps = [step for script in scripts for step in pairwise(script)]
    embedding, head = weights["model.wte.weight"], weights["lm_head.weight"]
    head[:, : len(steps)] = 0
    head *= 0.3
    for channel, (tokens, successors) in enumerate(steps):
        embedding[[ids[token] for token in tokens], channel] = 4 * sizes.hidden**0.5
        head[[ids[token] for token in successors], channel] = 48 / sizes.hidden**0.5


if __name__ == "__main__":
    settings = dict(argument.split("=") for argument in sys.argv[2:])
    build(Path(sys.argv[1]), Sizes(**{name: int(value) for name, value in settings.items()}))
