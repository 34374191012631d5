"""The `key=value` arguments of `jobs.score`: which of them a scorer takes, and the job that they make."""

import os
from collections.abc import Sequence
from dataclasses import replace

from hydra.core.override_parser.types import Quote, QuotedString

from jobs.evaluation.scoring.scorer import ScoreOptions
from jobs.plan.job import Job, flatten, resolve
from jobs.plan.points import Invocation, Point, expand
from jobs.plan.validation import validate
from jobs.reader.settings import with_template_file
from pipelines.settings import Task
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset

# Each is a key, or with a closing dot a section.
LAUNCHING = ("workers", "launcher", "slurm.", "ray.", "platform", "wait", "lease_seconds", "hang_seconds")
WORDING = ("prompt", "data.template", "data.template_file", "data.prompt_column")
_ANY_MODEL = (*LAUNCHING, "trust_remote_code", "accept_new_code")
ENCODING = (
    *_ANY_MODEL,
    *(f"ar.{name}" for name in ("model", "revision", "dtype", "devices", "batch_size")),
    "ar.options.unused_weights",
)
CHATTING = (*_ANY_MODEL, *WORDING, "ar.", "model", "bot_task", "seed", "deploy_config")


def typed_keys(options: ScoreOptions) -> set[str]:
    return {override.lstrip("+").partition("=")[0] for override in options.overrides}


def require_only(scorer: str, keys: Sequence[str], options: ScoreOptions) -> None:
    sections = tuple(key for key in keys if key.endswith("."))
    for override in options.overrides:
        key, equals, _ = override.lstrip("+").partition("=")
        if equals and key not in keys and not key.startswith(sections):
            listed = ", ".join(key + "*" * key.endswith(".") for key in keys)
            raise SettingsError(f"{key} does not apply to {scorer}, so leave it out. It takes: {listed}.")


def quoted(key: str, value: object) -> str:
    text = str(value).replace("${", "\\${")
    return f"{key}={QuotedString(text, Quote.single).with_quotes()}"


def invocation_of(options: ScoreOptions, defaults: Sequence[str] = ()) -> Invocation:
    if options.model is not None and "ar.model" in typed_keys(options):
        raise SettingsError("--model and ar.model each name the model. Keep one of them.")
    model = [] if options.model is None else [quoted("ar.model", options.model)]
    return Invocation([*defaults, *model, *options.overrides], config_dirs=options.config_dirs)


def point_of(options: ScoreOptions, defaults: Sequence[str] = ()) -> Point:
    (point,) = expand(invocation_of(options, defaults))
    validate(flatten({name: getattr(each, "__dict__", each) for name, each in vars(point.config).items()}))
    return point


def chat_job(options: ScoreOptions, defaults: Sequence[str]) -> Job:
    invocation = invocation_of(options, defaults)
    (point,) = expand(invocation)
    return resolve(point, invocation)


def encoder_job(options: ScoreOptions, default_model: str) -> Job:
    point = point_of(options, [f"ar.model={default_model}"])
    config = point.config
    folder = os.path.abspath(os.path.expanduser(str(config.ar.model)))
    ar = replace(config.ar, engine="encoder", model=folder if os.path.isdir(folder) else config.ar.model)
    asked = Task(find_preset("img2text", "auto"), ar, trust_remote_code=config.trust_remote_code)
    task = replace(asked, platform=config.platform["name"])
    return Job(point, task, asked, with_template_file(config.data), None)
