"""A job: one point's settings, resolved and checked, before any input or run directory is opened."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from jobs.plan.config import Config
from jobs.plan.points import Invocation, Point
from jobs.plan.presets import layers_of, load_preset, presets_with, settle_stage
from jobs.plan.system_prompt import read_system_prompt
from jobs.plan.validation import validate
from jobs.reader.chat_fields import ChatRules
from jobs.reader.locate import is_on_hub
from jobs.reader.settings import DataSettings, with_template_file
from jobs.store import Run
from jobs.store.locations import is_url
from pipelines.demo import demo_data
from pipelines.engines import is_installed, is_users_class
from pipelines.hardware import VISIBLE_DEVICES
from pipelines.settings import ArSettings, Task
from pipelines.topology import TOPOLOGIES, steps_of
from prompt_utils.errors import SettingsError
from prompt_utils.presets import PRESETS, Preset, find_preset

_SETTING_OF_FIELD = {
    **{name: name for name in ("max_tokens", "temperature", "top_p", "top_k", "stop", "logprobs")},
    "response_format": "json_schema",
}


@dataclass(frozen=True)
class Job:
    point: Point
    task: Task
    asked: Task  # Before platform overrides and engine detection, so every node agrees on it.
    data: DataSettings
    notice: str | None

    @property
    def config(self) -> Config:
        return self.point.config

    @property
    def chat_rules(self) -> ChatRules:
        """A setting that the user typed beats a row's own field, which beats a preset's."""
        if self.task.preset.draws:
            return ChatRules()
        ar, kind = self.config.ar, steps_of(self.task)[0].kind
        typed = {name for name, setting in _SETTING_OF_FIELD.items() if getattr(ar, setting) is not None}
        typed |= {*ar.options, *ar.options.get("sampling", {})} - {"sampling", *kind.neutral_options}
        typed |= {"n"} if self.config.samples else set()
        typed |= {"seed"} if self.point.typed("seed") is not None else set()
        return ChatRules(kind.chat_fields, tuple(sorted(typed)))

    @property
    def earlier_run(self) -> Run | None:
        """The input, if that is a run."""
        return Run.find_as_input(self.data.path)


def flatten(sections: dict[str, Any]) -> dict[str, Any]:
    """`{"ar": {"model": x}, "seed": 0}` as `{"ar.model": x, "seed": 0}`."""
    flat: dict[str, Any] = {}
    for name, value in sections.items():
        flat |= {f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def resolve(point: Point, invocation: Invocation) -> Job:
    config = point.config
    if config.modality is None:
        choices = ", ".join(dict.fromkeys(modality for modality, _ in PRESETS))
        raise SettingsError(f"Set a modality, as in +modality=text2img. Choose from: {choices}.")
    _read_schema_file(config.ar)
    validate(flatten(asdict(config)))

    data = with_template_file(config.data)
    path = data.path if is_on_hub(data.path) else _absolute(data.path)
    data = replace(data, path=path, image_root=_absolute(data.image_root))
    has_input = data.path is not None or config.prompt is not None
    has_model = config.model or any(stage.model or stage.engine for stage in (config.ar, config.dit))
    model = config.model
    if not has_input:
        data.path = str(demo_data(config.modality))
        if not has_model:
            model = load_preset("demo")
    if config.modality not in model.get("serves", [config.modality]):
        serves = ", ".join(model["serves"])
        raise SettingsError(f"model={point.typed('model')} does not do {config.modality}. It does: {serves}.")

    preset, topology = _preset_and_topology(config, model)
    if preset.takes_images and data.path is None:
        raise SettingsError(
            f"{config.modality} needs images: set data.path to a picture, a folder or a table."
        )
    task = _task(config, model, preset, topology, config.platform["name"])
    for name, stage in task.stages.items():
        if stage.model is None and not is_users_class(stage.engine or ""):
            presets = ", ".join(presets_with(name, config.modality, invocation.config_dirs))
            raise SettingsError(
                f"The {name} stage has no model. Set {name}.model to a hub id or a folder,\n"
                f"or choose a model= that has one: {presets}."
            )
    task = _with_engines(replace(task, needs_variety=_needs_variety(config, task, data)))
    task = replace(task, may_get_lora=any(each.key == "ar.lora" for each in point.varied))
    validate(flatten({name: asdict(stage) for name, stage in task.stages.items()}))
    # A dry run goes on without that consent, and says if the real run will need it.
    check_engines(replace(task, trust_remote_code=True) if config.dry_run else task)
    for step in steps_of(task):
        step.kind.check_typed(
            replace(step.task, ar=step.task.ar and config.ar, dit=step.task.dit and config.dit)
        )
    draws_with_preset = task.dit and config.dit.model is None
    asked = _task(config, model, preset, topology, platform=None)
    return Job(point, task, asked, data, model.get("notice") if draws_with_preset else None)


def _preset_and_topology(config: Config, model: dict[str, Any]) -> tuple[Preset, str]:
    modality, bot_task = str(config.modality), config.bot_task
    preset = find_preset(modality, bot_task)
    if not preset.draws and config.topology not in (None, "ar"):
        raise SettingsError(f"topology={config.topology} draws, and {modality} does not. Choose from: ar.")
    if bot_task == "auto" and config.topology != "dit":
        # A text stage that was asked for by name needs something to write.
        fallback = "recaption" if preset.draws and config.topology else "auto"
        preset = find_preset(modality, model.get("bot_tasks", {}).get(modality, fallback))
    if not preset.draws:
        return preset, "ar"
    if config.topology in ("ar", "ar_dit") and not preset.sections:
        raise SettingsError(
            f"bot_task={preset.bot_task} leaves topology={config.topology}'s AR stage nothing to write.\n"
            "Choose topology=dit, or a bot_task from: think, recaption, think_recaption."
        )
    return preset, config.topology or ("ar_dit" if preset.sections else "dit")


def _task(config: Config, model: dict[str, Any], preset: Preset, topology: str, platform: str | None) -> Task:
    layers = [config.platform if platform else {}, *layers_of(model, (preset.modality, topology, platform))]
    ar, dit = settle_stage("ar", config.ar, layers), settle_stage("dit", config.dit, layers)
    read_system_prompt(ar, typed=config.ar)
    for stage in ar, dit:
        stage.model = stage.model if stage.base_url else _anchored(stage.model)
    return Task(
        preset,
        ar if "ar" in TOPOLOGIES[topology] else None,
        dit if "dit" in TOPOLOGIES[topology] else None,
        system_prompt=ar.system_prompt,
        platform=platform or "",
        trust_remote_code=config.trust_remote_code,
        deploy_config=_absolute(config.deploy_config),
        conditions=tuple(config.data.condition_columns),
    )


def _needs_variety(config: Config, task: Task, data: DataSettings) -> bool:
    """Whether greedy decoding would make a row's samples all the same, against the user's wish."""
    if (config.samples or 1) == 1 or task.dit or config.ar.temperature == 0:
        return False
    earlier = Run.find_as_input(data.path)
    return earlier is None or earlier.manifest.samples == 1


def _with_engines(task: Task) -> Task:
    if task.dit and task.dit.engine is None:
        task.dit.engine = "diffusers"
    if task.ar and task.ar.engine is None:
        task.ar.engine = (
            "vllm" if task.platform in VISIBLE_DEVICES and is_installed("vllm") else "transformers"
        )
    return task


def check_engines(task: Task) -> None:
    if task.deploy_config and not Path(task.deploy_config).is_file():
        raise SettingsError(f"deploy_config={task.deploy_config} is not a file.")
    if task.ar and task.preset.draws and (task.ar.json_schema or task.ar.choices):
        raise SettingsError("ar.json_schema and ar.choices apply only to text2text and img2text.")
    if task.ar and task.ar.instruction and "recaption" not in task.preset.sections:
        raise SettingsError(
            "ar.instruction asks for the rewrite, so it needs bot_task=recaption or think_recaption."
        )
    for name, stage in task.stages.items():
        if stage.base_url and stage.engine != "openai" and not is_users_class(str(stage.engine)):
            raise SettingsError(f"{name}.base_url names a server. To use it, set {name}.engine=openai.")
    if "mask" in task.conditions and task.preset.modality != "img2img":
        raise SettingsError("data.mask_column says what to repaint, so it needs modality=img2img.")
    if task.conditions and not task.preset.draws:
        raise SettingsError("data.control_column applies only to text2img and img2img.")
    for step in steps_of(task):
        for role in task.conditions if step.task.dit else ():
            if role not in step.kind.conditions:
                raise SettingsError(f"The {step.engine} engine cannot honour data.{role}_column. Unset it.")
        step.kind.check(step.task)


def _read_schema_file(ar: ArSettings) -> None:
    if ar.json_schema and os.path.isfile(ar.json_schema):
        ar.json_schema = Path(ar.json_schema).read_text(encoding="utf-8-sig", errors="replace")


def _absolute(path: str | None) -> str | None:
    return path if not path or is_url(path) else os.path.abspath(os.path.expanduser(path))


def _anchored(name: str | None) -> str | None:
    """The absolute path, if the name is a local one. Otherwise it may be a hub id."""
    path = _absolute(name)
    return path if path and os.path.exists(path) else name
