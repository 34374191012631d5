"""Hold a checkpoint's tensors against those that its config calls for, before any is read."""

import math

import torch

from pipelines.engines.weights import require_all_weights
from pipelines.hunyuan.config import Config
from pipelines.hunyuan.model import Model
from pipelines.hunyuan.settings import unused_weights
from pipelines.hunyuan.weights import SafetensorsFolder
from pipelines.settings import Task

_NEVER_RUN = "vision_model.head."  # SigLIP's pooling head is in every release.


class HunyuanImage3(Model):
    """The whole model without values. Building it shows which tensors it takes."""

    def __init__(self, config: Config) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        super().__init__(self._record, config, [torch.device("meta")], torch.float32)
        self.load_parts(draws=True, takes_images=True)

    def size_in_bytes(self, dtype: torch.dtype, fp8: bool) -> int:
        return sum(
            math.prod(shape) * (1 if fp8 and ".experts." in name else dtype.itemsize)
            for name, shape in self.shapes.items()
        )

    def require_match(self, files: SafetensorsFolder, task: Task) -> None:
        name, stage = next(iter(task.stages.items()))
        wanted, stored = self.shapes, {key: tensor.shape for key, tensor in files.stored.items()}
        report = {
            "missing_keys": wanted.keys() - stored.keys(),
            "unexpected_keys": stored.keys() - wanted.keys(),
            "mismatched_keys": [
                (key,) for key in wanted.keys() & stored.keys() if wanted[key] != stored[key]
            ],
        }
        unused = [_NEVER_RUN, *unused_weights(task)]
        require_all_weights(report, self, what=f"{name}.model={stage.model}", stage=name, unused=unused)

    def _record(self, name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        self.shapes[name] = shape
        return torch.empty(shape, device=device)
