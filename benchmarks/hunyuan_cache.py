"""HunyuanImage-3 on the native engine with dit.cache and dit.guidance_until, against the same job without."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.hunyuan_cpu import build_checkpoint
from benchmarks.inputs import write_rows
from benchmarks.race import OURS, genbatch, parser_for, race, scratch
from jobs.store import find_runs


def pixels(folder: Path) -> np.ndarray:
    records = (record for run in find_runs(folder) for record in run.records(["image"]))
    return np.array([Image.open(io.BytesIO(record["image"]["bytes"])) for record in records], int)


def compare(ours: Path, plain: Path) -> str:
    return (
        f"lossy: {np.abs(pixels(ours) - pixels(plain)).mean():.1f} levels apart on average, on random weights"
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    with scratch() as folder:
        build_checkpoint(folder / "model")
        rows = [{"prompt": f"Lighthouse number {row} on a windy hill."} for row in range(options.prompts)]
        job = [
            "modality=text2img",
            "bot_task=vanilla",
            f"data.path={write_rows(folder / 'rows.jsonl', rows)}",
        ]
        job += [f"dit.model={folder / 'model'}", "dit.engine=native", "dit.dtype=float32", "dit.size=256x256"]
        job += [f"dit.steps={options.steps}", "dit.guidance=2.5"]
        contenders = {
            OURS: genbatch(*job, "dit.cache=taylor_lite", "dit.guidance_until=0.5"),
            "plain": genbatch(*job),
        }
        race(contenders, len(rows), compare, options, folder)


if __name__ == "__main__":
    main()
