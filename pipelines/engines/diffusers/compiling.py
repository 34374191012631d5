"""Compile the denoiser's repeated blocks once a job is long enough to repay it."""

import time
from typing import Any

from pipelines.engines.diffusers.options import Options, dit_of
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

# A job's length is unknown here, but one that has run this long is likely to run as long again.
_SECONDS_BEFORE_COMPILING = 300


class Compiler:
    def __init__(self, denoiser: Any, task: Task) -> None:
        dit = dit_of(task)
        options = Options.of(dit)
        possible = bool(getattr(denoiser, "_repeated_blocks", None))
        if options.compile and not possible:
            raise SettingsError("dit.options.compile: this model names no blocks to compile. Remove it.")
        plain = not (
            options.offload or getattr(denoiser, "is_quantized", False) or len(dit.devices or ()) > 1
        )
        self._denoiser = denoiser
        self._delay: float | None = None
        if options.compile:
            self._delay = 0
        elif options.compile is None and possible and plain and task.platform == "cuda":
            self._delay = _SECONDS_BEFORE_COMPILING
        self._began = time.monotonic()
        self.active = False

    def compile_when_due(self) -> None:
        if not self.active and self._delay is not None and time.monotonic() - self._began >= self._delay:
            self._denoiser.compile_repeated_blocks()
            self.active = True

    def restart(self) -> None:
        """Go back to eager blocks, and wait again."""
        if self.active:
            for module in self._denoiser.modules():
                module._compiled_call_impl = None  # `Module.compile` has no public inverse.
        self.active = False
        self._began = time.monotonic()

    def give_up(self) -> None:
        self.restart()
        self._delay = None
