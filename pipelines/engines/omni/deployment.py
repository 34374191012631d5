"""A task's devices, parallelism, memory and quantization, as vLLM-Omni's deploy file."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pipelines.settings import Task
from prompt_utils.errors import SettingsError

Deployment = dict[str, Any]

PIPELINES: dict[tuple[str, ...], str] = {
    ("ar", "dit"): "hunyuan_image_3_moe",
    ("ar",): "hunyuan_image3_ar",
    ("dit",): "hunyuan_image3_dit",
}
# What those pipelines fix in code.
STRUCTURAL = (
    *("model_stage", "execution_type", "input_sources", "requires_multimodal_data"),
    *("final_output", "final_output_type", "engine_output_type"),
)
EXTENSION_KEY = "worker_extension_cls"  # It is how our code gets into each stage's workers.
NEUTRAL_OPTIONS = (
    *("connector", "stage_init_timeout", "init_timeout", "omni_kv_config", "env", "worker_cls"),
    *("tensor_parallel_size", "enable_expert_parallel", "parallel_config", "distributed_executor_backend"),
    *("gpu_memory_utilization", "max_num_batched_tokens", "enforce_eager", "enable_prefix_caching"),
    *("num_replicas", "enable_cpu_offload", "enable_layerwise_offload", "unused_weights"),
)

# Options about the deployment as a whole, with their defaults. Either stage may carry them.
_OWN_OPTIONS = {
    "connector": {"name": "SharedMemoryConnector"},
    "kv_reuse": True,
    "stage_init_timeout": 3600,  # Each stage reads 170 GB, often from a shared file system.
    "init_timeout": None,
    "unused_weights": [],
}
_SET_ELSEWHERE = {
    **{name: "{stage}." + name for name in ("model", "revision", "devices", "dtype", "quantization")},
    **dict.fromkeys(("output_connectors", "input_connectors"), "{stage}.options.connector"),
    "max_num_seqs": "{stage}.batch_size",
    "default_sampling_params": "the {stage}.* sampling settings",
    "trust_remote_code": "trust_remote_code",
    "stage_id": "topology",
}
# A stage's devices are shared out among these, and tensor parallelism takes what is left.
_DEGREES = (
    "cfg_parallel_size",
    "ulysses_degree",
    "ring_degree",
    "pipeline_parallel_size",
    "data_parallel_size",
)
_PARALLEL = (*_DEGREES, "sequence_parallel_size", "tensor_parallel_size", "enable_expert_parallel")


def own_option(task: Task, name: str) -> Any:
    given = (stage.options[name] for stage in task.stages.values() if name in stage.options)
    return next(given, _OWN_OPTIONS[name])


def timeouts(task: Task) -> dict[str, int]:
    """The whole start-up is allowed as long as its stages may take one after another."""
    each = own_option(task, "stage_init_timeout")
    return {
        "stage_init_timeout": each,
        "init_timeout": own_option(task, "init_timeout") or each * len(task.stages),
    }


def check(task: Task) -> None:
    for name, stage in task.stages.items():
        for key, value in entries(stage.options):
            if key in STRUCTURAL:
                raise SettingsError(f"{name}.options.{key} is fixed by the topology. Remove it.")
            if key == EXTENSION_KEY:
                raise SettingsError(f"{name}.options.{key} is the engine's own. Use worker_cls, or a plugin.")
            if key in _SET_ELSEWHERE:
                setting = _SET_ELSEWHERE[key].format(stage=name)
                raise SettingsError(f"{name}.options.{key} cannot be set. Use {setting}.")
            if key.endswith("init_timeout") and not (type(value) is int and value > 0):
                raise SettingsError(f"{name}.options.{key} must be a whole number of seconds.")
            if key == "connector" and not (isinstance(value, Mapping) and "name" in value):
                raise SettingsError(f"{name}.options.connector needs a name, as in {_OWN_OPTIONS[key]}.")
    if not task.deploy_config:
        render(task, head_size=0)


def refuse_overruled(typed: Task) -> None:
    for name, stage in typed.stages.items() if typed.deploy_config else ():
        given = [key for key in ("devices", "batch_size") if getattr(stage, key)]
        given += [f"options.{key}" for key in without(stage.options, *_OWN_OPTIONS.keys() - {"connector"})]
        if given:
            raise SettingsError(
                f"deploy_config would overrule {name}.{given[0]}. Set that in the file instead."
            )


def render(task: Task, head_size: int) -> Deployment:
    stages = [_ar_stage(task, head_size) if name == "ar" else _dit_stage(task) for name in task.stages]
    deployment: Deployment = {
        "pipeline": PIPELINES[tuple(task.stages)],
        "async_chunk": False,
        "stages": [{"stage_id": index} | stage for index, stage in enumerate(stages)],
    }
    if task.ar and task.dit:
        ar, dit = deployment["stages"]
        ar["omni_kv_config"] = ar.get("omni_kv_config", {}) | {"need_send_cache": True}
        dit["omni_kv_config"] = dit.get("omni_kv_config", {}) | {"need_recv_cache": True}
        ar |= {"is_comprehension": True, "output_connectors": {"to_stage_1": "kv"}}
        dit |= {"input_connectors": {"from_stage_0": "kv"}}
        deployment |= {"connectors": {"kv": own_option(task, "connector")}, "edges": [{"from": 0, "to": 1}]}
    return deployment


def is_one_node(deployment: Deployment) -> bool:
    stages = [deployment | dict(entries(stage)) for stage in deployment["stages"]]
    return not any(
        stage.get("distributed_executor_backend") == "ray" or stage.get("nnodes", 1) > 1 for stage in stages
    )


def require_devices(task: Task, deployment: Deployment, platform: str, count: int) -> None:
    """vLLM-Omni takes numbers beyond the visible devices for physical ones, which may be another job's."""
    overlays = ((deployment.get("platforms") or {}).get(platform) or {}).get("stages") or []
    for index, name in enumerate(task.stages):
        layers = [stage for stage in (*deployment["stages"], *overlays) if stage["stage_id"] == index]
        listed = [str(value) for layer in layers for key, value in entries(layer) if key == "devices"]
        devices = [int(number) for number in re.findall(r"\d+", listed[-1])] if listed else []
        if max(devices, default=0) >= count:
            setting = f"deploy_config gives the {name} stage " if task.deploy_config else f"{name}.devices="
            raise SettingsError(
                f"{setting}{devices}, but this worker sees {count} device(s), numbered from 0. "
                "Give it more, or see the layouts for fewer in docs/hunyuan.md."
            )


def precision(task: Task, name: str) -> Deployment:
    stage = task.stages[name]
    # Upstream's image stage casts to bfloat16 throughout, and fails on weights of another type.
    values = {"dtype": "bfloat16" if name == "dit" else stage.dtype, "quantization": stage.quantization}
    return {key: value for key, value in values.items() if value}


def entries(stage: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A stage's keys, in each of the spellings that vLLM-Omni accepts."""
    yield from stage.items()
    for group in ("engine_args", "engine_extras", "runtime"):
        yield from (stage.get(group) or {}).items()


def without(mapping: Mapping[str, Any], *keys: str) -> Deployment:
    return {key: value for key, value in mapping.items() if key not in keys}


def _stage(task: Task, name: str, batch_size: int) -> Deployment:
    settings = task.stages[name]
    return {
        "devices": ",".join(map(str, settings.devices or [0])),
        "max_num_seqs": settings.batch_size or batch_size,
        "enforce_eager": True,
        **precision(task, name),
        **without(settings.options, *_OWN_OPTIONS),
    }


def _ar_stage(task: Task, head_size: int) -> Deployment:
    stage = _stage(task, "ar", batch_size=8)
    stage.setdefault("enable_prefix_caching", False)
    rope = {"rope_type": "default", "mrope_section": [0, head_size // 4, head_size // 4]}
    stage["hf_overrides"] = {"rope_parameters": rope} | stage.get("hf_overrides", {})
    return stage | _tensor_parallelism(task, "ar", stage)


def _dit_stage(task: Task) -> Deployment:
    stage = _stage(task, "dit", batch_size=1)
    # Left alone, a single rank runs in our process, whose devices may already be another stage's.
    stage.setdefault("distributed_executor_backend", "mp")
    if stage["max_num_seqs"] > 1:
        stage.setdefault("step_execution", True)
        stage.setdefault("diffusion_attention_backend", "TORCH_SDPA")
    parallel = stage.get("parallel_config", {}) | {key: stage.pop(key) for key in _PARALLEL if key in stage}
    return stage | {"parallel_config": parallel | _tensor_parallelism(task, "dit", parallel)}


def _tensor_parallelism(task: Task, name: str, degrees: Deployment) -> Deployment:
    settings = task.stages[name]
    count = len(settings.devices or [0])
    others = settings.options.get("num_replicas", 1) * math.prod(degrees.get(key, 1) for key in _DEGREES)
    if "ulysses_degree" not in degrees and "ring_degree" not in degrees:
        others *= degrees.get("sequence_parallel_size", 1)
    size = degrees.get("tensor_parallel_size") or max(count // others, 1)
    if size * others != count:
        raise SettingsError(
            f"{name}.options asks for {size * others} devices in parallel, but {name}.devices lists {count}."
        )
    return {"tensor_parallel_size": size}
