"""`genbatch COMMAND`, the same as `python -m jobs.COMMAND`."""

import argparse
import importlib
import sys

from jobs.cli import MODULES, run_command


def main() -> None:
    parser = argparse.ArgumentParser(prog="genbatch", description="Each command has its own --help.")
    parser.add_argument("command", choices=MODULES)
    command = parser.parse_args(sys.argv[1:2]).command
    run_command(importlib.import_module(MODULES[command]).main, sys.argv[2:])


if __name__ == "__main__":
    main()
