"""Load a model, and send each call down the fastest path that is right for it."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers

from pipelines.contract import Request, Result
from pipelines.engines.chat.calls import Call, Completion
from pipelines.engines.chat.checkpoint import Checkpoint, explain_load_error
from pipelines.engines.chat.session import Session
from pipelines.engines.devices import find_devices, free_memory
from pipelines.engines.transformers.continuous import ContinuousDecoder
from pipelines.engines.transformers.narrowing import narrow_linear_layers
from pipelines.engines.transformers.packing import PackedModel
from pipelines.engines.transformers.padded import PaddedDecoder
from pipelines.engines.transformers.pictures import unknown_arguments
from pipelines.engines.transformers.rows import Picker
from pipelines.engines.transformers.widening import widen_linear_layers
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

_NOT_FOR_LOADING = ("sampling", "mm_processor_kwargs")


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
        self.model = _load_model(self._checkpoint, task)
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


def _load_model(checkpoint: Checkpoint, task: Task) -> Any:
    ar = task.ar
    assert ar is not None
    devices = find_devices(task.platform, ar.devices, "ar.devices")
    arguments: dict[str, Any] = {"dtype": ar.dtype or "auto", **checkpoint.source}
    if len(devices) > 1:
        arguments |= {"device_map": "auto", "max_memory": {each.index: free_memory(each) for each in devices}}
    elif task.platform != "cpu":
        arguments["device_map"] = devices[0]
    arguments |= {name: value for name, value in ar.options.items() if name not in _NOT_FOR_LOADING}
    if checkpoint.sees:
        loader = transformers.AutoModelForImageTextToText
    elif checkpoint.config.is_encoder_decoder:
        loader = transformers.AutoModelForSeq2SeqLM
    else:
        loader = transformers.AutoModelForCausalLM
    try:
        model, report = loader.from_pretrained(ar.model, output_loading_info=True, **arguments)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise explain_load_error(ar.model, error) from error
    if missing := sorted(report["missing_keys"]):
        raise SettingsError(
            f"ar.model={ar.model} lacks {len(missing)} weights of {type(model).__name__}, "
            f"such as {missing[0]}, so it would write noise. Choose a checkpoint that generates text."
        )
    if task.platform == "cpu":
        narrow_linear_layers(model)
        if torch.backends.mkldnn.is_available():
            widen_linear_layers(model)
    # The picker applies the checkpoint's generation settings, so `generate` must not apply them again.
    starts = {
        name: getattr(checkpoint.generation, name) for name in ("bos_token_id", "decoder_start_token_id")
    }
    model.generation_config = transformers.GenerationConfig(**starts)
    return model
