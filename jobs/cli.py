"""What all commands share: errors as a line or two, and their exit codes."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from prompt_utils.errors import SettingsError
from prompt_utils.redaction import redact

_COMMANDS = ("generate", "download", "status", "score", "report", "export", "tune")
MODULES = {command: f"jobs.{command}" for command in _COMMANDS} | {"redo": "jobs.evaluation.redo"}


def program(command: str) -> str:
    """As this user starts it. One whose own `jobs` folder hides ours has to type `genbatch`."""
    if os.path.basename(sys.argv[0]) == "genbatch":
        return f"genbatch {command}"
    return f"python -m {MODULES[command]}"


def command_parser(command: str, description: str | None, epilog: str) -> argparse.ArgumentParser:
    """The epilog keeps its lines, and COMMAND in it becomes the program."""
    return argparse.ArgumentParser(
        prog=program(command),
        description=description,
        epilog=epilog.replace("COMMAND", program(command)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def run_command(main: Callable[[Sequence[str]], int], arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A cluster's locale may be ASCII.
    try:
        code = main(sys.argv[1:] if arguments is None else arguments)
    except SettingsError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        code = 2
    except OSError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        code = 1
    except KeyboardInterrupt:
        code = 130
    sys.exit(code)
