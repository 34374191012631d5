"""Keep vLLM-Omni's stages full, and turn what they return into results."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from pipelines.contract import Request, Result, Size, Thought
from pipelines.engines.folders import checkpoint_folder
from pipelines.engines.omni import handover
from pipelines.engines.omni.inputs import Inputs
from pipelines.engines.omni.service import Service
from pipelines.hunyuan.config import Config
from pipelines.hunyuan.inventory import HunyuanImage3
from pipelines.hunyuan.weights import SafetensorsFolder
from pipelines.settings import Task
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.hunyuan import Template
from prompt_utils.hunyuan.vocabulary import SECTION_TAGS

_HEALTH_INTERVAL_S = 2


class OmniEngine:
    def __init__(self, task: Task) -> None:
        self._checkpoint = checkpoint_folder(task)
        template = self._inputs(task).template
        _check_weights(task, self._checkpoint, template.config)
        self._service = Service(task, self._checkpoint, template.config["attention_head_dim"])

    def stream(self, requests: Iterable[Request], task: Task) -> Iterator[Result]:
        inputs, waiting = self._inputs(task), iter(requests)
        stages = self._service.deployment["stages"]
        batches = [stage.get("max_num_seqs", 1) * stage.get("num_replicas", 1) for stage in stages]
        # One more than the stages run at once, and no more: each thought's KV waits in memory to be drawn.
        room = min(sum(batches) + 1, max(task.window, *batches))
        running: set[Future[Result]] = set()
        try:
            while True:
                request = next(waiting, None) if len(running) < room else None
                if request:
                    running.add(self._service.submit(self._sample(inputs, request)))
                elif not running:
                    return
                finished, running = wait(running, 0 if request else _HEALTH_INTERVAL_S, FIRST_COMPLETED)
                # Results go first, so that they are saved even if a stage has just died.
                for future in sorted(finished, key=lambda future: future.exception() is not None):
                    yield future.result()
                if not (request or finished):
                    self._service.check_health()
        finally:
            for future in running:
                future.cancel()

    def close(self) -> None:
        self._service.close()

    def _inputs(self, task: Task) -> Inputs:
        template = Template(self._checkpoint, task.preset, task.system_prompt)
        token = template.vocabulary.control_token_in(task.system_prompt or "", keep=SECTION_TAGS)
        if task.dit and token:
            raise SettingsError(f"ar.system_prompt holds {token}, which vLLM-Omni's image stage would obey.")
        return Inputs(task, template)

    async def _sample(self, inputs: Inputs, request: Request) -> Result:
        task, result = inputs.task, Result(request.key)
        try:
            outputs = await self._service.generate(
                inputs.prompt(request),
                inputs.ar_parameters(request) if task.ar else None,
                inputs.dit_parameters(request) if task.dit else None,
            )
            if task.ar:
                _record_reply(result, inputs.template, outputs["text"])
            if task.ar and task.dit:
                # It raises for a thought that the image stage could not be given.
                handover.reasoning_text(inputs.template, Thought(result.think, result.recaption))
            if task.dit:
                _record_image(result, outputs["image"], inputs.asked_size(request))
            elif task.preset.draws:
                result.size = await self._chosen_size(inputs, request, outputs["text"].outputs[0].token_ids)
        except RowError as error:
            result.error = str(error)
        return result

    async def _chosen_size(self, inputs: Inputs, request: Request, written: Sequence[int]) -> Size:
        """The ratio that ended the reasoning, or else the likeliest one once the reasoning is closed."""
        template, vocabulary = inputs.template, inputs.template.vocabulary
        if written[-1] not in vocabulary.ratio_ids:
            prompt = inputs.prompt(request)
            prompt["prompt_token_ids"] += template.closed(written)
            greedy = {"max_tokens": 1, "temperature": 0, "allowed_token_ids": list(vocabulary.ratio_ids)}
            written = (await self._service.generate(prompt, greedy))["text"].outputs[0].token_ids
        return template.buckets.sizes[vocabulary.ratio_ids.index(written[-1])]


def _check_weights(task: Task, checkpoint: Path, raw_config: dict[str, Any]) -> None:
    """vLLM-Omni fills one tensor from all the experts, and so does not notice that some are missing."""
    files = SafetensorsFolder(checkpoint)
    try:
        config = Config.parse(raw_config)
    except SettingsError:
        return  # We know the tensors of the released architecture only.
    if files.stored and not files.is_quantized:
        HunyuanImage3(config).require_match(files, task)


def _record_reply(result: Result, template: Template, output: Any) -> None:
    completion = output.outputs[0]
    reply = template.parse(completion.text, cut=completion.finish_reason == "length")
    result.think, result.recaption, result.text = reply.think, reply.recaption, reply.text
    result.reply, result.warnings = completion.text, reply.warnings
    result.finish_reason = completion.finish_reason
    result.prompt_tokens, result.output_tokens = len(output.prompt_token_ids), len(completion.token_ids)


def _record_image(result: Result, output: Any, asked: Size | None) -> None:
    if output.multimodal_output.get("metadata", {}).get(handover.NOT_FINITE):
        raise RowError("image overflowed: it holds NaN or infinity")
    result.image = image = output.images[0]
    if asked and image.size != asked:
        warning = "size changed: {}x{} became the model's {}x{}".format(*asked, *image.size)
        result.warnings = (*result.warnings, warning)
