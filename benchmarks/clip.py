"""`clip` over a six-point sweep, against torchmetrics on the exported folders: in one process, and in six."""

import csv
import subprocess
import sys
from pathlib import Path

from benchmarks.inputs import write_rows
from benchmarks.race import OURS, Contender, parser_for, peer, race, run, scratch
from jobs.evaluation.points import find_points
from jobs.evaluation.scoring.pictures import DEFAULT_CLIP
from pipelines.demo.captions import TRAINING
from pipelines.scorers import encoder_folder
from pipelines.settings import ArSettings, Task
from prompt_utils.presets import find_preset

SWEEP = ("-m", "modality=text2img", "model=demo", "dit.guidance=1,2,4", "dit.steps=4,8")


def with_torchmetrics(folder: Path, contender: Contender) -> Contender:
    return lambda out: [["env", f"PYTHONPATH={folder}", *command] for command in contender(out)]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=DEFAULT_CLIP)
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--samples", type=int, default=2)
    options = parser.parse_args()
    model = options.model
    encoder_folder(Task(find_preset("img2text", "auto"), ArSettings(model=model)))
    with scratch() as folder:
        # It runs on our torch and transformers, so that only the two programs differ.
        install = [
            "install",
            "-q",
            "--no-deps",
            "--target",
            folder / "site",
            "torchmetrics",
            "lightning-utilities",
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        scenes = TRAINING[:: len(TRAINING) // options.prompts][: options.prompts]
        rows = [{"prompt": scene.caption, "tag": "shapes", "include": []} for scene in scenes]
        data, sweep, exports = write_rows(folder / "rows.jsonl", rows), folder / "sweep", folder / "exports"
        python = [sys.executable, "-m"]
        settings = [f"data.path={data}", f"samples={options.samples}", f"output.dir={sweep}"]
        run([*python, "jobs.generate", *SWEEP, *settings], isolated=False)
        run([*python, "jobs.export", sweep, "--layout", "geneval", "--to", exports], isolated=False)
        names = [point.run.directory.name for point in find_points([sweep])]
        folders = [exports / name for name in names]

        def compare(ours: Path, theirs: Path) -> str:
            with (ours / "table.csv").open() as file:
                means = [max(0.0, float(line["mean"])) for line in csv.DictReader(file)]
            gap = max(
                abs(mean - float((theirs / name).read_text()))
                for mean, name in zip(means, names, strict=True)
            )
            if gap > 1e-3:
                raise SystemExit(f"The means of {theirs.name} are up to {gap:.4f} from ours.")
            return f"means within {gap:.0e}"

        def six_processes(out: Path) -> list:
            return [peer("clip_score", model, each)(out)[0] for each in folders]

        score = [*python, "jobs.score", sweep, "--scorer", "clip", "--model", model, "--again"]
        contenders: dict[str, Contender] = {
            OURS: lambda out: [[*score, "--csv", out / "table.csv"]],
            "one-process": with_torchmetrics(folder / "site", peer("clip_score", model, *folders)),
            "six-processes": with_torchmetrics(folder / "site", six_processes),
        }
        race(contenders, len(rows) * options.samples * len(names), compare, options, folder, isolated=False)


if __name__ == "__main__":
    main()
