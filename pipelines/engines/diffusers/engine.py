"""Stream requests through a pipeline, in batches that shrink when they fail."""

import gc
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from accelerate.utils.memory import clear_device_cache
from PIL import Image

from pipelines.contract import Request, Result
from pipelines.engines.devices import find_devices, is_out_of_memory
from pipelines.engines.diffusers.adapters import changes_encoders, replace_loras
from pipelines.engines.diffusers.arguments import Arguments, Drawing
from pipelines.engines.diffusers.batching import Batcher, default_batch_size
from pipelines.engines.diffusers.compiling import Compiler
from pipelines.engines.diffusers.encoding import Encoders, Unbatchable, UnevenPrompts
from pipelines.engines.diffusers.loading import denoiser_of, load_pipeline, memory_advice, swap_denoiser
from pipelines.engines.diffusers.options import Options, dit_of
from pipelines.engines.diffusers.results import WRONG_SIZE, read_results
from pipelines.engines.diffusers.schedulers import scheduler_for
from pipelines.engines.diffusers.skipping import Skipping
from pipelines.engines.halving import BatchLimit
from pipelines.settings import Task
from prompt_utils.errors import RowError, SettingsError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Failure:
    """An exception without its traceback, whose frames would keep a failed batch in device memory."""

    message: str
    out_of_memory: bool
    refusal: bool  # Pipelines check their arguments with ValueError.


def _assembly(task: Task) -> Hashable:
    """What decides a pipeline's class and its components, beside the settings that a worker loads it by."""
    return task.preset.takes_images, task.conditions, dit_of(task).controlnet


class DiffusersEngine:
    def __init__(self, task: Task) -> None:
        self._devices = find_devices(task.platform, dit_of(task).devices, "dit.devices")
        self._load(task)

    def _load(self, task: Task) -> None:
        self.pipe, self._denoisers = load_pipeline(task, self._devices)
        self._weights, self._own_scheduler = dit_of(task).weights, getattr(self.pipe, "scheduler", None)
        self._encoders = Encoders(self.pipe)
        self._compiler = Compiler(denoiser_of(self.pipe), task)
        self._loras: list[str] | None = []  # None after a change that failed halfway.
        self._vae_dtype = getattr(getattr(self.pipe, "vae", None), "dtype", None)
        self._loaded_for: Hashable = _assembly(task)  # None after a change that failed halfway.

    def stream(self, requests: Iterable[Request], task: Task) -> Iterator[Result]:
        self._use_models(task)
        self._task = task
        if (scheduler := scheduler_for(dit_of(task), self._own_scheduler)) is not None:
            self.pipe.scheduler = scheduler
        self._skipping = Skipping(self.pipe, dit_of(task))
        self._arguments = Arguments(self.pipe, task)
        self._batches = self._encoders.per_row and not self._skipping.draws_alone
        self._limits: dict[int, BatchLimit] = {}  # By pixels per image.
        self._has_drawn = False
        self._use_loras(list(dit_of(task).lora or ()))
        try:
            self._encoders.tokens.refuse_control_tokens(dit_of(task).negative_prompt or "")
        except RowError as error:
            raise SettingsError(f"dit.negative_prompt: {error}") from None
        batcher = Batcher(task.window, self._batch_size)
        for request in requests:
            try:
                drawing = self._plan(request)
            except RowError as error:
                drawing = None
                yield Result(request.key, error=str(error))
            for batch in batcher.add(drawing):
                yield from self._draw(batch)
        for batch in batcher.rest():
            yield from self._draw(batch)

    def close(self) -> None:
        vars(self).clear()
        if torch.accelerator.is_available():
            clear_device_cache(garbage_collection=True)

    def _use_models(self, task: Task) -> None:
        """Another point of the sweep may have other weights, or need another class of pipeline."""
        weights, devices = dit_of(task).weights, self._devices
        if self._loaded_for == _assembly(task) and weights == self._weights:
            return
        if self._loaded_for == _assembly(task) and self._denoisers:
            self._loaded_for = None
            if self._loras != []:
                replace_loras(self.pipe, [])
            self._compiler.follow(None)
            swap_denoiser(self.pipe, self._denoisers, task, devices)
            self._compiler.follow(denoiser_of(self.pipe))
            self._weights, self._loras, self._loaded_for = weights, [], _assembly(task)
        else:
            self.close()
            gc.collect()
            self._devices, self._loaded_for = devices, None
            self._load(task)

    def _use_loras(self, loras: list[str]) -> None:
        if loras != self._loras:
            self._loras = None
            self._compiler.restart()
            replace_loras(self.pipe, loras, Options.of(dit_of(self._task)).unused_weights)
            self._loras = loras
        # Remembered prompts hold for as long as the text encoders are the same.
        self._encoders.forget_unless_made_with(loras if changes_encoders(self.pipe) else [])

    def _plan(self, request: Request) -> Drawing:
        if self._task.preset.takes_images and not request.images:
            raise RowError("no image: img2img needs an input image.")
        drawing = self._arguments.plan(request)
        for text in (drawing.prompt, request.overrides.negative_prompt or ""):
            self._encoders.tokens.refuse_control_tokens(text)
        return drawing

    def _batch_size(self, drawing: Drawing) -> int:
        if not self._batches or drawing.group is None:
            return 1
        return self._limit(drawing.pixels).size

    def _limit(self, pixels: int) -> BatchLimit:
        wanted = dit_of(self._task).batch_size or default_batch_size(pixels, self._task.platform)
        return self._limits.setdefault(pixels, BatchLimit(wanted))

    def _draw(self, batch: list[Drawing]) -> Iterator[Result]:
        while batch:
            size = self._batch_size(batch[0])
            part, batch = batch[:size], batch[size:]
            try:
                outcome = self._attempt(part)
            except UnevenPrompts as uneven:
                labels = uneven.labels
            else:
                yield from self._recover(part, outcome) if isinstance(outcome, _Failure) else outcome
                continue
            alike: dict[Hashable, list[Drawing]] = defaultdict(list)
            for label, drawing in zip(labels, part, strict=True):
                alike[label].append(drawing)
            for drawings in alike.values():
                yield from self._draw(drawings)

    def _recover(self, batch: list[Drawing], failure: _Failure) -> Iterator[Result]:
        if len(batch) == 1:
            if not (failure.refusal and self._has_drawn):
                self._require_a_working_pipeline()
            if failure.out_of_memory:
                self._limit(batch[0].pixels).restore()
            cause = "out of memory" if failure.out_of_memory else "drawing failed"
            yield Result(batch[0].request.key, error=f"{cause}: {failure.message}")
        elif failure.out_of_memory:
            self._limit(batch[0].pixels).halve(len(batch))
            yield from self._draw(batch)
        else:
            any_failed = False
            for drawing in batch:
                for result in self._draw([drawing]):
                    any_failed |= result.error is not None
                    yield result
            if not any_failed:
                log.warning("These rows work alone but not in a batch. Drawing one at a time from now on.")
                self._batches = False

    def _require_a_working_pipeline(self) -> None:
        """A row is to blame only if a plain one can still be drawn."""
        size = dit_of(self._task).fixed_size or self._arguments.default_size
        images = [Image.new("RGB", size, "gray")] if self._task.preset.takes_images else []
        plain = Request((0, 0), 0, "a circle", images)
        for role in self._task.conditions:
            setattr(plain, role, Image.new("L" if role == "mask" else "RGB", size, "white"))
        failure = self._attempt([self._arguments.plan(plain)])
        if not isinstance(failure, _Failure):
            return
        name = type(self.pipe).__name__
        if self._has_drawn:
            raise RuntimeError(f"{name} has stopped working: {failure.message}")
        if failure.out_of_memory:
            raise SettingsError(
                f"One image does not fit in memory at this dit.size. {memory_advice(self._task)}\n"
                f"{failure.message}"
            )
        # A part from another family of models fails with whatever error its first tensor meets.
        suspects = ("controlnet", "scheduler", "cache")
        parts = [f"dit.{part}" for part in suspects if getattr(dit_of(self._task), part)]
        advice = f"\nCheck that {' and '.join(parts)} can go with this dit.model." * bool(parts)
        kind = SettingsError if failure.refusal or parts else RuntimeError
        raise kind(f"{name} cannot draw with these dit settings: {failure.message}{advice}")

    def _attempt(self, batch: list[Drawing]) -> list[Result] | _Failure:
        try:
            with self._compiler.next_call(eager=self._skipping.hooks_blocks):
                results = self._call(batch)
        except (UnevenPrompts, torch.AcceleratorError):
            raise
        except Exception as error:
            log.warning("A batch of %d failed.", len(batch), exc_info=True)
            message = str(error) or type(error).__name__
            failure = _Failure(message, is_out_of_memory(error), isinstance(error, ValueError))
        else:
            wrong_size = str(results[0].error).startswith(WRONG_SIZE)
            if wrong_size and batch[0].request.overrides.size is None and not self._has_drawn:
                raise SettingsError(f"dit.size: {results[0].error} Choose another, or remove it.")
            self._has_drawn = True
            return results
        self._tidy_up(failure)
        if self._compiler.active and not (failure.out_of_memory or failure.refusal):
            self._compiler.give_up()
            return self._attempt(batch)
        return failure

    def _call(self, batch: list[Drawing]) -> list[Result]:
        self._encoders.begin(len(batch))
        # Some schedulers ignore the generators and take noise from the global one.
        torch.manual_seed(batch[0].request.seed)
        before = self._global_noise_state()
        with self._skipping.applied(len(batch)) as callback:
            output = self.pipe(**self._arguments.for_batch(batch), **callback)
        if len(batch) > 1 and not torch.equal(before, self._global_noise_state()):
            raise Unbatchable("This pipeline shares its noise between the rows of a batch.")
        return read_results(output, batch, self._encoders.readings())

    def _global_noise_state(self) -> torch.Tensor:
        states = [torch.get_rng_state()]
        for device in self._devices:
            if device.type != "cpu":
                states.append(torch.get_device_module(device).get_rng_state(device))
        return torch.cat(states)

    def _tidy_up(self, failure: _Failure) -> None:
        """Do what the pipeline would have done, had its call reached the end."""
        if self._vae_dtype and self.pipe.vae.dtype != self._vae_dtype:
            self.pipe.vae.to(self._vae_dtype)  # SDXL decodes in float32, then changes back.
        self.pipe.maybe_free_model_hooks()
        if failure.out_of_memory:
            self._encoders.forget()
            clear_device_cache(garbage_collection=True)
