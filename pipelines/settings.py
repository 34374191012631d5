"""What a job asks of its stages. None always means the checkpoint's own default."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any

from prompt_utils.presets import Preset


@dataclass
class StageSettings:
    """Which weights to load and where. Sweep points that agree on these share one loaded engine."""

    model: str | None = None
    revision: str | None = None  # The plan pins this: to a hub id's commit, or to what a server reports.
    engine: str | None = None
    base_url: str | None = None  # The server of the openai engine.
    dtype: str | None = None  # float32, bfloat16 or float16
    quantization: str | None = None
    devices: list[int] | None = None  # Indices among the devices that this worker sees.
    batch_size: int | None = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class ArSettings(StageSettings):
    max_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy.
    top_p: float | None = None
    top_k: int | None = None
    stop: list[str] | None = None
    system_prompt: str | None = None
    system_prompt_file: str | None = None  # The plan reads it into `system_prompt`.
    json_schema: str | None = None  # The schema as JSON text.
    choices: list[str] | None = None  # Weigh these answers' first tokens instead of writing a reply.
    logprobs: int | None = None  # Store each token's log-probability, and those of this many likeliest.
    lora: str | None = None  # A PEFT adapter's folder or hub id.
    instruction: str | None = None  # Asks for the rewrite, in place of the built-in wording.


@dataclass
class DitSettings(StageSettings):
    steps: int | None = None
    guidance: float | None = None
    size: str | None = None  # WxH or auto
    negative_prompt: str | None = None
    strength: float | None = None
    lora: list[str] | None = None  # Each a file, folder or hub id, with an optional `:scale`.
    weights: str | None = None  # A denoiser's folder, file or hub id, in place of the model's own.
    controlnet: str | None = None  # A folder or hub id.
    scheduler: str | None = None  # A class of diffusers.
    cache: str | None = None  # A step cache's name, and then any `:parameter=value`.
    guidance_until: float | None = None  # The share of the steps that have a negative branch.

    @property
    def added_models(self) -> dict[str, str]:
        """By setting, the whole models that are put into `model`'s pipeline."""
        named = {"weights": self.weights, "controlnet": self.controlnet}
        return {name: source for name, source in named.items() if source}

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """(width, height), or None when the AR stage, the input image or the checkpoint decides."""
        if self.size in (None, "auto"):
            return None
        width, height = str(self.size).split("x")
        return int(width), int(height)


@dataclass(frozen=True)
class Task:
    """One engine's share of a job. A stage is None when this engine does not run it."""

    preset: Preset
    ar: ArSettings | None = None
    dit: DitSettings | None = None
    system_prompt: str | None = None  # `ar.system_prompt`, also where only the image stage runs.
    platform: str = "cpu"
    window: int = 64  # The most requests that an engine may hold at once, unless its batch is larger.
    shares_devices: bool = False  # Whether the other stage's engine needs room on the same devices.
    trust_remote_code: bool = False
    deploy_config: str | None = None
    began: date = field(default_factory=date.today)  # The run's first day, for templates that write a date.
    needs_variety: bool = False  # Whether only the AR stage's sampling can make a row's samples differ.
    conditions: tuple[str, ...] = ()  # Which of `mask` and `control` every request has.
    may_get_lora: bool = False  # Whether another point of the sweep may have an `ar.lora`.

    @property
    def stages(self) -> dict[str, StageSettings]:
        return {name: stage for name, stage in (("ar", self.ar), ("dit", self.dit)) if stage}

    @property
    def reads_pictures(self) -> bool:
        return self.preset.takes_images or bool(self.conditions)

    @property
    def topology(self) -> str:
        return "_".join(self.stages)

    @property
    def devices_used(self) -> int:
        return len({device for stage in self.stages.values() for device in stage.devices or [0]})

    @property
    def devices_needed(self) -> int:
        return 1 + max(
            (device for stage in self.stages.values() for device in stage.devices or ()), default=0
        )
