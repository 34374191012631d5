"""What the chat engines share: everything but the decoding itself."""

import os
from collections.abc import Mapping
from typing import Any

from pipelines.contract import Request
from pipelines.engines.diffusers.lora import HubLora
from pipelines.settings import ArSettings, Task
from prompt_utils.conversation import SAMPLING_FIELDS, TEMPLATE_FIELDS, TURN_FIELDS
from prompt_utils.dialogue import built_in_wording
from prompt_utils.errors import SettingsError
from prompt_utils.presets import Preset

RICH_INPUTS = ("prompt_token_ids", "prompt_embeds", "mm_processor_kwargs")
CHAT_FIELDS = (
    *SAMPLING_FIELDS,
    *TEMPLATE_FIELDS,
    *TURN_FIELDS,
    "messages.name",
    "max_tokens",
    "stop",
    "response_format",
    "logprobs",
)

_SAMPLING_SET_ELSEWHERE = {
    **{name: f"ar.{name}" for name in ("temperature", "top_p", "top_k", "max_tokens", "stop")},
    **dict.fromkeys(("max_new_tokens", "max_length"), "ar.max_tokens"),
    **dict.fromkeys(("stop_strings", "stop_token_ids", "eos_token_id"), "ar.stop"),
    **dict.fromkeys(("n", "num_return_sequences"), "samples"),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids"), "ar.logprobs"),
    **dict.fromkeys(("output_scores", "output_logits"), "ar.logprobs"),
    "do_sample": "ar.temperature",
    "structured_outputs": "ar.json_schema",
    "seed": "seed",
}


def check(task: Task, set_elsewhere: Mapping[str, str]) -> None:
    """`set_elsewhere` maps the library's options that a setting of ours fills in to that setting."""
    assert task.ar is not None
    _check_choices(task.ar, task.preset)
    _check_options(task.ar.options, set_elsewhere)
    if (lora := task.ar.lora) and not (HubLora.named(lora) or os.path.exists(os.path.expanduser(lora))):
        raise SettingsError(f"ar.lora={lora} is not a folder, nor a hub id.")
    if task.platform == "cpu" and task.ar.devices not in (None, [0]):
        raise SettingsError("ar.devices names accelerators, and this job runs on platform=cpu. Unset it.")


def _check_choices(ar: ArSettings, preset: Preset) -> None:
    if ar.choices is None:
        return
    if len(set(ar.choices)) < max(2, len(ar.choices)) or not all(choice.strip() for choice in ar.choices):
        raise SettingsError("ar.choices needs two or more different answers, as in ar.choices=[Yes,No].")
    if preset.draws:
        raise SettingsError("ar.choices weighs answers, so it needs modality=text2text or img2text.")
    if ar.json_schema or ar.stop or ar.logprobs is not None:
        raise SettingsError(
            "ar.choices writes no reply, so it cannot go with ar.json_schema, ar.stop or ar.logprobs."
        )


def _check_options(options: Mapping[str, Any], set_elsewhere: Mapping[str, str]) -> None:
    for name in "sampling", "mm_processor_kwargs":
        if not isinstance(options.get(name, {}), Mapping):
            raise SettingsError(f"ar.options.{name} is a mapping, as in +ar.options.{name}.KEY=VALUE.")
    unused = options.get("unused_weights", [])
    if not isinstance(unused, list) or not all(prefix and isinstance(prefix, str) for prefix in unused):
        raise SettingsError("ar.options.unused_weights is a list, as in +ar.options.unused_weights=[v_head].")
    sampling = options.get("sampling", {})
    for prefix, given, owners in (
        ("", options, set_elsewhere),
        ("sampling.", sampling, _SAMPLING_SET_ELSEWHERE),
    ):
        for name in given.keys() & owners.keys():
            raise SettingsError(f"ar.options.{prefix}{name} has a setting of its own. Use {owners[name]}.")


def wording(task: Task) -> str:
    return built_in_wording(task.preset, task.ar.instruction) if task.ar else ""


def preview(task: Task, request: Request) -> str:
    from pipelines.engines.chat.checkpoint import Checkpoint
    from pipelines.engines.chat.session import Session

    return Session(Checkpoint(task), task).preview(request)
