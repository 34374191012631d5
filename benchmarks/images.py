"""Images against a diffusers script that saves PNGs: one job, or a six-point sweep with recaption."""

import io
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import photo, write_rows
from benchmarks.race import OURS, Contender, genbatch, parser_for, peer, race, scratch
from benchmarks.text import TEXT_MODEL, download
from jobs.store import find_runs
from pipelines.demo import MODEL_DIR
from pipelines.demo.captions import TRAINING
from prompt_utils.dialogue import INSTRUCTIONS

# Side, steps, guidance, dtype, and the script's batch sizes.
MODELS = {
    "demo": (64, 10, 2.0, "float32", (16, 64)),
    "mid": (256, 4, None, "float32", (4, 8)),
    "gpu": (1024, 4, None, "bfloat16", (1, 8)),
}
GUIDANCES, STEPS = (1.0, 3.0, 5.0), (4, 8)
UNCACHED = "plain-"  # These peers draw other pictures than a job with a cache.


def documented_seed(row: int, sample: int) -> int:
    """As docs/run-directory.md gives it, so that a peer draws the same pictures."""
    return (row * 0x9E3779B1 + sample * 0x85EBCA6B) % 2**31


def compare_images(ours: Path, theirs: Path) -> str:
    stored = (record["image"]["bytes"] for run in find_runs(ours) for record in run.records(["image"]))
    pairs = zip(map(io.BytesIO, stored), sorted(theirs.rglob("*.png")), strict=True)
    gaps = [np.abs(np.asarray(Image.open(a), int) - np.asarray(Image.open(b), int)) for a, b in pairs]
    mean = np.mean([gap.mean() for gap in gaps])
    if theirs.name.startswith(UNCACHED):
        return f"lossy: {mean:.1f} levels apart on average, on random weights"
    if mean > 2:
        raise SystemExit(f"The images of {theirs.name} are {mean:.1f} levels from ours on average.")
    return f"pixels within {max(gap.max() for gap in gaps)} levels"


def once_per_point(*arguments: object) -> Contender:
    return lambda out: [
        peer("draw", *arguments, f"guidance={guidance}", f"steps={steps}")(out / f"{guidance}-{steps}")[0]
        for guidance, steps in itertools.product(GUIDANCES, STEPS)
    ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", choices=MODELS, default="demo")
    parser.add_argument("--work", choices=["text2img", "img2img", "sweep"], default="text2img")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--steps", type=int, help="in place of the model's usual number")
    parser.add_argument(
        "--cache", choices=["taylor_lite", "taylor"], help="dit.cache, against the script with it and without"
    )
    parser.add_argument("--short", action="store_true", help="one round of 6 prompts, on a few layers")
    options = parser.parse_args()
    if options.cache and (options.model == "demo" or options.work == "sweep"):
        parser.error("--cache needs one job on a DiT: --model mid or gpu, and no sweep")
    if options.short:
        options.rounds, options.prompts = 1, 6
    side, steps, guidance, dtype, batches = MODELS[options.model]
    steps = options.steps or steps
    samples = 4 if options.work == "text2img" else 1
    with scratch() as folder:
        model = MODEL_DIR
        if options.model != "demo":
            from benchmarks.random_dit import save_random_dit

            model = save_random_dit(folder / "model", real_size=options.model == "gpu", shallow=options.short)
        rows = []
        for index, scene in enumerate(TRAINING[:: len(TRAINING) // options.prompts][: options.prompts]):
            seeds = [documented_seed(index, sample) for sample in range(samples)]
            asking = INSTRUCTIONS["text2img", "recaption"].format(scene.caption)
            rows.append({"prompt": scene.caption, "seeds": seeds, "asking": asking})
            if options.work == "img2img":
                rows[-1]["image"] = str(folder / f"{index}.png")
                photo(index, side).save(rows[-1]["image"])
        data = write_rows(folder / "rows.jsonl", rows)

        ours = [f"dit.model={model}", f"dit.dtype={dtype}", f"data.path={data}", f"samples={samples}"]
        ours += (
            ["modality=img2img", "dit.strength=0.7"] if options.work == "img2img" else ["modality=text2img"]
        )
        ours += [f"dit.size={side}x{side}"]
        script = (model, data, f"dtype={dtype}", f"side={side}")
        if options.work == "sweep":
            rewriter, points = download(TEXT_MODEL), len(GUIDANCES) * len(STEPS)
            ours += [
                "-m",
                "bot_task=recaption",
                f"ar.model={rewriter}",
                "ar.temperature=0",
                "ar.max_tokens=48",
            ]
            ours += [
                f"dit.guidance={','.join(map(str, GUIDANCES))}",
                f"dit.steps={','.join(map(str, STEPS))}",
            ]
            peers = {
                "script": once_per_point(
                    *script, f"batch={batches[0]}", f"rewriter={rewriter}", "max_tokens=48"
                )
            }
        else:
            points = 1
            ours += [f"dit.steps={steps}"] + [f"dit.guidance={guidance}"] * (guidance is not None)
            script += (f"steps={steps}", f"guidance={guidance or 0}")
            peers = {f"batch-{batch}": peer("draw", *script, f"batch={batch}") for batch in batches}
            if options.cache:
                ours += [f"dit.cache={options.cache}"]
                peers = {f"{UNCACHED}{name}": each for name, each in peers.items()} | {
                    f"batch-{batch}": peer("draw", *script, f"batch={batch}", f"cache={options.cache}")
                    for batch in batches
                }
        contenders, count = {OURS: genbatch(*ours), **peers}, len(rows) * samples * points
        race(contenders, count, compare_images, options, folder, isolated=not options.short)


if __name__ == "__main__":
    main()
