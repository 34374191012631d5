"""`genbatch COMMAND`, the same as `python -m jobs.COMMAND`."""

import argparse
import importlib
import sys

from jobs.cli import run_command

COMMANDS = ("generate", "download", "status", "score", "report", "export")


def main() -> None:
    parser = argparse.ArgumentParser(prog="genbatch", description="Each command has its own --help.")
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    run_command(importlib.import_module(f"jobs.{command}").main, sys.argv[2:])


if __name__ == "__main__":
    main()
