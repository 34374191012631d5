"""A sweep over a trainer's checkpoints, against a diffusers script that is run once for each."""

from pathlib import Path

import diffusers
import torch

from benchmarks.images import MODELS, compare_images, documented_seed
from benchmarks.inputs import write_rows
from benchmarks.race import OURS, genbatch, parser_for, peer, race, scratch
from pipelines.demo import MODEL_DIR
from pipelines.demo.captions import TRAINING


def save_checkpoints(model: Path, folder: Path, count: int) -> list[Path]:
    """The model's denoiser on a random walk. The names sort as the steps do, which pairs the pictures."""
    name = "unet" if (model / "unet").is_dir() else "transformer"
    denoiser = diffusers.AutoModel.from_pretrained(str(model / name)).requires_grad_(False)
    torch.manual_seed(0)
    folders = [folder / f"checkpoint-{step:03}" / name for step in range(count)]
    for each in folders:
        for weight in denoiser.parameters():
            weight += 0.1 * weight.abs().mean() * torch.randn_like(weight)
        denoiser.save_pretrained(each)
    return folders


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", choices=["demo", "mid"], default="demo")
    parser.add_argument("--checkpoints", type=int, default=10)
    parser.add_argument("--prompts", type=int, default=32)
    options = parser.parse_args()
    side, steps, guidance, dtype, batches = MODELS[options.model]
    with scratch() as folder:
        model = MODEL_DIR
        if options.model != "demo":
            from benchmarks.random_dit import save_random_dit

            model = save_random_dit(folder / "model", real_size=False)
        checkpoints = save_checkpoints(model, folder / "train", options.checkpoints)
        scenes = TRAINING[:: len(TRAINING) // options.prompts][: options.prompts]
        rows = [{"prompt": scene.caption, "seeds": [documented_seed(n, 0)]} for n, scene in enumerate(scenes)]
        data = write_rows(folder / "rows.jsonl", rows)

        ours = ["-m", "modality=text2img", f"dit.model={model}", f"dit.dtype={dtype}", f"data.path={data}"]
        ours += [f"dit.weights={folder}/train/checkpoint-*/{checkpoints[0].name}", f"dit.size={side}x{side}"]
        ours += [f"dit.steps={steps}"] + [f"dit.guidance={guidance}"] * (guidance is not None)
        script = [
            model,
            data,
            f"dtype={dtype}",
            f"side={side}",
            f"steps={steps}",
            f"guidance={guidance or 0}",
        ]
        script += [f"batch={batches[-1]}"]
        contenders = {
            OURS: genbatch(*ours),
            "script": lambda out: [
                peer("draw", *script, f"weights={each}")(out / each.parent.name)[0] for each in checkpoints
            ],
        }
        race(contenders, len(rows) * len(checkpoints), compare_images, options, folder)


if __name__ == "__main__":
    main()
