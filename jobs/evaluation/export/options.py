"""What a user may ask of an export, beside its layout and its place."""

import math
from dataclasses import dataclass

from prompt_utils.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    samples: int | None = None
    partial: bool = False
    score: str | None = None
    min: float | None = None
    best: int | None = None

    def __post_init__(self) -> None:
        if self.min is not None and not math.isfinite(self.min):
            raise SettingsError(f"--min must be a finite number, not {self.min}.")
        if self.best is not None and (self.best < 1 or self.best % 1):
            raise SettingsError(f"--best must be a whole number from 1, not {self.best}.")

    @property
    def selects(self) -> bool:
        return (self.score, self.min, self.best) != (None, None, None)
