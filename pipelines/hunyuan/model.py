"""The whole model. Only the decoder loads at once: the other parts load when a task first needs them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from PIL.Image import Image
from torch import Tensor

from pipelines.hunyuan.config import Config
from pipelines.hunyuan.decoder import Decoder
from pipelines.hunyuan.image_head import ImageHead
from pipelines.hunyuan.pixels import to_bytes
from pipelines.hunyuan.prompt import Picture
from pipelines.hunyuan.vae import VaeDecoder, VaeEncoder
from pipelines.hunyuan.weights import Source, Weights

if TYPE_CHECKING:
    from pipelines.hunyuan.vision import Vision


@dataclass(frozen=True)
class Features:
    """All of an input image's encoding that does not depend on the seed."""

    moments: Tensor
    vision: Tensor
    vision_grid: tuple[int, int]


class Model:
    def __init__(
        self,
        source: Source,
        config: Config,
        devices: Sequence[torch.device],
        dtype: torch.dtype,
        fp8: bool = False,
        compiled: bool = False,
    ) -> None:
        self.config, self.device = config, devices[0]
        self._weights = Weights(source, self.device, dtype)
        # As in the reference, a GPU runs the VAE in float16: bfloat16 is too coarse for pixels.
        wide = self.device.type == "cpu" or dtype == torch.float32
        self._vae_weights = self._weights.to(dtype=torch.float32 if wide else torch.float16) / "vae"
        self.decoder = Decoder(self._weights, config, devices, fp8, compiled)

    @cached_property
    def image_head(self) -> ImageHead:
        return ImageHead(self._weights, self.config)

    @cached_property
    def vae_encoder(self) -> VaeEncoder:
        return VaeEncoder(self._vae_weights / "encoder", self.config.vae)

    @cached_property
    def vae_decoder(self) -> VaeDecoder:
        return VaeDecoder(self._vae_weights / "decoder", self.config.vae)

    @cached_property
    def vision(self) -> "Vision":
        from pipelines.hunyuan.vision import Vision  # transformers takes seconds to import.

        return Vision(self._weights, self.config)

    def load_parts(self, draws: bool, takes_images: bool) -> None:
        """Load now what a task will need, so that a lack of memory is not blamed on its first row."""
        parts = ["image_head", "vae_decoder"] * draws + ["image_head", "vae_encoder", "vision"] * takes_images
        for part in parts:
            getattr(self, part)

    def features(self, original: Image, fitted: Image) -> Features:
        patches = self.vision.patches(to_bytes(original))
        moments = self.vae_encoder(to_bytes(fitted).to(self.device) / 127.5 - 1)
        return Features(moments, self.vision(patches), (patches.shape[0], patches.shape[1]))

    def picture(self, features: Features, generator: torch.Generator) -> Picture:
        """An input image enters as a generated one would at time 0."""
        head, zero = self.image_head, torch.zeros(1, device=self.device)
        latents = self.vae_encoder.sample(features.moments, generator)
        tokens = head.to_tokens(latents, head.block_in.modulations(zero)[0]).unflatten(0, latents.shape[1:])
        return Picture(head.time_token(zero)[0], tokens, features.vision, features.vision_grid)

    def noise(self, size: tuple[int, int], generator: torch.Generator) -> Tensor:
        """Drawn in bfloat16 whatever the dtype, so that a seed means what it does in the reference."""
        width, height = (side // self.config.vae["ffactor_spatial"] for side in size)
        shape = (self.config.vae["latent_channels"], height, width)
        if generator.device.type == "cpu":
            return _cpu_noise(math.prod(shape), generator).view(shape).to(self.device)
        return torch.randn(shape, generator=generator, device=self.device, dtype=torch.bfloat16)


def _cpu_noise(count: int, generator: torch.Generator) -> Tensor:
    """What torch 2.13 draws in bfloat16, and 2.11 does not: float32 in blocks of 16, the last overlapping."""
    noise = torch.randn(count - count % 16, generator=generator)
    if count % 16:
        noise = torch.cat([noise[: count - 16], torch.randn(16, generator=generator)])
    return noise.bfloat16()
