"""Loads the model once, and passes rows through whichever stages a task has."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch

from pipelines.contract import Request, Result
from pipelines.engines.devices import find_devices, require_main_memory, weights_must_fit
from pipelines.engines.folders import checkpoint_folder
from pipelines.engines.native.flow import Flow
from pipelines.engines.native.options import Options
from pipelines.engines.native.painter import Painter
from pipelines.engines.native.rows import Intake, Row
from pipelines.engines.native.script import Script
from pipelines.engines.native.writer import Writer
from pipelines.engines.weights import compute_dtype
from pipelines.hunyuan.attention import Cache
from pipelines.hunyuan.config import Config
from pipelines.hunyuan.inventory import HunyuanImage3
from pipelines.hunyuan.model import Model
from pipelines.hunyuan.prompt import Prompt, prefill
from pipelines.hunyuan.weights import INDEX_FILE, SafetensorsFolder, Source
from pipelines.settings import Task
from prompt_utils.errors import SettingsError
from prompt_utils.hunyuan import FILES, Template

_WRITING_BATCH, _DRAWING_BATCH = 32, 2
_WEIGHT_FILES = ("*.safetensors", INDEX_FILE)


class NativeEngine:
    def __init__(self, task: Task, source: Source | None = None) -> None:
        """`source` stands in for the checkpoint's weight files."""
        name, stage = next(iter(task.stages.items()))
        self._folder = checkpoint_folder(task, only=FILES)
        # The settings may be refused, so they are read before any weights.
        raw = Script(task, Template(self._folder, task.preset, task.system_prompt)).template.config
        config = Config.parse(raw)
        devices = find_devices(task.platform, stage.devices, f"{name}.devices")
        if task.platform == "cpu":  # It plays every device, so that a layout can be rehearsed.
            devices *= len(stage.devices or [0])
        if len(devices) > len(config.layers):
            raise SettingsError(
                f"The model has {len(config.layers)} layers, so it cannot use {len(devices)} devices."
            )
        stored = getattr(torch, raw.get("dtype") or raw.get("torch_dtype") or "bfloat16")
        dtype = getattr(torch, stage.dtype) if stage.dtype else compute_dtype(devices[0], stored)
        fp8, inventory = stage.quantization == "fp8", HunyuanImage3(config)
        if source is None:
            source = SafetensorsFolder(checkpoint_folder(task, only=FILES + _WEIGHT_FILES))
            if source.is_quantized:
                raise SettingsError(
                    f"{name}.model={stage.model} is quantized. Use the original weights, "
                    f"with {name}.quantization=fp8."
                )
            inventory.require_match(source, task)
        self._size = inventory.size_in_bytes(dtype, fp8)
        with self._must_fit(task):
            if task.platform == "cpu":
                require_main_memory(self._size)
            self.model = Model(source, config, devices, dtype, fp8, Options.of(task).compile)
        self._opening = Cache()

    @torch.inference_mode()
    def stream(self, requests: Iterable[Request], task: Task) -> Iterator[Result]:
        model, options = self.model, Options.of(task)
        script = Script(task, Template(self._folder, task.preset, task.system_prompt))
        with self._must_fit(task):
            model.load_parts(draws=bool(task.dit), takes_images=task.preset.takes_images)
            opening = self._open(script.template)
        drawing = (task.dit.batch_size or _DRAWING_BATCH) if task.dit else 0
        room = max(1, task.window - drawing * len(model.decoder.devices))
        writing = (task.ar.batch_size or min(_WRITING_BATCH, room)) if task.ar else 0

        def write(rows: Iterator[Row], batch_size: int) -> Iterator[Row]:
            writer = Writer(model.decoder, script, opening, keeps_caches=bool(task.dit) and options.kv_reuse)
            return writer.stream(rows, batch_size)

        intake = Intake(model, script.template, options, opening)
        draw = Painter(model, script, options).stream if task.dit else None
        yield from Flow(requests, intake, write if task.ar else None, draw).stream((writing, drawing))

    def close(self) -> None:
        if hasattr(self, "model"):
            on_cpu = self.model.device.type == "cpu"
            del self.model, self._opening
            gc.collect()
            if not on_cpu:
                torch.accelerator.empty_cache()

    def _must_fit(self, task: Task) -> AbstractContextManager[None]:
        def for_each_stage(setting: str) -> str:
            return " ".join(f"{name}.{setting}" for name in task.stages)

        name, stage = next(iter(task.stages.items()))
        ways = {
            f"list more devices, as in {for_each_stage('devices=[0,1,2]')}": task.platform != "cpu",
            f"set {for_each_stage('dtype=bfloat16')}": stage.dtype == "float32",
            f"set {for_each_stage('quantization=fp8')}": not stage.quantization,
            "use a machine with more memory": True,
        }
        advice = ", or ".join(way for way, helps in ways.items() if helps)
        return weights_must_fit(
            f"{name}.model={stage.model}", f"It takes {self._size / 1e9:.0f} GB: {advice}."
        )

    def _open(self, template: Template) -> Cache:
        """The cache of the system prompt, from which every row starts."""
        ids = template.conversation("").ids
        if ids != self._opening.ids:
            (self._opening,), _ = prefill(self.model.decoder, [Prompt(ids)], [Cache()])
        return self._opening
