"""HunyuanOCR on vLLM's transformers backend, with two faults mended.

Older transformers return the features of all images as one tensor. vLLM 0.32 splits that by patches, not by
tokens, so an image encoded in the same step as another silently gets the wrong features.
"""

from typing import Any

import torch
from vllm.model_executor.models import transformers as backend


# vLLM recognises its backend by this class name.
class TransformersMultiModalForCausalLM(backend.TransformersMultiModalForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        encode = self.model.get_image_features
        merge = self.model.config.vision_config.spatial_merge_size

        def encode_apart(pixel_values: torch.Tensor, image_grid_thw: torch.Tensor, **options: Any) -> Any:
            output = encode(pixel_values, image_grid_thw=image_grid_thw, **options)
            if isinstance(output.pooler_output, torch.Tensor):
                # Each row of patches ends in a newline token, and each image has a first and a last token.
                tokens = [
                    rows // merge * (columns // merge + 1) + 2 for _, rows, columns in image_grid_thw.tolist()
                ]
                output.pooler_output = output.pooler_output[0].split(tokens)
            return output

        self.model.get_image_features = encode_apart
        # This layer's input is transposed, which vLLM's matrix product on a CPU rejects.
        self.model.vision_tower.patch_merger.mlp.register_forward_pre_hook(
            lambda _, inputs: inputs[0].contiguous()
        )
