"""Chat, vision-language and encoder-decoder models on transformers, in this process."""

from pipelines.contract import Engine, EngineKind
from pipelines.engines import chat
from pipelines.engines.chat.fetching import fetch
from pipelines.settings import Task
from prompt_utils.dialogue import built_in_wording
from prompt_utils.errors import SettingsError

# Arguments of `from_pretrained` that a setting of ours fills in.
_SET_ELSEWHERE = {
    "revision": "ar.revision",
    "dtype": "ar.dtype",
    "torch_dtype": "ar.dtype",
    "device_map": "ar.devices",
    "trust_remote_code": "trust_remote_code",
    "generation_config": "ar.options.sampling",
}


def _check(task: Task) -> None:
    assert task.ar is not None
    chat.check(task, _SET_ELSEWHERE)
    if task.ar.json_schema:
        raise SettingsError(
            "The transformers engine cannot hold a reply to ar.json_schema. Use ar.engine=vllm."
        )
    if task.ar.quantization:
        raise SettingsError(
            "The transformers engine does not apply ar.quantization. "
            "Name a checkpoint that is already quantized, or use ar.engine=vllm."
        )


def _load(task: Task) -> Engine:
    from pipelines.engines.transformers.engine import TransformersEngine

    return TransformersEngine(task)


KIND = EngineKind(
    stages=("ar",),
    load=_load,
    check=_check,
    preview=chat.preview,
    fetch=fetch,
    computes_with=("transformers",),
    wording=lambda task: built_in_wording(task.preset),
    rich_inputs=chat.RICH_INPUTS,
    neutral_options=("attn_implementation", "experts_implementation", "max_memory"),
)
