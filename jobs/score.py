"""Score a run or a sweep, keep the scores with it, and print their means."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from jobs.cli import program, run_command
from jobs.evaluation.points import find_points
from jobs.evaluation.scoring.judge import JudgeError
from jobs.evaluation.scoring.scores import ScoreOptions, score_points
from jobs.evaluation.scoring.table import describe_scores
from jobs.plan.overrides import refuse_expanded_braces

_EPILOG = """\
scorers:
  vqa      a vision-language model's probability that the image shows its prompt
  exact    1 if the reply equals the reference, ignoring case, spacing and a closing mark
  cer      the reply's character error rate against the reference
  a.b.c    your own function, from a row (a dict with `prompt`, `image`, `text`...) to a number

examples:
  COMMAND outputs/sweep --scorer vqa --by tag
  COMMAND outputs/sweep --scorer vqa ar.model=Qwen/Qwen3-VL-8B-Instruct workers=8
  COMMAND outputs/ocr --scorer cer --reference transcript

exit codes: 0 all scored, 1 fatal, 2 bad settings, 3 some samples failed, are missing or have no score"""


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=program("score"),
        description=__doc__,
        epilog=_EPILOG.replace("COMMAND", program("score")),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("directory", metavar="DIR")
    add("overrides", nargs="*", metavar="key=value", help="settings of vqa's img2text job")
    add("--scorer", required=True, metavar="NAME")
    add("--reference", metavar="COLUMN", help="the input column with the right answer, or a list of them")
    add("--by", action="append", default=[], metavar="COLUMN", help="also sum up by this input column")
    add("--name", help="keep the scores under this name, beside others from the same scorer")
    add("--lower-is-better", action="store_true", help="the best point has the lowest mean")
    add("--again", action="store_true", help="discard the stored scores first")
    add(
        "--config-dir",
        dest="config_dirs",
        type=_folder,
        action="append",
        default=[],
        metavar="FOLDER",
        help="your own presets",
    )
    add("--json", action="store_true", help="print one JSON object")
    options = vars(parser.parse_intermixed_args(arguments))
    refuse_expanded_braces(options["overrides"])
    directory, scorer, as_json = (options.pop(name) for name in ("directory", "scorer", "json"))

    try:
        with redirect_stdout(sys.stderr):  # A user's function may print.
            scores = score_points(find_points([directory]), scorer, ScoreOptions(**options))
    except JudgeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if as_json:
        lines = [line.as_json() | {"settings": line.point.varied} for line in scores.lines]
        print(json.dumps({"scorer": scores.metric.name, "scores": lines, "errors": scores.errors}, indent=2))
    else:
        print(*describe_scores(scores), sep="\n")
    return 3 if scores.left_out else 0


def _folder(name: str) -> Path:
    return Path(name).resolve()


if __name__ == "__main__":
    run_command(main)
