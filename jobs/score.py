"""Score runs and sweeps, keep the scores with them, and print their means."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from jobs.cli import command_parser, run_command
from jobs.evaluation.points import find_points
from jobs.evaluation.scoring.launching import LeftToOthers, ScorerFailed
from jobs.evaluation.scoring.scorer import ScoreOptions
from jobs.evaluation.scoring.scores import Scores, score_points
from jobs.evaluation.scoring.table import describe_scores
from jobs.evaluation.spreadsheet import require_csv_place, write_csv
from jobs.plan.overrides import refuse_expanded_braces

_EPILOG = """\
scorers:
  clip        how alike a CLIP or SigLIP model finds the image and its prompt
  fd          the Frechet and kernel distances to the pictures in --against FOLDER
  similarity  PSNR and an encoder's similarity to the same sample of --against RUN
  vqa         a vision-language model's probability that the image shows its prompt
  judge       the numbers in a chat model's answer about the inputs and the output
  exact       1 if the reply equals the reference, ignoring case, spacing and a closing mark
  cer         the reply's character error rate against the reference
  a.b.c       your own function, from a row (a dict with `prompt`, `image`, `text`...) to numbers

examples:
  COMMAND outputs/sweep --scorer clip --by tag --csv table.csv
  COMMAND outputs/edits --scorer judge --model Qwen/Qwen3-VL-8B-Instruct workers=8
  COMMAND outputs/ocr --scorer cer --reference transcript
  COMMAND outputs/geneval --from results.jsonl

exit codes: 0 all scored, 1 fatal, 2 bad settings, 3 some samples failed, are missing or have no score"""


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("score", __doc__, _EPILOG)
    add = parser.add_argument
    add("words", nargs="+", metavar="DIR", help="runs or sweeps, then any key=value settings of the scorer")
    add("--scorer", metavar="NAME")
    add("--from", dest="results", action="append", default=[], metavar="FILE", help="import these scores")
    add("--model", help="the scorer's model: a hub id or a folder")
    add("--against", metavar="PLACE", help="fd's folder of pictures, or similarity's run")
    add("--reference", metavar="COLUMN", help="the input column with the right answer, or a list of them")
    add("--prompt", metavar="COLUMN", help="judge against this, and not the benchmark's own prompt")
    add("--questions", metavar="COLUMN", help="the input column with questions for the judge")
    add("--by", action="append", default=[], metavar="COLUMN", help="also sum up by this input column")
    add("--mean-over", metavar="COLUMN", help="average this input column's groups first")
    add("--name", help="keep the scores under this name, beside others from the same scorer")
    add("--lower-is-better", action="store_true", help="the best point has the lowest mean")
    add("--again", action="store_true", help="discard the stored scores first")
    add(
        "--config-dir",
        dest="config_dirs",
        action="append",
        default=[],
        metavar="FOLDER",
        help="your own presets",
    )
    add("--csv", metavar="FILE", help="also write the tables there")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def main(arguments: Sequence[str]) -> int:
    given = vars(_parser().parse_intermixed_args(arguments))
    first, *words = given.pop("words")
    overrides = list(filter(_is_override, words))
    refuse_expanded_braces(overrides)
    directories = [first, *(word for word in words if word not in overrides)]
    scorer, csv, as_json = (given.pop(name) for name in ("scorer", "csv", "json"))
    given["config_dirs"] = [Path(folder).resolve() for folder in given["config_dirs"]]
    # A cluster's tasks must not discard each other's scores.
    flags = [
        word
        for word in arguments
        if word not in overrides and not (len(word) > 2 and "--again".startswith(word))
    ]
    options = ScoreOptions(**given, overrides=overrides, flags=flags)
    points = find_points(directories)
    if csv:
        require_csv_place(csv, [*options.results, *(point.run.manifest.data["path"] for point in points)])

    try:
        with redirect_stdout(sys.stderr):  # A user's function may print.
            scores = score_points(points, scorer, options)
    except ScorerFailed as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except LeftToOthers:
        return 0
    if csv:
        write_csv(_csv_rows(scores), csv)
    print(json.dumps(_as_json(scores), indent=2) if as_json else "\n".join(describe_scores(scores)))
    return 0 if scores.is_complete else 3


def _is_override(word: str) -> bool:
    """A point's folder is named like one."""
    key, equals, _ = word.partition("=")
    return bool(equals) and "/" not in key and not os.path.isdir(word)


def _csv_rows(scores: Scores) -> list[dict[str, Any]]:
    """A sweep may have a `model` column of its own."""
    method = {"mean_over": scores.mean_over} | {
        f"scorer.{name}": text for name, text in scores.versions.items()
    }
    return [{"metric": line["metric"]} | point.varied | line | method for point, line in scores.records()]


def _as_json(scores: Scores) -> dict[str, Any]:
    errors = Counter[str]()
    for table in scores.tables:
        errors |= table.errors
    return {
        "scorer": scores.name,
        "versions": scores.versions,
        "mean_over": scores.mean_over,
        "scores": [line | {"settings": point.varied} for point, line in scores.records()],
        "errors": errors,
        "notes": scores.notes,
    }


if __name__ == "__main__":
    run_command(main)
