"""Pinning down which weights a name on the hub means today."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pipelines.engines import engine_kind
from pipelines.engines.diffusers.lora import HubLora, split_scale
from pipelines.engines.diffusers.weight_files import HubWeights
from pipelines.settings import StageSettings, Task
from prompt_utils.errors import SettingsError

PEFT_WEIGHTS = "adapter_model.safetensors"
LORA_PINS = "dit.lora_pins"  # Among a run's settings: what each stage's names from the hub meant at first.


class HubUnreachable(SettingsError):
    """The hub gave no answer here, which says nothing of other nodes."""


def hub_models(task: Task) -> dict[str, StageSettings]:
    """The stages whose model is a hub id."""
    return {
        name: stage
        for name, stage in task.stages.items()
        if engine_kind(str(stage.engine)).hub_marker and not os.path.exists(str(stage.model))
    }


def hub_stages(task: Task) -> dict[str, StageSettings]:
    """Those of them that no commit pins yet."""
    return {
        name: stage
        for name, stage in hub_models(task).items()
        if not re.fullmatch("[0-9a-f]{40}", stage.revision or "")
    }


def hub_commit(name: str, stage: StageSettings) -> str:
    """The commit that a hub id resolves to, from the local cache when the hub is out of reach."""
    from huggingface_hub import hf_hub_download

    marker = str(engine_kind(str(stage.engine)).hub_marker)
    with asking_hub(f"{name}.model={stage.model} is not a folder", f"a hub model with a readable {marker}"):
        return Path(hf_hub_download(str(stage.model), marker, revision=stage.revision)).parent.name


def hub_loras(task: Task) -> dict[str, str]:
    """The LoRAs, `dit.weights` and `dit.controlnet` that name the hub, less scales, and their settings."""
    settings = {}
    if task.ar and task.ar.lora and engine_kind(str(task.ar.engine)).hub_marker:
        settings[adapter_weights(task.ar.lora)] = "ar.lora"
    if task.dit and engine_kind(str(task.dit.engine)).hub_marker:
        settings |= {split_scale(entry)[0]: "dit.lora" for entry in task.dit.lora or ()}
        settings |= {source: f"dit.{name}" for name, source in task.dit.added_models.items()}
    return {source: setting for source, setting in settings.items() if HubLora.named(source)}


def on_hub(source: str, setting: str) -> HubLora:
    """One of `hub_loras`."""
    named = (HubLora if setting.endswith(".lora") else HubWeights).named(source)
    assert named
    return named


def adapter_weights(source: str) -> str:
    """The file of a PEFT adapter on the hub. A trainer pushes others beside it, so it is named."""
    is_folder = HubLora.named(source) and not source.endswith(".safetensors")
    return f"{source.rstrip('/')}/{PEFT_WEIGHTS}" if is_folder else source


def pin_lora(source: str, setting: str, fetch: bool = True) -> str:
    """As `owner/repo@commit/file`. Only a fetch teaches the cache what the plain name means offline."""
    from huggingface_hub import hf_hub_download

    lora = on_hub(source, setting)
    kind = "model" if isinstance(lora, HubWeights) else "LoRA"
    with asking_hub(f"{setting}={source} is not a file or folder", f"a readable {kind} on the hub"):
        file = lora.weights()
        if fetch:
            commit = lora.download().parents[file.count("/")].name
        else:
            commit = hf_hub_download(lora.repo, file, revision=lora.revision, dry_run=True).commit_hash
    return f"{lora.repo}@{commit}/{file}"


def pinned_loras(entries: Iterable[str], pins: Mapping[str, str]) -> list[str]:
    return [pins.get(source, source) + scale for source, scale in map(split_scale, entries)]


@contextmanager
def asking_hub(not_local: str, wanted: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise SettingsError(f"{not_local}, nor a hub id.") from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        kind = HubUnreachable if isinstance(error, errors.LocalEntryNotFoundError) else SettingsError
        raise kind(f"{not_local}, nor {wanted}.\n{' '.join(str(error).split())}") from None


def unreachable_models(task: Task) -> list[str]:
    """For checks on a login node: raises only for a model or LoRA that is known not to exist."""
    lookups = [
        (str(stage.model), partial(hub_commit, name, stage)) for name, stage in hub_stages(task).items()
    ]
    lookups += [(lora[0], partial(pin_lora, *lora, fetch=False)) for lora in hub_loras(task).items()]
    unreachable = []
    for name, look_up in lookups:
        try:
            look_up()
        except HubUnreachable:
            unreachable.append(name)
    return unreachable
