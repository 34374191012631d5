"""What all commands share: errors as a line or two, and their exit codes."""

import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from prompt_utils.errors import SettingsError


def run_command(main: Callable[[Sequence[str]], int], arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        code = main(sys.argv[1:] if arguments is None else arguments)
    except SettingsError as error:
        print(f"error: {error}", file=sys.stderr)
        code = 2
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        code = 1
    except KeyboardInterrupt:
        code = 130
    sys.exit(code)
