"""The model's sizes, from its config.json. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prompt_utils.errors import SettingsError

# Switches that every release sets this way. Other values would need other arithmetic.
_SWITCHES = {
    "attention_bias": False,
    "cond_image_type": "vae_vit",
    "cond_token_attn_type": "joint_full",
    "hidden_act": "silu",
    "img_proj_type": "unet",
    "mlp_bias": False,
    "moe_drop_tokens": False,
    "moe_layer_num_skipped": 0,
    "norm_topk_prob": True,
    "norm_type": "rms",
    "patch_size": 1,
    "quantization_config": None,
    "rope_type": "2d",
    "tie_word_embeddings": False,
    "use_cla": False,
    "use_mixed_mlp_moe": True,
    "use_mla": False,
    "use_qk_norm": True,
    "vae_downsample_factor": [16, 16],
}


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    width: int
    shared_experts: int


@dataclass(frozen=True)
class Config:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[MoeConfig, ...]
    vocabulary: int
    rope_base: float
    eps: float
    image_head_width: int
    takes_guidance: bool  # Distilled: the scale is an input, and there is no negative pass.
    takes_next_time: bool
    vae: Mapping[str, Any]
    vision: Mapping[str, Any]
    vision_processor: Mapping[str, Any]
    aligner_depth: int

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> "Config":
        for key, supported in _SWITCHES.items():
            if raw.get(key, supported) != supported:
                raise SettingsError(
                    f"The checkpoint's config.json has {key}={raw[key]!r}, but the native engine "
                    f"computes only {key}={supported!r}. Use the omni engine."
                )

        def of_layer(key: str, layer: int) -> int:
            return int(raw[key][layer] if isinstance(raw[key], list) else raw[key])

        moe_keys = ("num_experts", "moe_topk", "moe_intermediate_size", "num_shared_expert")
        try:
            return cls(
                hidden=raw["hidden_size"],
                heads=raw["num_attention_heads"],
                kv_heads=raw["num_key_value_heads"],
                head_dim=raw.get("attention_head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
                layers=tuple(
                    MoeConfig(*(of_layer(key, layer) for key in moe_keys))
                    for layer in range(raw["num_hidden_layers"])
                ),
                vocabulary=raw["vocab_size"],
                rope_base=raw.get("rope_theta", 10000.0),
                eps=raw.get("rms_norm_eps", 1e-5),
                image_head_width=raw.get("patch_embed_hidden_dim", 1024),
                takes_guidance=raw.get("cfg_distilled", False),
                takes_next_time=raw.get("use_meanflow", False),
                vae=raw["vae"],
                vision=raw["vit"],
                vision_processor=raw["vit_processor"],
                aligner_depth=raw["vit_aligner"]["depth"],
            )
        except KeyError as error:
            raise SettingsError(
                f"The checkpoint's config.json lacks {error}. The native engine runs only HunyuanImage-3."
            ) from error
