"""Our changes to the AR stage's workers. vLLM imports this in each, before it sets up its device."""

from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm_omni.model_executor.models.hunyuan_image3.hunyuan_image3 import (
    HunyuanImage3ForConditionalGeneration as Model,
)

from pipelines.engines.omni.loading import noting_out_of_memory, with_plain_names
from pipelines.engines.omni.loopback import confine_rendezvous

_embed_together = Model.embed_multimodal


class Extension:
    """vLLM lets an extension only add methods to its worker, so the import does the work."""


def _embed_apart(model: Any, **inputs: Any) -> list[Any]:
    """Upstream draws the VAE noise of all the images in a batch from the first one's seed."""
    if inputs.get("vae_generator_seed") is None:
        return list(_embed_together(model, **inputs))
    pixels = inputs.pop("vae_pixel_values").flatten().split(inputs["vae_pixel_size"].flatten().tolist())
    embeddings = []
    for index, own_pixels in enumerate(pixels):
        own = {name: values[index : index + 1] for name, values in inputs.items()}
        embeddings += _embed_together(model, **own, vae_pixel_values=own_pixels)
    return embeddings


confine_rendezvous()
Model.embed_multimodal = _embed_apart
Model.load_weights = with_plain_names(Model.load_weights)
BaseModelLoader.load_model = noting_out_of_memory("ar")(BaseModelLoader.load_model)
