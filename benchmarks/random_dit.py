"""FLUX.1 pipelines with random weights: a mid-size one for CPUs, and one of schnell's real size for GPUs."""

from pathlib import Path

import diffusers
import torch
import transformers

from tests.diffusers import tiny

_MID = {
    "t5": {"d_model": 256, "d_kv": 64, "d_ff": 1024, "num_layers": 4, "num_heads": 4},
    "dit": {
        "num_layers": 2,
        "num_single_layers": 4,
        "attention_head_dim": 64,
        "num_attention_heads": 4,
        "axes_dims_rope": (8, 28, 28),
    },
    "vae": {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1},
}
_REAL = {
    "t5": {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64},
    "dit": {},
    "vae": {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2},
}
_SHALLOW = {"t5": {"num_layers": 2}, "dit": {"num_layers": 2, "num_single_layers": 4}}


def save_random_dit(folder: Path, *, real_size: bool, shallow: bool = False) -> Path:
    sizes = _REAL if real_size else _MID
    if shallow:
        sizes = {part: sizes[part] | _SHALLOW.get(part, {}) for part in sizes}
    torch.manual_seed(0)
    parts = tiny.flux1().components
    with torch.device("cuda" if real_size else "cpu"):
        t5 = transformers.T5Config(vocab_size=300, feed_forward_proj="gated-gelu", **sizes["t5"])
        parts["text_encoder_2"] = transformers.T5EncoderModel(t5)
        parts["transformer"] = diffusers.FluxTransformer2DModel(
            joint_attention_dim=t5.d_model, pooled_projection_dim=tiny.WIDTH, **sizes["dit"]
        )
        parts["vae"] = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            latent_channels=16,
            shift_factor=0.1,
            **sizes["vae"],
        )
    diffusers.FluxPipeline(**parts).to(torch.bfloat16 if real_size else torch.float32).save_pretrained(folder)
    del parts
    torch.cuda.empty_cache()
    return folder
