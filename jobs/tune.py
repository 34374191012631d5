"""Find an image job's fastest settings whose pictures stay within a tolerance, on a few of its prompts."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from jobs.cli import command_parser, run_command
from jobs.evaluation.points import find_points
from jobs.evaluation.report.build import write_report
from jobs.evaluation.scoring.launching import ScorerFailed
from jobs.evaluation.scoring.pictures import NO_MODEL
from jobs.evaluation.scoring.scorer import ScoreOptions
from jobs.evaluation.tuning.search import search
from jobs.evaluation.tuning.summary import Summary
from jobs.evaluation.tuning.sweep import PlainJobFailed, Sweep
from jobs.evaluation.tuning.tolerance import Tolerance
from jobs.evaluation.tuning.trials import Scoring, Trials
from jobs.plan.naming import OUTPUTS
from jobs.plan.overrides import refuse_expanded_braces
from jobs.plan.points import Invocation
from jobs.store.locations import resolved
from pipelines.scorers.psnr import MOST_DECIBELS
from prompt_utils.errors import SettingsError

_MOST_PROMPTS = 10_000
_EPILOG = """\
examples:
  COMMAND +modality=text2img model=demo dit.steps=50
  COMMAND +modality=text2img model=qwen_image data.path=prompts.jsonl --json
  COMMAND +modality=text2img model=sdxl data.path=prompts.jsonl --min-psnr 20 --scorer clip --max-drop 0.5

exit codes: 0 done, even if nothing is faster, 1 fatal, 2 bad settings or input"""


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("tune", __doc__, _EPILOG)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="the job's settings, as for generate")
    add("--prompts", type=int, default=32, metavar="N", help="how many to draw (default: %(default)s)")
    add(
        "--min-psnr",
        type=float,
        default=Tolerance.min_psnr,
        metavar="DB",
        help="against the plain job's pictures (default: %(default)g)",
    )
    add("--min-similarity", type=float, metavar="COSINE", help="the same for an encoder's embeddings")
    add("--encoder", metavar="MODEL", help="that encoder: a hub id or a folder")
    add("--scorer", metavar="NAME", help="also compare by clip, vqa, judge or your own function")
    add("--model", help="the scorer's model: a hub id or a folder")
    add("--scorer-setting", action="append", default=[], metavar="KEY=VALUE", help="as for score")
    add("--max-drop", type=float, metavar="X", help="how much worse its score may be")
    add("--lower-is-better", action="store_true", help="its score measures an error")
    add("--to", default=str(OUTPUTS / "tuning"), metavar="FOLDER", help="default: %(default)s")
    add("-cd", "--config-dir", type=Path, action="append", default=[], metavar="FOLDER", help="your presets")
    add("--json", action="store_true", help="print one JSON object")
    add("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)
    return parser


def _check(options: argparse.Namespace) -> None:
    refuse_expanded_braces(options.overrides)
    if options.multirun:
        raise SettingsError("Tuning takes one job, and makes its own sweep. Leave out -m.")
    if not 1 <= options.prompts <= _MOST_PROMPTS:
        raise SettingsError(f"--prompts must be from 1 to {_MOST_PROMPTS:,}.")
    if not 0 <= options.min_psnr <= MOST_DECIBELS:
        raise SettingsError(f"--min-psnr must be from 0 to {MOST_DECIBELS:g}.")
    if options.min_similarity is not None and not 0 <= options.min_similarity < 1:
        raise SettingsError("--min-similarity must be 0 or more, and below 1.")
    if options.min_similarity is not None and options.encoder == NO_MODEL:
        raise SettingsError(f"--min-similarity needs an encoder. Leave out --encoder {NO_MODEL}.")
    if options.max_drop is not None and not 0 <= options.max_drop < math.inf:
        raise SettingsError("--max-drop must be 0 or more.")
    if options.scorer == "similarity":
        raise SettingsError("Likeness is always measured. To have an encoder judge it, set --min-similarity.")
    if options.scorer == "fd":
        raise SettingsError("fd gives no score for each picture, so tuning cannot pair it. Try clip.")
    for_scorer = (
        options.model,
        options.scorer_setting,
        options.lower_is_better,
        options.max_drop is not None,
    )
    if any(for_scorer) and not options.scorer:
        raise SettingsError(
            "--model, --scorer-setting, --max-drop and --lower-is-better need a --scorer. "
            "The job's own model is model= or dit.model=."
        )
    for folder in options.config_dir:
        if not folder.is_dir():
            raise SettingsError(f"--config-dir {folder} is not a folder.")


def _tune(options: argparse.Namespace, typed: Sequence[str]) -> Summary:
    invocation = Invocation(options.overrides, config_dirs=[each.resolve() for each in options.config_dir])
    tolerance = Tolerance(options.min_psnr, options.min_similarity, options.max_drop, options.lower_is_better)
    scoring = Scoring(
        options.encoder or (NO_MODEL if options.min_similarity is None else None),
        options.scorer,
        ScoreOptions(
            model=options.model,
            lower_is_better=options.lower_is_better,
            overrides=options.scorer_setting,
            config_dirs=invocation.config_dirs,
        ),
    )
    sweep = Sweep(invocation, options.prompts, resolved(options.to), typed)
    trials = Trials(sweep, scoring)
    rows_have_steps = sweep.job.data.steps_column is not None
    fewest_steps = None if rows_have_steps else sweep.fewest_steps
    measured = search(trials.measure, trials.speedups, sweep.dit.steps, fewest_steps, tolerance)

    notes = [*trials.notes, *sweep.warnings]
    notes += ["Fewer steps were not tried, since data.steps_column gives each row its own."] * rows_have_steps
    notes += write_report(find_points(run.directory for run in trials.runs.values()), sweep.root / "report")
    page = sweep.root / "report/index.html"
    return Summary(
        invocation=invocation,
        trials=measured,
        refusals=trials.refusals,
        tolerance=tolerance,
        scorer=options.scorer,
        prompts=sweep.prompts,
        images=sweep.images,
        thinking_seconds=trials.thinking_seconds,
        devices=trials.devices,
        notes=notes,
        sweep=str(sweep.directory),
        report=str(page),
    )


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    _check(options)
    try:
        with redirect_stdout(sys.stderr):  # A user's function may print.
            summary = _tune(options, arguments)
    except (PlainJobFailed, ScorerFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(json.dumps(summary.as_json(), indent=2) if options.json else "\n".join(summary.describe()))
    return 0


if __name__ == "__main__":
    run_command(main)
