"""Skip some of the denoiser's work, for `dit.cache` and `dit.guidance_until`.

Everything is put on for one call of the pipeline and taken off after it, so no batch leaves any state behind.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline

from pipelines.engines.diffusers.families import family_of, require_speedups
from pipelines.engines.diffusers.loading import denoiser_of
from pipelines.settings import DitSettings
from pipelines.speedups import Forecast, StepCache, guided_steps


class Skipping:
    """Raises SettingsError if the pipeline cannot honour the settings."""

    def __init__(self, pipe: DiffusionPipeline, dit: DitSettings) -> None:
        require_speedups(type(pipe).__name__, dit)
        self._pipe, self._share = pipe, dit.guidance_until
        self._cache = None if dit.cache is None else StepCache.parse(dit.cache)
        name = self._cache and self._cache.name
        self.hooks_blocks = name in ("taylor", "first_block")
        self.draws_alone = name == "first_block"  # It decides on the mean of a whole batch.

    @contextmanager
    def applied(self, rows: int) -> Iterator[dict[str, Any]]:
        """Gives the arguments to add to the pipeline's call."""
        if self._cache is None and self._share is None:
            yield {}
            return
        denoiser = denoiser_of(self._pipe)
        loop = _Loop(self._pipe, rows, self._share, None if self.hooks_blocks else self._cache)
        hooks = _hooked(denoiser, self._cache) if self._cache and self.hooks_blocks else nullcontext()
        with hooks, _replacing_forward(denoiser, loop):
            yield {"callback_on_step_end": loop.end_step}


class _Loop:
    """Stands in for the denoiser's `forward`, and follows the pipeline's steps."""

    def __init__(self, pipe: Any, rows: int, share: float | None, cache: StepCache | None) -> None:
        self._pipe, self._rows, self._share, self._cache = pipe, rows, share, cache
        self._denoiser = denoiser_of(pipe)
        self._forward = self._denoiser.forward
        family = family_of(type(pipe).__name__)
        half = family.positive_half if family else None
        self._positive_rows = None if half is None else slice(half * rows, (half + 1) * rows)
        self._step = 0
        self._positive: torch.Tensor | None = None  # This step's output, once it has one.
        self._forecasts: dict[str, Forecast] = {}  # By branch.

    def end_step(self, pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        self._step, self._positive = step + 1, None
        return tensors

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor]:
        """Late steps give the positive output for both branches, so guidance adds nothing to it."""
        is_guided = self._step < guided_steps(self._share, self._pipe.num_timesteps)
        latents = args[0] if args else kwargs["hidden_states"]
        if self._positive is not None:
            return (self._output("uncond", args, kwargs) if is_guided else self._positive,)
        if self._positive_rows is None or len(latents) == self._rows:
            self._positive = self._output("cond", args, kwargs)
            return (self._positive,)
        if is_guided:
            return (self._output("both", args, kwargs),)
        positive = self._output("cond", *self._positive_half((args, kwargs), isinstance(latents, list)))
        return (torch.cat([positive, positive]),)

    def _output(self, branch: str, args: Any, kwargs: Any) -> torch.Tensor:
        if self._cache is None:
            return self._compute(branch, args, kwargs)
        if branch == "cond" and self._positive_rows and "both" in self._forecasts:
            self._forecasts["cond"] = self._forecasts.pop("both")
            self._forecasts["cond"].keep(self._positive_rows)
        forecast = self._forecasts.setdefault(branch, Forecast(self._cache.order))
        if not self._cache.computes(self._step):
            return forecast.predict(self._step)
        output = self._compute(branch, args, kwargs)
        forecast.update(self._step, output)
        return output

    def _compute(self, branch: str, args: Any, kwargs: Any) -> torch.Tensor:
        # Some pipelines name no branch, and diffusers' caches would then mix the two.
        is_hooked = getattr(self._denoiser, "is_cache_enabled", False)
        with self._denoiser.cache_context(branch) if is_hooked else nullcontext():
            output = self._forward(*args, **kwargs)[0]
        return torch.stack(output) if isinstance(output, list) else output

    def _positive_half(self, value: Any, lists_are_rows: bool) -> Any:
        """Z-Image takes a list with an item for each row. A ControlNet's list has one for each layer."""
        if isinstance(value, torch.Tensor):
            return value[self._positive_rows] if value.shape[:1] == (2 * self._rows,) else value
        if isinstance(value, list) and lists_are_rows and self._positive_rows:
            return value[self._positive_rows]
        if isinstance(value, list | tuple):
            return type(value)(self._positive_half(item, lists_are_rows) for item in value)
        if isinstance(value, dict):
            return {key: self._positive_half(item, lists_are_rows) for key, item in value.items()}
        return value


@contextmanager
def _replacing_forward(module: torch.nn.Module, forward: Any) -> Iterator[None]:
    own = vars(module).get("forward")  # Offloading gives it one.
    module.forward = forward
    try:
        yield
    finally:
        # A pipeline that offloads whole models ends its call by giving each a new `forward`.
        if vars(module).get("forward") is forward:
            del module.forward
            if own:
                module.forward = own


@contextmanager
def _hooked(denoiser: Any, cache: StepCache) -> Iterator[None]:
    plain = [module for module in denoiser.modules() if "forward" not in vars(module)]
    denoiser.enable_cache(_config(cache, denoiser.dtype))
    try:
        yield
    finally:
        denoiser.disable_cache()
        for module in plain:  # Diffusers leaves each a reference to itself, which delays freeing it.
            vars(module).pop("forward", None)
            vars(module).pop("_diffusers_hook", None)


def _config(cache: StepCache, dtype: torch.dtype) -> Any:
    if cache.name == "first_block":
        return diffusers.FirstBlockCacheConfig(threshold=cache.threshold)
    return diffusers.TaylorSeerCacheConfig(
        cache_interval=cache.interval,
        disable_cache_before_step=cache.warmup,
        disable_cache_after_step=cache.stop,
        max_order=cache.order,
        taylor_factors_dtype=dtype,
    )
