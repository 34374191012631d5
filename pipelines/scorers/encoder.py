"""An image encoder on transformers, and the batching that its scorers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import torch
from PIL.Image import Image
from transformers import AutoConfig, AutoModel
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from pipelines.contract import Result
from pipelines.engines.devices import find_devices, weights_must_fit
from pipelines.engines.halving import BatchLimit, MemoryWatch, too_big
from pipelines.engines.weights import load_strictly
from pipelines.hardware import usable_cores
from pipelines.scorers import ScoreRequest, encoder_folder
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

# Their pooling layer is left out of most checkpoints, and the class token is the embedding.
_WITHOUT_POOLER = ("vit", "deit")
_HEADS = ("classifier.", "cls_classifier.", "distillation_classifier.", "pooler.")


class EncoderScorer(ABC):
    def __init__(self, task: Task) -> None:
        ar = task.ar
        assert ar is not None
        self.folder, self.name = encoder_folder(task), f"--model {ar.model}"
        self.source: dict[str, Any] = {"trust_remote_code": task.trust_remote_code}
        try:
            self.config = AutoConfig.from_pretrained(self.folder, **self.source)
            # With torchvision installed, the default would resize otherwise and give other scores.
            self._processor = AutoImageProcessor.from_pretrained(self.folder, backend="pil", **self.source)
        except (OSError, ValueError) as error:
            raise SettingsError(
                f"{self.name} is no image encoder that transformers can load: {error}"
            ) from None
        device = find_devices(task.platform, ar.devices, "ar.devices")[0]
        # Cards and CPUs must agree on a score, and TF32 keeps only ten bits.
        torch.backends.cudnn.allow_tf32 = False
        with weights_must_fit(self.name, "Set ar.dtype=bfloat16, or choose a smaller model."):
            self.model = load_strictly(
                AutoModel.from_pretrained,
                str(self.folder),
                what=self.name,
                stage="ar",
                unused=[*_HEADS, *ar.options.get("unused_weights", ())],
                dtype=getattr(torch, ar.dtype or "float32"),
                **self.source | ({"add_pooling_layer": False} if self._uses_class_token else {}),
            ).to(device)
        self._limit = BatchLimit(ar.batch_size or (8 if task.platform == "cpu" else 64))
        self._resizers = ThreadPoolExecutor(min(8, len(usable_cores())))

    @property
    def _uses_class_token(self) -> bool:
        return self.config.model_type in _WITHOUT_POOLER

    @abstractmethod
    def score(self, batch: Sequence[ScoreRequest]) -> list[Result]: ...

    def stream(self, requests: Iterable[ScoreRequest], task: Task) -> Iterator[Result]:
        requests = iter(requests)
        while batch := list(islice(requests, self._limit.size)):
            for result in self._within_memory(batch):
                if all(map(math.isfinite, (result.metrics or {}).values())):
                    yield result
                else:
                    yield Result(result.key, error="not a number: the encoder overflowed. Unset ar.dtype")

    def _within_memory(self, batch: Sequence[ScoreRequest]) -> list[Result]:
        with MemoryWatch(), torch.inference_mode():
            return self.score(batch)
        if len(batch) == 1:
            return [Result(batch[0].key, error=too_big("Choose a smaller model."))]
        self._limit.halve(len(batch))
        return self._within_memory(batch[: len(batch) // 2]) + self._within_memory(batch[len(batch) // 2 :])

    def embed(self, images: Sequence[Image]) -> torch.Tensor:
        """One row for each picture, in float64 on the host."""
        parts = list(self._resizers.map(lambda image: self._processor(image, return_tensors="pt"), images))
        inputs = {name: torch.cat([part[name] for part in parts]).to(self.model.device) for name in parts[0]}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.model.dtype)
        output = getattr(self.model, "get_image_features", self.model)(**inputs)
        pooled = output.last_hidden_state[:, 0] if self._uses_class_token else output.get("pooler_output")
        if pooled is None:
            raise SettingsError(f"{self.name} gives no embedding of a whole picture. Choose another encoder.")
        return pooled.flatten(1).cpu().double()

    def close(self) -> None:
        self._resizers.shutdown()
        self.model = None


class Features(EncoderScorer):
    """A picture's embedding, as numbers named by their positions."""

    def score(self, batch: Sequence[ScoreRequest]) -> list[Result]:
        rows = self.embed([request.images[-1] for request in batch]).tolist()
        names = list(map(str, range(len(rows[0]))))
        return [
            Result(request.key, metrics=dict(zip(names, row, strict=True)))
            for request, row in zip(batch, rows, strict=True)
        ]
