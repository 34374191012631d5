"""What a user may ask of an export, beside its layout and its place."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from prompt_utils.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    samples: int | None = None
    partial: bool = False
    score: str | None = None
    min: float | None = None
    best: int | None = None

    def __post_init__(self) -> None:
        if self.min is not None and not (isinstance(self.min, Real) and math.isfinite(self.min)):
            raise SettingsError(f"--min must be a finite number, not {self.min!r}.")
        for name, count in {"samples": self.samples, "best": self.best}.items():
            if count is not None and not (isinstance(count, Integral) and count >= 1):
                raise SettingsError(f"--{name} must be a whole number from 1, not {count!r}.")

    @property
    def selects(self) -> bool:
        return (self.score, self.min, self.best) != (None, None, None)
