"""torchmetrics' CLIPScore on folders in GenEval's layout. It writes each folder's mean."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from torchmetrics.multimodal import CLIPScore
from transformers import AutoModel, AutoProcessor

from benchmarks.peers.script import warm

BATCH = 8


def load(name: str):
    """torchmetrics 1.9 expects transformers 4, whose features were plain tensors, and knows no SigLIP."""
    model, processor = AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)
    is_siglip = model.config.model_type == "siglip"

    def process(**inputs):
        if not is_siglip or "images" in inputs:
            return processor(**inputs)
        return {**processor(**inputs | {"padding": "max_length"}), "attention_mask": torch.zeros(1)}

    features = SimpleNamespace(
        config=model.config,
        to=lambda device: features,
        get_image_features=lambda pixels: model.get_image_features(pixels).pooler_output,
        get_text_features=lambda ids, mask: (
            model.get_text_features(ids, None if is_siglip else mask).pooler_output
        ),
    )
    return features, process


@torch.inference_mode()
def main(out: str, name: str, *folders: str) -> None:
    metric = CLIPScore(lambda: load(name))
    files = {Path(folder): sorted(Path(folder).glob("*/samples/*.png")) for folder in folders}
    with warm(out, sum(map(len, files.values()))) as results:
        for folder, pictures in files.items():
            metric.reset()
            for start in range(0, len(pictures), BATCH):
                batch = pictures[start : start + BATCH]
                images = [torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) for file in batch]
                rows = [json.loads((file.parents[1] / "metadata.jsonl").read_text()) for file in batch]
                metric.update(images, [row["prompt"] for row in rows])
            (results / folder.name).write_text(str(metric.compute().item()))


if __name__ == "__main__":
    main(*sys.argv[1:])
