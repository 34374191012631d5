"""Trains the demo model from nothing, on one CPU thread: `python -m pipelines.demo.train`."""

import argparse
import functools
import random
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import StableDiffusionPipeline
from torch.nn import functional

from pipelines.demo import MODEL_DIR
from pipelines.demo.architecture import MAX_TOKENS, TEXT_WIDTH, untrained_pipeline
from pipelines.demo.captions import CHOICES, HELD_OUT, PLURALS, TRAINING, WORDS, Scene, running_scenes
from pipelines.demo.optimise import fit
from pipelines.demo.shapes import draw

FILLER = "[UNK]"
LATENT_NOISE = 0.15


def wording(scene: Scene, rng: random.Random) -> list[str]:
    """Words that ask for `scene` or a part of it, in any order, amid any amount of filler."""
    keep = rng.choices((1.0, 0.6, 0.0), (0.7, 0.2, 0.1))[0]
    singular = scene.count == "one"
    noun = str(scene.shape) if singular else PLURALS[str(scene.shape)]
    meanings = [Scene(colour=scene.colour), Scene(place=scene.place)]
    if not singular or rng.random() < 0.5:
        meanings.append(Scene(count=scene.count))
    words = [noun, *(rng.choice([word for word in WORDS if WORDS[word] == meaning]) for meaning in meanings)]
    words = [word for word in words if rng.random() < keep]
    words += [FILLER] * rng.randint(0, rng.choices((6, 20, MAX_TOKENS - 6), (0.7, 0.2, 0.1))[0])
    rng.shuffle(words)
    return words


def encode_text(pipe: StableDiffusionPipeline, texts: list[list[str]]) -> torch.Tensor:
    tokens = pipe.tokenizer([" ".join(words) for words in texts], padding="max_length", truncation=True)
    return pipe.text_encoder(torch.tensor(tokens.input_ids)).last_hidden_state


def pictures(pipe: StableDiffusionPipeline, scenes: list[Scene], rng: random.Random) -> torch.Tensor:
    pixels = pipe.image_processor.preprocess([draw(scene, rng) for scene in scenes])
    return pixels.contiguous(memory_format=torch.channels_last)


def train_text_encoder(pipe: StableDiffusionPipeline, steps: int, rng: random.Random) -> None:
    """Teach each position to output a fixed code for the scene that has been asked for so far."""
    values = [(field, value) for field, choices in enumerate(CHOICES) for value in (None, *choices)]
    basis = torch.nn.init.orthogonal_(torch.empty(len(values), TEXT_WIDTH))

    @functools.cache
    def code(scene: Scene) -> torch.Tensor:
        rows = [values.index(pair) for pair in enumerate(scene)]
        return functional.layer_norm(basis[rows].sum(0), (TEXT_WIDTH,))

    def batch_loss() -> torch.Tensor:
        texts: list[list[str]] = []
        targets = []
        while len(texts) < 32:
            words = wording(rng.choice(TRAINING), rng)
            if rng.random() < 0.3:  # Later mentions, which must not override the first.
                words += wording(rng.choice(TRAINING), rng)
            scenes = running_scenes(words[: MAX_TOKENS - 2])
            if scenes[-1] not in HELD_OUT:
                texts.append(words)
                scenes += scenes[-1:] * (MAX_TOKENS - len(scenes))
                targets.append(torch.stack([code(scene) for scene in scenes]))
        return functional.mse_loss(encode_text(pipe, texts), torch.stack(targets))

    fit(pipe.text_encoder, batch_loss, steps, peak_rate=4e-3)


def train_vae(pipe: StableDiffusionPipeline, steps: int, rng: random.Random) -> None:
    """Decoding from noisy latents teaches the decoder to tidy up the denoiser's small errors."""
    vae = pipe.vae.to(memory_format=torch.channels_last)

    def batch_loss() -> torch.Tensor:
        pixels = pictures(pipe, rng.choices(TRAINING, k=8), rng)
        latents = vae.encode(pixels).latents
        decoded = vae.decode(latents + LATENT_NOISE * torch.randn_like(latents)).sample
        error = functional.mse_loss(decoded, pixels) + 0.25 * functional.l1_loss(decoded, pixels)
        return error + 0.002 * latents.square().mean()

    fit(vae, batch_loss, steps, peak_rate=3e-3)
    with torch.no_grad():
        latents = vae.encode(pictures(pipe, list(TRAINING), rng)).latents
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 3))
    vae.to(memory_format=torch.contiguous_format)


def train_unet(
    pipe: StableDiffusionPipeline,
    steps: int,
    rng: random.Random,
    after_step: Callable[[int], None] | None = None,
) -> None:
    """Ordinary v-prediction. `wording` sometimes asks for nothing, which makes guidance possible."""
    pool: list[tuple[Scene, torch.Tensor]] = []
    while len(pool) < 4 * steps:  # Encoded once, and seen about a dozen times each.
        scenes = rng.choices(TRAINING, k=16)
        with torch.no_grad():
            pool += zip(scenes, pipe.vae.encode(pictures(pipe, scenes, rng)).latents, strict=True)

    def batch_loss() -> torch.Tensor:
        batch = rng.choices(pool, k=48)
        latents = torch.stack([latent for _, latent in batch]) * pipe.vae.config.scaling_factor
        with torch.no_grad():
            text = encode_text(pipe, [wording(scene, rng) for scene, _ in batch])
        noise = torch.randn_like(latents)
        # Layout and shape are settled at high noise, so most of the effort goes there.
        times = (torch.rand(len(batch)) ** 0.7 * pipe.scheduler.config.num_train_timesteps).long()
        predicted = pipe.unet(pipe.scheduler.add_noise(latents, noise, times), times, text).sample
        return functional.mse_loss(predicted, pipe.scheduler.get_velocity(latents, noise, times))

    fit(pipe.unet, batch_loss, steps, peak_rate=3e-3, after_step=after_step)


STAGES: dict[str, tuple[Callable[[StableDiffusionPipeline, int, random.Random], None], int]] = {
    "text_encoder": (train_text_encoder, 1000),
    "vae": (train_vae, 5000),
    "unet": (train_unet, 3200),
}


def train_stage(pipe: StableDiffusionPipeline, name: str, effort: float = 1.0) -> None:
    train, steps = STAGES[name]
    torch.manual_seed(0)
    train(pipe, max(1, round(steps * effort)), random.Random(name))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo model from nothing.")
    parser.add_argument("output", nargs="?", type=Path, default=MODEL_DIR, help="default: the bundled model")
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies the number of training steps")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    pipe = untrained_pipeline()
    for name in STAGES:
        train_stage(pipe, name, arguments.effort)
    pipe.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
