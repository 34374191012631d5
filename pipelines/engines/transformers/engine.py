"""Send each call down the fastest path that is right for it."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

from pipelines.contract import Request, Result
from pipelines.engines.chat.adapter import Adapter
from pipelines.engines.chat.calls import Call, Completion
from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.session import Session
from pipelines.engines.devices import free_memory
from pipelines.engines.transformers.continuous import ContinuousDecoder
from pipelines.engines.transformers.grammar import Grammars
from pipelines.engines.transformers.loading import load
from pipelines.engines.transformers.narrowing import drop_unpacked_weights
from pipelines.engines.transformers.packing import PackedModel
from pipelines.engines.transformers.padded import PaddedDecoder
from pipelines.engines.transformers.pictures import unknown_arguments
from pipelines.engines.transformers.rows import TokenSampler
from pipelines.settings import Task
from prompt_utils.errors import RowError, SettingsError


class TransformersEngine:
    def __init__(self, task: Task) -> None:
        assert task.ar is not None
        self._checkpoint = Checkpoint(task)
        self._grammars = Grammars(self._checkpoint)
        self._session(task)  # Refuse bad settings before the weights are fetched.
        if unknown := unknown_arguments(
            self._checkpoint.chat, task.ar.options.get("mm_processor_kwargs", {})
        ):
            raise SettingsError(
                f"ar.options.mm_processor_kwargs: this model's image processor has no {unknown}."
            )
        self.model: Any = None
        self.packed: PackedModel | None = None
        self._adapter: Adapter | None = None
        self._adapted: Any = None  # peft's handle on the layers that it has put into the model.
        self._prepare_model(task)

    def stream(self, requests: Iterable[Request], task: Task) -> Iterator[Result]:
        assert task.ar is not None
        session = self._session(task)
        self._prepare_model(task)
        sampler = TokenSampler(
            self.model, session.generation, task.ar.options.get("sampling", {}), self._grammars
        )
        batch = task.ar.batch_size or min(task.window, 128 if task.platform == "cpu" else 256)
        padded = PaddedDecoder(
            self.model, self._checkpoint, sampler, task.ar.batch_size or min(batch, 32), task.window
        )
        if self.packed is None:
            return session.stream(requests, padded)
        continuous = ContinuousDecoder(self.packed, self._checkpoint, sampler, batch)
        return session.stream(requests, _EitherDecoder(continuous, padded))

    def close(self) -> None:
        if self.model is not None:
            device = self.model.device
            self.model = self.packed = self._adapter = self._adapted = None
            gc.collect()  # Else a model with hooks is freed too late to give its memory back to the card.
            free_memory(device)

    def _session(self, task: Task) -> Session:
        if task.ar and task.ar.json_schema:
            try:
                self._grammars.matcher(task.ar.json_schema)
            except RowError as error:
                raise SettingsError(f"ar.json_schema cannot be used: {error}") from None
        return Session(self._checkpoint, task)

    def _prepare_model(self, task: Task) -> None:
        """Load the base model, unless the one that is here can take this task's adapter."""
        assert task.ar is not None
        adapter = Adapter.find(task.ar.lora) if task.ar.lora else None
        if self.model is not None and adapter == self._adapter:
            return
        if any(each and each.changes_base for each in (adapter, self._adapter)):
            self.close()
        if self.model is None:
            self.model = load(self._checkpoint, task, plain_layers=bool(adapter and adapter.changes_base))
            # A model that is told which attention to use gets it, through `generate`.
            self.packed = None if "attn_implementation" in task.ar.options else PackedModel.adopt(self.model)
        if self._adapted:
            self._adapted.unload()
            vars(self.model).pop("peft_config", None)
        try:
            self._adapter, self._adapted = adapter, adapter.attach(self.model) if adapter else None
        except SettingsError:
            self.close()  # Some of its layers may be in the model.
            raise
        drop_unpacked_weights(self.model)


class _EitherDecoder:
    def __init__(self, continuous: ContinuousDecoder, padded: PaddedDecoder) -> None:
        self._continuous = continuous
        self._padded = padded

    @property
    def room(self) -> int:
        return self._continuous.room - len(self._padded)

    def add(self, call: Call) -> None:
        (self._continuous if self._continuous.accepts(call) else self._padded).add(call)

    def step(self) -> list[Completion]:
        return self._padded.step() if len(self._padded) else self._continuous.step()
