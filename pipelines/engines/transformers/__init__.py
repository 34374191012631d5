"""Chat, vision-language and encoder-decoder models on transformers, in this process."""

from pipelines.contract import Engine, EngineKind
from pipelines.engines import chat
from pipelines.engines.chat.fetching import fetch
from pipelines.settings import Task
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
    wording=chat.wording,
    rich_inputs=chat.RICH_INPUTS,
    chat_fields=chat.CHAT_FIELDS,
    neutral_options=("attn_implementation", "experts_implementation", "max_memory"),
)
