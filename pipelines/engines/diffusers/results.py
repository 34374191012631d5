"""From a pipeline's output to one result per row."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from pipelines.contract import Result
from pipelines.engines.diffusers.arguments import Drawing
from pipelines.engines.diffusers.tokens import Reading, cut_warnings

WRONG_SIZE = "unsupported size"
_NAN = "NaN in the image: a value overflowed, or a weight is NaN. Try dit.dtype=bfloat16 or float32."
_BLOCKED = "blocked by the safety checker: set dit.options.load.safety_checker=null to draw without it."


def read_results(output: Any, batch: Sequence[Drawing], readings: list[list[Reading]]) -> list[Result]:
    images = output.images
    pixels = images.permute(0, 2, 3, 1) if isinstance(images, torch.Tensor) else torch.as_tensor(images)
    broken = pixels.isnan().flatten(1).any(1).tolist()
    levels = pixels.float().mul(255).nan_to_num_().round_().clamp_(0, 255).byte().contiguous().cpu().numpy()
    blocked = output.get("nsfw_content_detected") or output.get("nsfw_detected") or [False] * len(batch)
    results = []
    for drawing, array, nan, unsafe, read in zip(batch, levels, broken, blocked, readings, strict=True):
        key, asked = drawing.request.key, drawing.typed_size
        image = Image.fromarray(array.squeeze(2) if array.shape[2] == 1 else array)
        warnings = cut_warnings(read, drawing.prompt, drawing.values.negative_prompt)
        if drawing.request.mask and not any(drawing.request.mask.histogram()[128:]):
            warnings.append("empty mask: no part of it is white, so nothing was repainted")
        if nan:
            results.append(Result(key, error=_NAN))
        elif unsafe:
            results.append(Result(key, error=_BLOCKED))
        elif asked and image.size != asked:
            sizes = f"{image.width}x{image.height} when asked for {asked[0]}x{asked[1]}"
            results.append(Result(key, error=f"{WRONG_SIZE}: the pipeline drew {sizes}."))
        else:
            results.append(Result(key, image=image, warnings=warnings))
    return results
