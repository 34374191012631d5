"""A running AsyncOmni, with its event loop on a thread of its own."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import yaml

from pipelines.engines.omni import deploy_file, deployment, handover, loading, loopback
from pipelines.settings import Task
from prompt_utils.errors import RowError

T = TypeVar("T")

_DEATH_NOTICE_S = 3


class Service:
    def __init__(self, task: Task, checkpoint: Path, head_size: int) -> None:
        timeouts = deployment.timeouts(task)
        # vLLM reads these as it is imported, here and in every stage's process.
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(timeouts["stage_init_timeout"]))
        from vllm_omni import AsyncOmni
        from vllm_omni.platforms import current_omni_platform as platform

        self.deployment = deploy_file.load(task) if task.deploy_config else deployment.render(task, head_size)
        if deployment.is_one_node(self.deployment):
            deployment.require_devices(
                task, self.deployment, platform.device_name, platform.get_device_count()
            )
            os.environ.update(loopback.ENVIRONMENT)
        if task.ar and task.dit:
            _decide_each_handover()
        for name, stage in zip(task.stages, self.deployment["stages"], strict=True):
            stage[deployment.EXTENSION_KEY] = f"{__package__}.{name}_worker.Extension"
        self._folder = tempfile.TemporaryDirectory(prefix="genbatch-omni-")
        path = Path(self._folder.name, "deploy.yaml")
        path.write_text(yaml.safe_dump(self.deployment, sort_keys=False))
        print(f"vLLM-Omni deploy file:\n{path.read_text()}", flush=True)
        with loading.in_workers(task, path.parent):
            self._omni = AsyncOmni(
                model=str(checkpoint),
                deploy_config=str(path),
                trust_remote_code=task.trust_remote_code,
                **timeouts,
            )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="omni", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def generate(
        self, prompt: dict[str, Any], ar: dict[str, Any] | None, dit: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Outputs under "text" and "image". A failure that leaves the stages alive is a RowError."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind
        from vllm.v1.engine.exceptions import EngineDeadError
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        try:
            stages = {"text": SamplingParams(**ar, output_kind=RequestOutputKind.FINAL_ONLY)} if ar else {}
            stages |= {"image": OmniDiffusionSamplingParams(**dit)} if dit else {}
            stream = self._omni.generate(
                prompt, sampling_params_list=list(stages.values()), output_modalities=list(stages)
            )
            outputs = {output.final_output_type: output async for output in stream}
            for kind in stages:
                if kind not in outputs or outputs[kind].error:
                    raise RuntimeError(outputs[kind].error if kind in outputs else f"no {kind} came back")
            return outputs
        except EngineDeadError:
            raise
        except Exception as error:
            # A dying stage fails its requests before its health shows it, and no row is to blame.
            if "Executor shut down" in str(error):
                raise EngineDeadError(str(error)) from error
            await asyncio.sleep(_DEATH_NOTICE_S)
            await self._omni.check_health()
            raise RowError(f"vLLM-Omni failed the request: {error}") from error

    def check_health(self) -> None:
        """Raise if a stage has died, which requests that are waiting for it may never notice."""
        self.submit(self._omni.check_health()).result()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.submit(_cancel_tasks()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._omni.shutdown()
        self._loop.close()
        self._folder.cleanup()


@cache
def _decide_each_handover() -> None:
    from vllm_omni.model_executor.stage_input_processors import hunyuan_image3 as bridges

    bridges.ar2diffusion = handover.with_decision(bridges.ar2diffusion)


async def _cancel_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=5)  # A dead stage never confirms an abort.
