"""Write a run, or each point of a sweep, in the layout that a scorer, a data loader or a trainer reads."""

from collections.abc import Sequence

from jobs.cli import command_parser, run_command
from jobs.evaluation.export.options import ExportOptions
from jobs.evaluation.export.write import LAYOUTS, export


def main(arguments: Sequence[str]) -> int:
    layouts = (f"  {name:12} {each.summary}" for name, each in LAYOUTS.items())
    parser = command_parser("export", __doc__, "\n".join(["layouts:", *layouts]))
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("--layout", required=True, metavar="NAME")
    parser.add_argument("--to", required=True, metavar="DEST", help="a new or empty folder")
    parser.add_argument("--samples", type=int, metavar="N", help="only the first N samples of each prompt")
    parser.add_argument("--partial", action="store_true", help="go on although samples failed or are missing")
    parser.add_argument("--score", metavar="NAME", help="the stored score for --min, --best and pairs")
    parser.add_argument("--min", type=float, metavar="X", help="only samples that score X or better")
    parser.add_argument("--best", type=int, metavar="N", help="only the N best samples of each prompt")
    options = vars(parser.parse_args(arguments))

    directory, layout, to = (options.pop(name) for name in ("directory", "layout", "to"))
    print(*export(directory, layout, to, ExportOptions(**options)), sep="\n")
    return 0


if __name__ == "__main__":
    run_command(main)
