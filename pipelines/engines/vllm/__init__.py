"""Chat and vision-language models through vLLM's continuous batching."""

from pipelines.contract import Engine, EngineKind
from pipelines.engines import chat
from pipelines.engines.chat.fetching import fetch
from pipelines.settings import Task

# Arguments of `vllm.LLM` that a setting of ours fills in.
_SET_ELSEWHERE = {
    "model": "ar.model",
    "tokenizer": "ar.model",
    "revision": "ar.revision",
    "dtype": "ar.dtype",
    "quantization": "ar.quantization",
    "device_ids": "ar.devices",
    "max_num_seqs": "ar.batch_size",
    "seed": "seed",
    "trust_remote_code": "trust_remote_code",
    "generation_config": "ar.options.sampling",
    "override_generation_config": "ar.options.sampling",
}


def _load(task: Task) -> Engine:
    from pipelines.engines.vllm.engine import VllmEngine

    return VllmEngine(task)


KIND = EngineKind(
    stages=("ar",),
    load=_load,
    check=lambda task: chat.check(task, _SET_ELSEWHERE),
    preview=chat.preview,
    fetch=fetch,
    computes_with=("vllm",),
    wording=chat.wording,
    rich_inputs=chat.RICH_INPUTS,
    chat_fields=chat.CHAT_FIELDS,
    neutral_options=(
        "compilation_config",
        "cpu_offload_gb",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_prefix_caching",
        "enforce_eager",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "max_num_batched_tokens",
        "mm_processor_cache_gb",
        "pipeline_parallel_size",
        "tensor_parallel_size",
    ),
    library="vllm",
    extra="vllm",
)
