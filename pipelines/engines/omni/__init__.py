"""HunyuanImage-3 on vLLM-Omni: the AR stage, the image stage, or both with the AR's KV handed over."""

from pipelines.contract import Engine, EngineKind
from pipelines.engines.omni import deploy_file, deployment
from pipelines.engines.omni.preview import preview
from pipelines.hunyuan.settings import check_settings
from pipelines.settings import Task
from prompt_utils.errors import SettingsError


def _check(task: Task) -> None:
    check_settings(task, "omni")
    for setting in ("cache", "guidance_until"):
        if getattr(task.dit, setting, None) is not None:
            raise SettingsError(f"The omni engine cannot honour dit.{setting}. Use dit.engine=native.")
    if task.dit and (task.dit.batch_size or 1) > 1 and task.preset.takes_images:
        raise SettingsError("vLLM-Omni edits one image at a time. Set dit.batch_size=1.")
    # A CPU is only ever a login node or a test rig, where float32 is the job's default and nobody's choice.
    if task.dit and task.dit.dtype not in (None, "bfloat16") and task.platform != "cpu":
        raise SettingsError("vLLM-Omni's image stage computes in bfloat16 only. Leave dit.dtype unset.")
    if task.platform == "mps":
        raise SettingsError("vLLM-Omni does not run on mps. Use ar.engine=native dit.engine=native.")
    deployment.check(task)
    if task.deploy_config:
        deploy_file.check(task)
    if not task.trust_remote_code:
        raise SettingsError(
            "vLLM-Omni cannot load HunyuanImage-3 without running the checkpoint's own Python code. "
            "Allow that with trust_remote_code=true, or run none with ar.engine=native dit.engine=native."
        )


def _joins_stages(task: Task) -> bool:
    """Whether a deployment that hands its KV over also draws what was asked for."""
    ar, dit = task.ar, task.dit
    if not (ar and dit and task.preset.sections) or deployment.own_option(task, "kv_reuse") is False:
        return False
    if (ar.model, ar.revision) != (dit.model, dit.revision):
        return False
    # Upstream loses the AR's size without an input image, and reaches a size only through a rewrite.
    return bool(dit.fixed_size) or (task.preset.takes_images and task.preset.stop_after == "recaption")


def _load(task: Task) -> Engine:
    from pipelines.engines.omni.engine import OmniEngine

    return OmniEngine(task)


KIND = EngineKind(
    stages=("ar", "dit"),
    load=_load,
    check=_check,
    check_typed=deployment.refuse_overruled,
    preview=preview,
    joins_stages=_joins_stages,
    draws_with_system_prompt=True,
    # Its AR stage embeds the ids itself, and would drop prompt_embeds.
    rich_inputs=("prompt_token_ids", "additional_information", "mm_processor_kwargs"),
    neutral_options=deployment.NEUTRAL_OPTIONS,
    computes_with=("vllm-omni", "vllm"),
    library="vllm_omni",
    extra="omni",
)
