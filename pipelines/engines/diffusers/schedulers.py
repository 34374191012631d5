"""`dit.scheduler`: another sampler over the noise schedule that the model was trained with."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers

from pipelines.engines.diffusers.options import Options
from pipelines.settings import DitSettings
from prompt_utils.errors import SettingsError

_FLOW = "flow matching"
_BATCH_SEED = "noise_sampler_seed"  # It seeds one draw for a whole batch.


def scheduler_for(dit: DitSettings, own: Any) -> Any:
    """`own` is the checkpoint's. Building on any other would carry one point's settings into the next."""
    arguments = Options.of(dit).scheduler
    if dit.scheduler is None and not arguments:
        return own
    if own is None:
        raise SettingsError("dit.scheduler: this pipeline has no scheduler to replace. Remove it.")
    cls = getattr(diffusers, dit.scheduler) if dit.scheduler else type(own)
    what = f"dit.scheduler={cls.__name__}"
    known = inspect.signature(cls).parameters
    # A class whose library is missing is only a stub.
    if issubclass(cls, diffusers.SchedulerMixin):
        for name in sorted(arguments.keys() - known):
            raise SettingsError(
                f"dit.options.scheduler.{name} is not an argument of {cls.__name__}. "
                f"It takes: {', '.join(known)}."
            )
        if reason := _misfit(cls, own, arguments):
            raise SettingsError(f"{what} is refused: {reason}.")
    if arguments.get(_BATCH_SEED) is not None:
        raise SettingsError(
            f"dit.options.scheduler.{_BATCH_SEED} would make a picture depend on its batch. Use seed."
        )
    # DDIM and DDPM clip by default, which is meant for pixels, and spoils a model that never asked for it.
    unasked = {"clip_sample": own.config.get("clip_sample", False), _BATCH_SEED: None}
    try:
        return cls.from_config(own.config, **{n: unasked[n] for n in unasked.keys() & known} | arguments)
    except (ImportError, NotImplementedError, ValueError, TypeError) as error:
        raise SettingsError(f"{what} cannot be built: {' '.join(str(error).split())}") from None


def _misfit(cls: type, own: Any, arguments: Mapping[str, Any]) -> str | None:
    """Diffusers would build any of these all the same, and draw noise or a washed-out picture."""
    config, known = {**own.config, **arguments}, inspect.signature(cls).parameters
    trained = _formulation(type(own), own.config)
    if "Inverse" in cls.__name__:
        return "it turns pictures into noise"
    if _formulation(cls, config) != trained:
        can_flow = trained == _FLOW and "use_flow_sigmas" in known
        advice = ". Try use_flow_sigmas=true and prediction_type=flow_prediction in dit.options.scheduler"
        return f"this model's {type(own).__name__} is for {trained}" + advice * can_flow
    if config.get("rescale_betas_zero_snr") and "rescale_betas_zero_snr" not in known:
        return "this model was trained with rescale_betas_zero_snr, which this scheduler lacks"
    return None


def _formulation(cls: type, config: Mapping[str, Any]) -> str:
    name, known = cls.__name__, inspect.signature(cls).parameters
    has_flow_sigmas = "use_flow_sigmas" in known and config.get("use_flow_sigmas")
    if name.startswith("FlowMatch") or (
        has_flow_sigmas and config.get("prediction_type") == "flow_prediction"
    ):
        return _FLOW
    if "beta_schedule" in known:
        return "a schedule of betas"
    return "EDM's sigmas" if name.startswith("EDM") else "a formulation of its own"
