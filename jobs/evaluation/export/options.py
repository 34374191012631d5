"""What a user may ask of an export, beside its layout and its place."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    samples: int | None = None
    partial: bool = False
    score: str | None = None
    min: float | None = None
    best: int | None = None
