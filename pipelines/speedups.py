"""`dit.cache` and `dit.guidance_until`, as every engine reads them. No torch."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from prompt_utils.errors import SettingsError

_TAYLOR = ("interval", "warmup", "order", "stop")
CACHES = {"taylor_lite": _TAYLOR, "taylor": _TAYLOR, "first_block": ("threshold",)}  # With their parameters.
_LEAST = {"interval": 1, "warmup": 1, "order": 0, "stop": 1, "threshold": 0.0}

_FEWEST_STEPS_TO_CACHE = 8  # A distilled model has no step to spare.


@dataclass(frozen=True)
class StepCache:
    """The defaults are diffusers'. They are written here so that its releases cannot change a run."""

    name: str
    interval: int = 5
    warmup: int = 3
    order: int = 1
    stop: int | None = None
    threshold: float = 0.05

    @classmethod
    def parse(cls, text: str) -> "StepCache":
        if "," in text:
            raise SettingsError(
                f"dit.cache={text} is not one cache. Join parameters with colons, or add -m to sweep."
            )
        name, *terms = text.split(":")
        if name not in CACHES:
            raise SettingsError(
                f"dit.cache={text} names no cache. Choose from: {', '.join(CACHES)}, or null."
            )
        values: dict[str, Any] = {}
        for key, _, value in (term.partition("=") for term in terms):
            if key not in CACHES[name] or key in values:
                example = CACHES[name][0]
                raise SettingsError(
                    f"dit.cache={text} is not valid. {name} takes {', '.join(CACHES[name])}, "
                    f"each at most once, as in {name}:{example}={getattr(cls, example)}."
                )
            values[key] = _parameter(key, value, text)
        return cls(name, **values)

    def computes(self, step: int) -> bool:
        """TaylorSeer's schedule, with steps counted from 0."""
        has_stopped = self.stop is not None and step >= self.stop
        return step < self.warmup or (step - self.warmup - 1) % self.interval == 0 or has_stopped


def _parameter(key: str, value: str, text: str) -> float:
    least = _LEAST[key]
    try:
        number = type(least)(value)
    except ValueError:
        number = math.nan
    if not least <= number < math.inf:
        kind = "a whole number" if isinstance(least, int) else "a number"
        raise SettingsError(f"dit.cache={text} is not valid. Its {key} must be {kind}, {least:g} or more.")
    return number


def require_cache_among(text: str | None, names: Collection[str], owner: str) -> None:
    if text is not None and StepCache.parse(text).name not in names:
        advice = f"Choose from: {', '.join(names)}." if names else "Leave it unset."
        raise SettingsError(f"{owner} cannot honour dit.cache={text}. {advice}")


def guided_steps(share: float | None, steps: int) -> int:
    """How many steps have a negative branch."""
    # As floats, 0.28 * 25 is a little over 7.
    return steps if share is None else max(1, math.ceil(round(share * steps, 9)))


def worth_trying(steps: int | None, is_guided: bool) -> dict[str, list[str]]:
    """For `EngineKind.speedups`."""
    values = {}
    if steps is None or steps >= _FEWEST_STEPS_TO_CACHE:
        values["dit.cache"] = [f"taylor_lite:interval={interval}" for interval in (2, 3, 5)]
    if is_guided and steps != 1:
        values["dit.guidance_until"] = ["0.75", "0.5", "0.25"]
    return values


class Forecast:
    """Extrapolates a tensor from the steps at which it was computed, each element from its own past."""

    def __init__(self, order: int) -> None:
        self._order = order
        self._step = 0
        self._derivatives: list[Any] = []

    def update(self, step: int, value: Any) -> None:
        derivatives = [value]
        for earlier in self._derivatives[: self._order]:
            derivatives.append((derivatives[-1] - earlier) / (step - self._step))
        self._step, self._derivatives = step, derivatives

    def predict(self, step: int) -> Any:
        ahead = step - self._step
        return sum(each * (ahead**n / math.factorial(n)) for n, each in enumerate(self._derivatives))

    def keep(self, rows: slice) -> None:
        self._derivatives = [each[rows] for each in self._derivatives]
