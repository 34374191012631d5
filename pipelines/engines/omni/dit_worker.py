"""Our changes to the image stage's workers. vLLM-Omni imports this in each, before it sets up its device."""

from typing import Any

from vllm_omni.diffusion.models.hunyuan_image3 import HunyuanImage3Pipeline as Pipeline
from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker

from pipelines.engines.omni.handover import NOT_FINITE, RECOMPUTE
from pipelines.engines.omni.loading import noting_out_of_memory, with_plain_names
from pipelines.engines.omni.loopback import confine_rendezvous

# A whole request goes through the first. With dit.batch_size above 1, it begins and ends with the others.
_forward, _prepare_encode, _post_decode = Pipeline.forward, Pipeline.prepare_encode, Pipeline.post_decode


class Extension:
    """The import does the work, as in the AR stage."""


def _drop_unfit_kv(prompt: dict[str, Any], sampling: Any) -> None:
    """It has been received by now, and so does not stay in shared memory."""
    if prompt.get("extra", {}).get(RECOMPUTE):
        sampling.past_key_values = None


def _flag_overflow(result: Any) -> Any:
    """The conversion to bytes that follows would turn NaN into black."""
    if not result.output["payload"]["image"].isfinite().all():
        result.output["metadata"][NOT_FINITE] = True
    return result


def forward(pipeline: Any, request: Any, *arguments: Any, **options: Any) -> Any:
    _drop_unfit_kv(request.prompts[0], request.sampling_params)
    return _flag_overflow(_forward(pipeline, request, *arguments, **options))


def prepare_encode(pipeline: Any, state: Any, **options: Any) -> Any:
    _drop_unfit_kv(state.prompt, state.sampling)
    return _prepare_encode(pipeline, state, **options)


def post_decode(pipeline: Any, state: Any, **options: Any) -> Any:
    return _flag_overflow(_post_decode(pipeline, state, **options))


confine_rendezvous()
Pipeline.forward, Pipeline.prepare_encode, Pipeline.post_decode = forward, prepare_encode, post_decode
Pipeline.load_weights = with_plain_names(Pipeline.load_weights)
DiffusionWorker.load_model = noting_out_of_memory("dit")(DiffusionWorker.load_model)
