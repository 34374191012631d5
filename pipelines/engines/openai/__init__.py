"""Chat and image models on a server that speaks OpenAI's API. It needs no tokenizer, torch or hub."""

from dataclasses import asdict
from urllib.parse import urlsplit

from pipelines.contract import Engine, EngineKind, Request
from pipelines.engines import chat
from pipelines.engines.openai.bodies import CLIENT_OPTIONS, preview_chat, preview_image
from pipelines.settings import StageSettings, Task
from prompt_utils.errors import SettingsError

_ANY_STAGE = ("model", "revision", "engine", "base_url", "batch_size", "options")
_SENT = {
    "ar": (
        *("max_tokens", "temperature", "top_p", "top_k", "stop", "json_schema", "logprobs"),
        *("system_prompt", "system_prompt_file", "instruction"),
    ),
    "dit": ("steps", "guidance", "size", "negative_prompt", "strength"),
}
# These describe a deployment. A preset's are dropped, and the user's are refused.
_THE_SERVERS_CHOICE = ("dtype", "quantization", "devices")
# Fields of a request that a setting of ours fills in.
_SET_ELSEWHERE = {
    "ar": {
        **{name: f"ar.{name}" for name in ("model", "temperature", "top_p", "top_k", "stop", "logprobs")},
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "ar.max_tokens"),
        **dict.fromkeys(("top_logprobs", "prompt_logprobs"), "ar.logprobs"),
        **{"response_format": "ar.json_schema", "messages": "data.path"},
    },
    "dit": {
        **{name: f"dit.{name}" for name in ("model", "size", "negative_prompt", "strength")},
        **{"num_inference_steps": "dit.steps", "guidance_scale": "dit.guidance", "prompt": "data.path"},
    },
}


def _check(task: Task) -> None:
    for name, stage in task.stages.items():
        _check_address(name, stage.base_url)
        _check_options(name, stage)
        for setting, value in asdict(stage).items():
            if value not in (None, []) and setting not in (*_ANY_STAGE, *_SENT[name], *_THE_SERVERS_CHOICE):
                advice = (
                    f"Serve the adapter, and name it as {name}.model." if setting == "lora" else "Unset it."
                )
                raise SettingsError(f"The openai engine cannot honour {name}.{setting}. {advice}")
    if task.dit and task.dit.strength and not task.preset.takes_images:
        raise SettingsError("dit.strength applies only to img2img.")
    if task.ar:
        chat.check(task, {})


def _check_address(name: str, address: str | None) -> None:
    try:
        url = urlsplit(address or "")
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise SettingsError(
            f"The openai engine needs an address, as in {name}.base_url=http://localhost:8000/v1."
        )
    if "@" in url.netloc or url.query:
        raise SettingsError(f"{name}.base_url may hold no password or query. Put the key in OPENAI_API_KEY.")


def _check_options(name: str, stage: StageSettings) -> None:
    owners = _SET_ELSEWHERE[name] | {"seed": "seed", "n": "samples", "api_key": "the variable OPENAI_API_KEY"}
    for option, value in stage.options.items():
        if option in owners and value is not None:
            raise SettingsError(f"{name}.options.{option} has a setting of its own. Use {owners[option]}.")
        if option in CLIENT_OPTIONS and not (isinstance(value, int | float) and value > 0):
            raise SettingsError(f"{name}.options.{option} is a number of seconds, above 0.")
    if stage.options.get("stream"):
        raise SettingsError(f"{name}.options.stream is of no use: a reply is stored when it is whole.")


def _check_typed(task: Task) -> None:
    for name, stage in task.stages.items():
        for setting in _THE_SERVERS_CHOICE:
            if getattr(stage, setting) is not None:
                raise SettingsError(f"{name}.{setting} is chosen when the server starts. Unset it.")


def _load(task: Task) -> Engine:
    from pipelines.engines.openai.engine import OpenAIEngine

    return OpenAIEngine(task)


def _served_model(name: str, stage: StageSettings) -> str:
    from pipelines.engines.openai.server import served_model

    return served_model(name, stage)


def _preview(task: Task, request: Request) -> str:
    return preview_chat(task, request) if task.ar else preview_image(task, request)


KIND = EngineKind(
    stages=("ar", "dit"),
    load=_load,
    check=_check,
    check_typed=_check_typed,
    preview=_preview,
    chat_fields=None,
    neutral_options=tuple(CLIENT_OPTIONS),
    hub_marker=None,
    served_model=_served_model,
    wording=chat.wording,
    library="openai",
    extra="openai",
)
