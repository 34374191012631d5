"""What each stage reads for a request, and the settings that it runs with. No torch."""

from dataclasses import dataclass
from typing import Any

from pipelines.contract import Request, Size, Thought
from pipelines.hunyuan.settings import sampling_settings
from pipelines.settings import Task
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.hunyuan import Template, Tokens


@dataclass(frozen=True)
class Brief:
    """One image to draw."""

    tokens: Tokens  # Up to the last <img>.
    size: Size
    steps: int
    guidance: float
    warnings: list[str]


class Script:
    def __init__(self, task: Task, template: Template) -> None:
        self.task, self.template = task, template
        self.max_length: int = self.setting(None, "max_length", template.config["max_position_embeddings"])
        self.sampling = sampling_settings(task, template.defaults)
        # A size is always chosen, so that the reasoning is the same whether or not it gets used.
        self.decoding = template.decoding(picks_size=True)
        if task.dit and task.dit.guidance_until is not None and not self.is_guided(task.dit.guidance):
            raise SettingsError(
                "dit.guidance_until: this model runs no negative branch with these settings, "
                "so there is none to skip. Remove it."
            )

    def setting(self, given: Any, checkpoint_key: str, fallback: Any) -> Any:
        values = (given, self.template.defaults.get(checkpoint_key), fallback)
        return next(value for value in values if value is not None)

    def steps(self, given: int | None) -> int:
        return int(self.setting(given, "diff_infer_steps", 50))

    def guidance(self, given: float | None) -> float:
        return float(self.setting(given, "diff_guidance_scale", 5.0))

    def is_guided(self, guidance: float | None) -> bool:
        """A distilled model takes the scale as an input instead."""
        return self.guidance(guidance) > 1 and not self.template.config.get("cfg_distilled")

    def to_write(self, request: Request) -> Tokens:
        tokens = self.template.text_prompt(request.prompt, self._images(request), request.messages)
        return self._fitting(tokens, spare=1)

    def to_draw(self, request: Request, thought: Thought) -> Brief:
        template, dit, own = self.template, self.task.dit, request.overrides
        assert dit
        if own.negative_prompt:
            raise RowError("negative_prompt not supported: HunyuanImage-3 has none")
        asked = own.size or dit.fixed_size
        ratio = template.buckets.index(
            asked or thought.size or (request.images[0].size if request.images else (1, 1))
        )
        size = template.buckets.sizes[ratio]
        tokens = template.conversation(request.prompt, self._images(request), request.messages)
        tokens += template.reasoning(thought.think or None, thought.recaption or None)
        warnings = []
        if asked and asked != size:
            warnings.append("size changed: {}x{} became the model's {}x{}".format(*asked, *size))
        return Brief(
            tokens=self._fitting(tokens + template.image_ending(ratio)),
            size=size,
            steps=self.steps(own.steps or dit.steps),
            guidance=self.guidance(dit.guidance if own.guidance is None else own.guidance),
            warnings=warnings,
        )

    def _images(self, request: Request) -> list[Tokens]:
        return [
            self.template.input_image(self.template.buckets.index(image.size)) for image in request.images
        ]

    def _fitting(self, tokens: Tokens, spare: int = 0) -> Tokens:
        if len(tokens.ids) + spare > self.max_length:
            raise RowError(
                f"prompt too long: {len(tokens.ids)} tokens with its images, "
                f"and the model takes {self.max_length}"
            )
        return tokens
