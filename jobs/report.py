"""Write a page that shows runs and sweeps side by side. It opens from disk, with no server or network."""

import argparse
from collections.abc import Sequence

from jobs.cli import program, run_command
from jobs.evaluation.points import find_points
from jobs.evaluation.report.build import MOST_SAMPLES, write_report
from jobs.store.locations import resolved


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog=program("report"), description=__doc__)
    parser.add_argument("directories", nargs="+", metavar="DIR")
    parser.add_argument(
        "--to", required=True, metavar="FOLDER", help="a new or empty folder, or an earlier report"
    )
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"list the first N prompts (default: {MOST_SAMPLES:,} samples)"
    )
    options = parser.parse_intermixed_args(arguments)

    notes = write_report(find_points(options.directories), options.to, options.limit)
    page = resolved(options.to) / "index.html"
    print(*notes, f"Open {page.local_path.as_uri() if page.local_path else page}", sep="\n")
    return 0


if __name__ == "__main__":
    run_command(main)
