"""Compile the denoiser's repeated blocks once a job is long enough to repay it."""

import time
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from pipelines.engines.diffusers.options import Options, dit_of
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

# A job's length is unknown here, but one that has run this long is likely to run as long again.
_SECONDS_BEFORE_COMPILING = 300


class Compiler:
    def __init__(self, denoiser: Any, task: Task) -> None:
        dit = dit_of(task)
        options = Options.of(dit)
        plain = not (
            options.offload or getattr(denoiser, "is_quantized", False) or len(dit.devices or ()) > 1
        )
        self._denoiser = denoiser
        self._marked = False
        self._delay: float | None = None
        if options.compile:
            if not self._mark_blocks():
                raise SettingsError("dit.options.compile: this model names no blocks to compile. Remove it.")
            self._delay = 0
        elif options.compile is None and plain and task.platform == "cuda":
            self._delay = _SECONDS_BEFORE_COMPILING
        self._began = time.monotonic()
        self.active = False

    def next_call(self, eager: bool = False) -> AbstractContextManager[object]:
        """The context for one call of the pipeline, which is compiled if that is due.

        `eager` is for blocks with hooks that are new at each call, which would compile again each time.
        """
        if eager:
            self.active = False
        elif not self.active and self._delay is not None and time.monotonic() - self._began >= self._delay:
            self.active = self._mark_blocks()
            if not self.active:
                self.give_up()
        return torch.compiler.set_stance("force_eager") if self._marked and not self.active else nullcontext()

    def follow(self, denoiser: Any) -> None:
        """Go on with another denoiser of the same class. Torch keeps the compiled code for its blocks."""
        self._denoiser, self._marked, self.active = denoiser, False, False

    def restart(self) -> None:
        """Go back to eager blocks, and wait again."""
        self.active = False
        self._began = time.monotonic()

    def give_up(self) -> None:
        self.restart()
        self._delay = None

    def _mark_blocks(self) -> bool:
        """Whether the model has blocks to compile. Each compiles when it is next called."""
        if not self._marked and hasattr(self._denoiser, "compile_repeated_blocks"):
            with suppress(ValueError):
                self._denoiser.compile_repeated_blocks()
                self._marked = True
        return self._marked
