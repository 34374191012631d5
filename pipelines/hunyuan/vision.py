"""The SigLIP 2 view of an input image."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Siglip2VisionConfig, Siglip2VisionModel
from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches

from pipelines.hunyuan.config import Config
from pipelines.hunyuan.ops import Linear
from pipelines.hunyuan.weights import Weights


class Vision:
    def __init__(self, weights: Weights, config: Config) -> None:
        self.device, self.processor = weights.device, config.vision_processor
        sizes = {key: value for key, value in config.vision.items() if key != "use_return_dict"}
        with torch.device("meta"):
            self.tower = Siglip2VisionModel(Siglip2VisionConfig(**sizes | {"vision_use_head": False})).eval()
        shapes = self.tower.state_dict().items()
        tensors = {name: weights.take(f"vision_model.{name}", *tensor.shape) for name, tensor in shapes}
        self.tower.load_state_dict(tensors, assign=True)
        widths = [config.vision["hidden_size"]] + [config.hidden] * config.aligner_depth
        self.aligner = [
            Linear(weights / "vision_aligner.layers" / (2 * index), inputs, outputs)
            for index, (inputs, outputs) in enumerate(pairwise(widths))
        ]

    def patches(self, pixels: Tensor) -> Tensor:
        """uint8 [3, height, width] -> uint8 [rows, columns, patch * patch * 3]

        transformers resizes with Pillow where torchvision is absent, which is a level off the reference.
        """
        patch = self.processor["patch_size"]
        size = get_image_size_for_max_num_patches(*pixels.shape[1:], patch, self.processor["max_num_patches"])
        resized = F.interpolate(pixels[None], size, mode="bilinear", antialias=True)[0]
        return resized.unfold(1, patch, patch).unfold(2, patch, patch).permute(1, 2, 3, 4, 0).flatten(2)

    def __call__(self, patches: Tensor) -> Tensor:
        """[slots, hidden], where the slots after the real patches are padding that the decoder also sees."""
        slots, real = self.processor["max_num_patches"], patches.shape[0] * patches.shape[1]
        values = F.pad(patches.flatten(0, 1) / 127.5 - 1, (0, 0, 0, slots - real))
        inputs = (values, (torch.arange(slots) < real).int(), torch.tensor(patches.shape[:2]))
        x = self.aligner[0](
            self.tower(*(tensor[None].to(self.device) for tensor in inputs)).last_hidden_state[0]
        )
        for layer in self.aligner[1:]:
            x = layer(F.gelu(x))
        return x
