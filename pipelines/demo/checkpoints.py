"""Trains a new denoiser for the demo model, briefly, and saves checkpoints as diffusers' trainers do."""

import argparse
import random
from pathlib import Path

import torch
from diffusers import StableDiffusionPipeline

from pipelines.demo import MODEL_DIR
from pipelines.demo.train import train_unet


def train_with_checkpoints(folder: Path, steps: int, every: int) -> None:
    """The text encoder and the autoencoder stay the bundled ones, so the checkpoints fit `model=demo`."""
    torch.manual_seed(0)
    pipe = StableDiffusionPipeline.from_pretrained(MODEL_DIR)
    pipe.unet = type(pipe.unet).from_config(pipe.unet.config)

    def save(step: int) -> None:
        if step % every == 0 or step == steps:
            pipe.unet.save_pretrained(folder / f"checkpoint-{step}" / "unet")

    train_unet(pipe, steps, random.Random(0), after_step=save)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets checkpoint-N/unet")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.every) < 1:
        parser.error("--steps and --every must be 1 or more.")
    if any(arguments.output.glob("checkpoint-*")):
        parser.error(f"{arguments.output} already holds checkpoints. Name another folder.")
    torch.set_num_threads(1)
    train_with_checkpoints(arguments.output, arguments.steps, arguments.every)


if __name__ == "__main__":
    main()
