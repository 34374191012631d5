"""What `slurm.setup` says of the hub, which the login node must heed too. The rest is for compute nodes."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prompt_utils.errors import SettingsError

_HUB_VARIABLE = re.compile(r"\b(HF_(HOME|\w+_CACHE|ENDPOINT|TOKEN\w*)|XDG_CACHE_HOME)\b")
_STATEMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\$\([^)]*\)|[^;&|\n])+""")


@contextmanager
def hub_environment(setup: Sequence[str]) -> Iterator[None]:
    """Enter it before the hub's library is imported, since that reads its environment only once."""
    exported = _exported(setup)
    before = {name: os.environ[name] for name in exported if name in os.environ}
    os.environ.update(exported)
    try:
        yield
    finally:
        for name in exported:
            del os.environ[name]
        os.environ.update(before)


def _exported(setup: Sequence[str]) -> dict[str, str]:
    statements = (found.strip() for line in setup for found in _STATEMENT.findall(line))
    exports = [each for each in statements if each.startswith("export ") and _HUB_VARIABLE.search(each)]
    if not exports:
        return {}
    # A value that only a task knows, such as a folder on its node, is unset here.
    script = "\n".join(["set -eu", *exports, "env -0"])
    ended = subprocess.run(["bash"], input=script, text=True, capture_output=True)
    if ended.returncode:
        raise SettingsError(
            f"slurm.setup sets the hub or its cache in a way that fails here: {ended.stderr.strip()}\n"
            "Write the value out, or set it in a file that slurm.setup sources."
        )
    pairs = (entry.partition("=")[::2] for entry in ended.stdout.split("\0"))
    return {name: value for name, value in pairs if _HUB_VARIABLE.fullmatch(name)}
