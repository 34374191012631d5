"""Measures the demo model on held-out captions: `python -m pipelines.demo.measure`."""

import argparse
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import StableDiffusionPipeline
from PIL import Image, ImageDraw, ImageFont

from pipelines.demo import MODEL_DIR, demo_data
from pipelines.demo.captions import HELD_OUT
from pipelines.demo.check import mistakes


def sample(pipe: StableDiffusionPipeline, prompts: Sequence[str], **options: Any) -> list[Image.Image]:
    """One picture per prompt, seeded by its position."""
    images = []
    for start in range(0, len(prompts), 32):
        batch = list(prompts[start : start + 32])
        generators = [torch.Generator().manual_seed(start + row) for row in range(len(batch))]
        images += pipe(batch, generator=generators, **options).images
    return images


def captioned_grid(prompts: Sequence[str], images: Sequence[Image.Image], columns: int = 6) -> Image.Image:
    side, gap, caption_height = 128, 14, 36
    across, down = side + gap, side + caption_height + gap
    grid = Image.new("RGB", (columns * across + gap, -(-len(images) // columns) * down + gap), "white")
    pen, font = ImageDraw.Draw(grid), ImageFont.load_default(12)
    for index, (prompt, image) in enumerate(zip(prompts, images, strict=True)):
        x, y = gap + index % columns * across, gap + index // columns * down
        grid.paste(image.resize((side, side), Image.Resampling.BICUBIC), (x, y))
        lines = re.sub(r" (?=\w+ the \w+$)", "\n", prompt)  # The place goes on the second line.
        pen.text((x + side / 2, y + side + 6), lines, "#24292f", font, anchor="ma", align="center")
    return grid


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the demo model on held-out captions.")
    parser.add_argument("--model", type=Path, default=MODEL_DIR)
    parser.add_argument("--steps", type=int, nargs="+", default=[10])
    parser.add_argument("--guidance", type=float, nargs="+", default=[2.0])
    parser.add_argument("--samples", type=int, default=4, help="pictures per caption")
    parser.add_argument("--grid", type=Path, help="also save the demo prompts' pictures to this file")
    arguments = parser.parse_args()
    pipe = StableDiffusionPipeline.from_pretrained(arguments.model)
    pipe.set_progress_bar_config(disable=True)
    prompts = [scene.caption for scene in HELD_OUT] * arguments.samples
    for steps, guidance in itertools.product(arguments.steps, arguments.guidance):
        images = sample(pipe, prompts, num_inference_steps=steps, guidance_scale=guidance)
        wrong = list(map(mistakes, prompts, images))
        faults = dict(Counter(itertools.chain(*wrong)))
        print(f"steps={steps} guidance={guidance}: {wrong.count([])} of {len(wrong)} right {faults or ''}")
    if arguments.grid:
        prompts = [json.loads(line)["prompt"] for line in demo_data("text2img").read_text().splitlines()]
        options = {"num_inference_steps": arguments.steps[0], "guidance_scale": arguments.guidance[0]}
        captioned_grid(prompts, sample(pipe, prompts, **options)).save(arguments.grid, optimize=True)


if __name__ == "__main__":
    main()
