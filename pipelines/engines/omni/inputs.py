"""One request, as the prompt and the sampling parameters that vLLM-Omni takes."""

import copy
from typing import Any

from pipelines.contract import Request, Size, Thought
from pipelines.engines.omni import handover
from pipelines.hunyuan.settings import sampling_settings
from pipelines.settings import Task
from prompt_utils.errors import RowError
from prompt_utils.hunyuan import Template


class Inputs:
    """Each call builds fresh values, because the engine changes what it is given."""

    def __init__(self, task: Task, template: Template) -> None:
        self.task, self.template = task, template
        self._sampling = sampling_settings(task, template.defaults)

    def prompt(self, request: Request) -> dict[str, Any]:
        prompt: dict[str, Any] = {"prompt": request.prompt}
        rich = {key: copy.deepcopy(value) for key, value in request.rich_inputs.items() if value}
        for key in rich.keys() - {"prompt_token_ids"}:
            if not isinstance(rich[key], dict):
                raise RowError(f"bad {key}: expected a mapping of names to values")
        if self.task.preset.draws and request.messages and len(request.messages) > 1:
            raise RowError("conversation not supported: vLLM-Omni draws from a single user turn")
        if request.images:
            prompt["multi_modal_data"] = {"image": list(request.images)}
        if self.task.dit:
            prompt |= self._for_image_stage(request, rich)
        if self.task.ar and self.task.dit:
            prompt[handover.DECIDE] = lambda text, written: handover.decide(self.template, text, written)
        if self.task.ar:
            prompt["prompt_token_ids"] = self._token_ids(request, rich.pop("prompt_token_ids", None))
            if request.images:
                seed = {"vae_generator_seed": request.seed}
                rich["mm_processor_kwargs"] = seed | rich.get("mm_processor_kwargs", {})
        return prompt | rich

    def asked_size(self, request: Request) -> Size | None:
        return (request.overrides.size or self.task.dit.fixed_size) if self.task.dit else None

    def ar_parameters(self, request: Request) -> dict[str, Any]:
        ar, defaults, preset = self.task.ar, self.template.defaults, self.task.preset
        assert ar
        # vLLM-Omni can be led to a ratio only by way of a rewrite. Other tasks ask for one afterwards.
        picks_size = preset.stop_after == "recaption" and not self.asked_size(request)
        return {
            "seed": request.seed,
            "max_tokens": ar.max_tokens or defaults.get("max_new_tokens") or 512,
            **self._sampling,
            "stop": list(ar.stop or ()),
            "stop_token_ids": list(self.template.decoding(picks_size).stop_ids),
            # The image stage looks for the closing tags in the text.
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "include_stop_str_in_output": preset.draws,
            "extra_args": None if preset.draws else {"ar_task_mode": "comprehension"},
        }

    def dit_parameters(self, request: Request) -> dict[str, Any]:
        dit, defaults, own = self.task.dit, self.template.defaults, request.overrides
        assert dit
        # Left unset, the size is the one that this deployment's AR stage chooses.
        width, height = (None, None) if self.task.ar and not self.asked_size(request) else self.size(request)
        return {
            "seed": request.seed,
            "num_inference_steps": own.steps or dit.steps or defaults.get("diff_infer_steps", 50),
            "guidance_scale": _first(own.guidance, dit.guidance, defaults.get("diff_guidance_scale"), 5.0),
            "width": width,
            "height": height,
        }

    def size(self, request: Request) -> Size:
        buckets = self.template.buckets
        size = self.asked_size(request) or (request.thought and request.thought.size)
        if not size:
            return buckets.snap(request.images[0].size if request.images else (1, 1))
        # Upstream also draws smaller squares, but may snap other sizes to a ratio that the checkpoint lacks.
        return size if size[0] == size[1] else buckets.snap(size)

    def _token_ids(self, request: Request, given: Any) -> list[int]:
        template = self.template
        if given is None:
            messages = None if self.task.preset.draws else request.messages
            placeholders = [template.placeholder()] * len(request.images)
            return list(template.text_prompt(request.prompt, placeholders, messages).ids)
        count = template.config["vocab_size"]
        if not isinstance(given, list) or not all(type(id) is int and 0 <= id < count for id in given):
            raise RowError(f"bad prompt_token_ids: expected a list of integers from 0 to {count - 1}")
        if given.count(template.vocabulary["<img>"]) != len(request.images):
            raise RowError(
                f"bad prompt_token_ids: expected one <img> for each of {len(request.images)} images"
            )
        return given

    def _for_image_stage(self, request: Request, rich: dict[str, Any]) -> dict[str, Any]:
        template, thought = self.template, (None if self.task.ar else request.thought) or Thought()
        if request.overrides.negative_prompt:
            raise RowError("negative_prompt not supported: HunyuanImage-3 has none")
        for key in ("prompt_token_ids",) if self.task.ar else ("prompt_token_ids", "mm_processor_kwargs"):
            if key in rich:
                raise RowError(f"{key} not supported: vLLM-Omni's image stage would drop it")
        if token := template.vocabulary.control_token_in(request.prompt):
            raise RowError(f"control token in the text: vLLM-Omni's image stage would obey {token}")

        width, height = self.size(request)
        images = [template.input_image(template.buckets.index(image.size)) for image in request.images]
        reasoning = template.reasoning(thought.think or None, thought.recaption or None)
        ending = template.image_ending(template.buckets.index((width, height)))
        length = len((template.conversation(request.prompt, images) + reasoning + ending).ids)
        if length > (limit := template.config["max_position_embeddings"]):
            raise RowError(f"prompt too long: {length} tokens with its images, and the model takes {limit}")
        return {
            "use_system_prompt": "custom",
            "system_prompt": template.system_prompt,
            "image_base_size": template.buckets.base,
            "width": width,
            "height": height,
            "extra": {"ar_generated_text": handover.reasoning_text(template, thought)},
        }


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
