"""A diffusers script that draws in batches and saves PNGs. Given a chat model, it first rewrites prompts."""

import sys
from inspect import signature
from pathlib import Path

import diffusers
import torch
from PIL import Image

from benchmarks.peers.script import read_rows, warm


def main(out: str, model: str, prompts: str, *settings: str) -> None:
    options = dict(setting.split("=", 1) for setting in settings)
    rows, device = read_rows(prompts), "cuda" if torch.cuda.is_available() else "cpu"
    edits = "image" in rows[0]
    loader = diffusers.AutoPipelineForImage2Image if edits else diffusers.AutoPipelineForText2Image
    dtype, parts = getattr(torch, options["dtype"]), {}
    if weights := options.get("weights"):
        parts[Path(weights).name] = diffusers.AutoModel.from_pretrained(weights, torch_dtype=dtype)
    pipeline = loader.from_pretrained(model, torch_dtype=dtype, **parts).to(device)
    pipeline.set_progress_bar_config(disable=True)
    for name in {"unet", "vae"} & pipeline.components.keys():
        pipeline.components[name].to(memory_format=torch.channels_last)
    if cache := options.get("cache"):
        config = diffusers.TaylorSeerCacheConfig(
            use_lite_mode=cache == "taylor_lite", taylor_factors_dtype=dtype
        )
        pipeline.transformer.enable_cache(config)
    size = dict.fromkeys({"width", "height"} & {*signature(pipeline).parameters}, int(options["side"]))
    if "rewriter" in options:
        from benchmarks.peers.chat import load_generate

        rewrite = load_generate(options["rewriter"], int(options["max_tokens"]), False)

    with warm(out, sum(len(row["seeds"]) for row in rows)) as folder:
        if "rewriter" in options:
            for row, text in zip(rows, rewrite([{"prompt": row["asking"]} for row in rows]), strict=True):
                row["prompt"] = text.strip()
        per_call = max(1, int(options["batch"]) // len(rows[0]["seeds"]))
        for start in range(0, len(rows), per_call):
            batch = rows[start : start + per_call]
            images = pipeline(
                prompt=[row["prompt"] for row in batch],
                num_images_per_prompt=len(batch[0]["seeds"]),
                generator=[torch.Generator().manual_seed(seed) for row in batch for seed in row["seeds"]],
                num_inference_steps=int(options["steps"]),
                guidance_scale=float(options["guidance"]),
                **({"image": [Image.open(row["image"]) for row in batch], "strength": 0.7} if edits else {}),
                **size,
            ).images
            for number, image in enumerate(images, start * len(batch[0]["seeds"])):
                image.save(folder / f"{number:06d}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
