"""The pipelines whose denoising loops are known, and which of the lossy settings each can honour."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.settings import DitSettings
from pipelines.speedups import CACHES, StepCache, require_cache_among, worth_trying
from prompt_utils.errors import SettingsError

INDEX = "model_index.json"


@dataclass(frozen=True)
class Family:
    # Which half of a guided batch is the positive branch. With None, the negative one is a second call.
    positive_half: int | None = None
    caches: tuple[str, ...] = ("taylor_lite",)
    embeds_guidance: bool = False  # If so, `dit.guidance` starts no negative branch.


_USES = "(Img2Img|Inpaint)?"
# By the class's name, less "Pipeline". No signature tells these things, so each loop was read.
_FAMILIES = {
    f"StableDiffusion(XL)?(ControlNet(Union)?)?{_USES}|StableDiffusion3{_USES}|Sana": Family(positive_half=1),
    f"ZImage{_USES}": Family(positive_half=0),
    f"Flux(Control|ControlNet|Fill|Kontext)?{_USES}": Family(caches=(*CACHES,), embeds_guidance=True),
    "Flux2": Family(caches=("taylor_lite", "taylor"), embeds_guidance=True),
    "Flux2Klein(Inpaint)?": Family(caches=("taylor_lite", "taylor")),
    f"QwenImage(ControlNet|Edit|EditPlus)?{_USES}": Family(caches=(*CACHES,)),
    f"Chroma{_USES}": Family(),
}


def family_of(pipeline: str) -> Family | None:
    matches = (family for names, family in _FAMILIES.items() if re.fullmatch(f"({names})Pipeline", pipeline))
    return next(matches, None)


def require_speedups(pipeline: str, dit: DitSettings) -> None:
    family = family_of(pipeline)
    require_cache_among(dit.cache, family.caches if family else (), pipeline)
    if dit.guidance_until is not None and family is None:
        raise SettingsError(f"{pipeline} cannot honour dit.guidance_until. Leave it unset.")


def check_speedups(dit: DitSettings) -> None:
    """A model that is not on this machine yet is checked when it loads, before its weights are fetched."""
    if dit.cache is None and dit.guidance_until is None:
        return
    if dit.cache is not None and StepCache.parse(dit.cache).name == "first_block" and dit.controlnet:
        raise SettingsError(
            "dit.cache=first_block would add dit.controlnet's output twice. Use dit.cache=taylor_lite."
        )
    if dit.options.get("skip_guidance_layers"):
        raise SettingsError(
            "dit.options.skip_guidance_layers adds a third branch, "
            "which dit.cache and dit.guidance_until cannot follow. Remove it, or them."
        )
    if pipeline := _pipeline_name(dit, _index(dit)):
        require_speedups(pipeline, dit)


def speedups(dit: DitSettings) -> dict[str, list[str]]:
    index = _index(dit)
    family = family_of(_pipeline_name(dit, index) or "")
    if family is None or dit.options.get("skip_guidance_layers"):
        return {}
    scale = dit.options.get("true_cfg_scale") if family.embeds_guidance else dit.guidance
    # The pipelines that batch both branches are guided unless they are told otherwise.
    is_guided = scale > 1 if isinstance(scale, int | float) else family.positive_half is not None
    return worth_trying(dit.steps, is_guided and not index.get("is_distilled"))


def _pipeline_name(dit: DitSettings, index: dict[str, Any]) -> str | None:
    name = dit.options.get("pipeline") or index.get("_class_name")
    return name if isinstance(name, str) else None


def _index(dit: DitSettings) -> dict[str, Any]:
    """From the model's folder or the hub's cache. Loading says what is wrong with one that cannot be read."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, TypeError):
        model = str(dit.model)
        cached = None if Path(model).is_dir() else try_to_load_from_cache(model, INDEX, revision=dit.revision)
        return dict(json.loads(Path(cached if isinstance(cached, str) else Path(model, INDEX)).read_bytes()))
    return {}
