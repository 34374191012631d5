"""`similarity`: a picture against the same sample of another run."""

from collections.abc import Sequence

import torch

from pipelines.contract import Result
from pipelines.scorers import MAIN, ScoreRequest
from pipelines.scorers.encoder import EncoderScorer
from pipelines.scorers.psnr import psnr_of


class Similarity(EncoderScorer):
    def score(self, batch: Sequence[ScoreRequest]) -> list[Result]:
        embeddings = self.embed([image for request in batch for image in request.images])
        cosines = torch.cosine_similarity(embeddings[::2], embeddings[1::2]).tolist()
        return [
            Result(request.key, metrics={MAIN: cosine, **psnr_of(request)})
            for request, cosine in zip(batch, cosines, strict=True)
        ]
