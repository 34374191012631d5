"""`dit.scheduler`: another sampler over the noise schedule that the model was trained with."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers

from pipelines.engines.diffusers.options import Options
from pipelines.settings import DitSettings
from prompt_utils.errors import SettingsError


def scheduler_for(dit: DitSettings, own: Any) -> Any:
    """`own` is the checkpoint's. Building on any other would carry one point's settings into the next."""
    arguments = Options.of(dit).scheduler
    if dit.scheduler is None and not arguments:
        return own
    if own is None:
        raise SettingsError("dit.scheduler: this pipeline has no scheduler to replace. Remove it.")
    cls = getattr(diffusers, dit.scheduler) if dit.scheduler else type(own)
    what = f"dit.scheduler={cls.__name__}"
    # Diffusers would build it all the same, and draw noise. A class whose library is missing is only a stub.
    trained = _formulation(type(own), own.config)
    if (
        issubclass(cls, diffusers.SchedulerMixin)
        and _formulation(cls, {**own.config, **arguments}) != trained
    ):
        raise SettingsError(f"{what} does not fit this model, whose {type(own).__name__} is for {trained}.")
    try:
        scheduler = cls.from_config(own.config, **arguments)
    except (ImportError, NotImplementedError, ValueError, TypeError) as error:
        raise SettingsError(f"{what} cannot be built: {' '.join(str(error).split())}") from None
    known = inspect.signature(cls).parameters
    for name in sorted(arguments.keys() - known):
        raise SettingsError(
            f"dit.options.scheduler.{name} is not an argument of {cls.__name__}. "
            f"It takes: {', '.join(known)}."
        )
    return scheduler


def _formulation(cls: type, config: Mapping[str, Any]) -> str:
    name, known = cls.__name__, inspect.signature(cls).parameters
    is_flow = config.get("prediction_type") == "flow_prediction" and "use_flow_sigmas" in known
    if name.startswith("FlowMatch") or is_flow:
        return "flow matching"
    if "beta_schedule" in known:
        return "a schedule of betas"
    return "EDM's sigmas" if name.startswith("EDM") else "a formulation of its own"
