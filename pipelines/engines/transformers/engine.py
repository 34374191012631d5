"""Send each call down the fastest path that is right for it."""

import gc
from collections.abc import Iterable, Iterator

from pipelines.contract import Request, Result
from pipelines.engines.chat.calls import Call, Completion
from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.session import Session
from pipelines.engines.devices import free_memory
from pipelines.engines.transformers.continuous import ContinuousDecoder
from pipelines.engines.transformers.loading import load
from pipelines.engines.transformers.packing import PackedModel
from pipelines.engines.transformers.padded import PaddedDecoder
from pipelines.engines.transformers.pictures import unknown_arguments
from pipelines.engines.transformers.rows import Picker
from pipelines.settings import Task
from prompt_utils.errors import SettingsError


class TransformersEngine:
    def __init__(self, task: Task) -> None:
        assert task.ar is not None
        self._checkpoint = Checkpoint(task)
        Session(self._checkpoint, task)  # Refuse bad settings before the weights are fetched.
        if unknown := unknown_arguments(
            self._checkpoint.chat, task.ar.options.get("mm_processor_kwargs", {})
        ):
            raise SettingsError(
                f"ar.options.mm_processor_kwargs: this model's image processor has no {unknown}."
            )
        self.model = load(self._checkpoint, task)
        # A model that is told which attention to use gets it, through `generate`.
        self.packed = None if "attn_implementation" in task.ar.options else PackedModel.adopt(self.model)

    def stream(self, requests: Iterable[Request], task: Task) -> Iterator[Result]:
        assert task.ar is not None
        session = Session(self._checkpoint, task)
        picker = Picker(self.model, session.generation, task.ar.options.get("sampling", {}))
        batch = task.ar.batch_size or min(task.window, 128 if task.platform == "cpu" else 256)
        padded = PaddedDecoder(
            self.model, self._checkpoint, picker, task.ar.batch_size or min(batch, 32), task.window
        )
        if self.packed is None:
            return session.stream(requests, padded)
        continuous = ContinuousDecoder(self.packed, self._checkpoint, picker, batch)
        return session.stream(requests, _EitherDecoder(continuous, padded))

    def close(self) -> None:
        if self.model is not None:
            device = self.model.device
            self.model = self.packed = None
            gc.collect()  # Else a model with hooks is freed too late to give its memory back to the card.
            free_memory(device)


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
