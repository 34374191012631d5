"""The demo at 50 steps with the settings that `jobs.tune` chose, against the same job without them."""

import io
import json
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import write_rows
from benchmarks.race import OURS, ROOT, genbatch, parser_for, race, scratch
from jobs.store import Run
from pipelines.demo.captions import TRAINING

JOB = ["modality=text2img", "model=demo", "dit.steps=50"]


def pixels(run: Path) -> np.ndarray:
    records = Run.open(run).records(["image"])
    return np.array([np.asarray(Image.open(io.BytesIO(each["image"]["bytes"])), float) for each in records])


def require_likeness(min_psnr: float, tuned: Path, untuned: Path) -> str:
    errors = np.square(pixels(tuned) - pixels(untuned)).mean(axis=(1, 2, 3))
    decibels = 10 * np.log10(255**2 / np.maximum(errors, 255**2 / 1e10))
    likeness = f"PSNR {decibels.mean():.1f} dB, worst picture {decibels.min():.1f}, tolerance {min_psnr:g}"
    if decibels.mean() < min_psnr:
        raise SystemExit(f"The tuned job is outside the tolerance: {likeness}.")
    return likeness


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seen", type=int, default=32, help="prompts to tune on")
    parser.add_argument("--unseen", type=int, default=384, help="other prompts to race on")
    options = parser.parse_args()
    scenes = random.Random(0).sample(TRAINING, options.seen + options.unseen)
    rows = [{"prompt": scene.caption} for scene in scenes]
    with scratch() as folder:
        seen = write_rows(folder / "seen.jsonl", rows[: options.seen])
        unseen = write_rows(folder / "unseen.jsonl", rows[options.seen :])
        command = [sys.executable, "-m", "jobs.tune", *JOB, f"data.path={seen}", f"--prompts={options.seen}"]
        began = time.perf_counter()
        printed = subprocess.check_output(
            [ROOT / "tests/loopback-only", *command, f"--to={folder / 'tuning'}", "--json"], cwd=ROOT
        )
        tuned = json.loads(printed)
        print(
            f"Tuning tried {len(tuned['points'])} points in {time.perf_counter() - began:.0f} s, and expects "
            f"{tuned['speedup']:.2f}x from: {' '.join(tuned['overrides']) or 'no change'}"
        )
        job = [f"data.path={unseen}", "seed=1", *JOB]
        contenders = {OURS: genbatch(*job, *tuned["overrides"]), "untuned": genbatch(*job)}
        compare = partial(require_likeness, tuned["tolerance"]["min_psnr"])
        race(contenders, options.unseen, compare, options, folder)


if __name__ == "__main__":
    main()
