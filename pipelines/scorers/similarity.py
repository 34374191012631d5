"""`similarity`: a picture against the same sample of another run."""

from collections.abc import Sequence

import torch
import xxhash
from PIL.Image import Image

from pipelines.contract import Result
from pipelines.scorers import MAIN, ScoreRequest
from pipelines.scorers.encoder import EncoderScorer
from pipelines.scorers.memo import Memo
from pipelines.scorers.psnr import psnr_of
from pipelines.settings import Task


class Similarity(EncoderScorer):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        # Every point of a sweep meets the other run's pictures.
        self._pictures = Memo[Image, torch.Tensor](key=_pixels_hash)

    def score(self, batch: Sequence[ScoreRequest]) -> list[Result]:
        images = [image for request in batch for image in request.images]
        embeddings = torch.stack(self._pictures.get(images, self.embed))
        cosines = torch.cosine_similarity(embeddings[::2], embeddings[1::2]).tolist()
        return [
            Result(request.key, metrics={MAIN: cosine, **psnr_of(request)})
            for request, cosine in zip(batch, cosines, strict=True)
        ]


def _pixels_hash(image: Image) -> tuple[tuple[int, int], bytes]:
    return image.size, xxhash.xxh3_128_digest(image.tobytes())
