"""`clip`: how alike a CLIP or SigLIP model finds a picture and its prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from pipelines.contract import Result
from pipelines.scorers import MAIN, ScoreRequest
from pipelines.scorers.encoder import EncoderScorer
from pipelines.scorers.memo import Memo
from pipelines.settings import Task
from prompt_utils.errors import SettingsError


class _Prompt(NamedTuple):
    embedding: torch.Tensor
    is_cut: bool


class Clip(EncoderScorer):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        assert task.ar is not None
        if not (hasattr(self.model, "get_text_features") and hasattr(self.model, "logit_scale")):
            raise SettingsError(f"{self.name} encodes no text. clip needs a CLIP or SigLIP checkpoint.")
        self._tokenizer = AutoTokenizer.from_pretrained(self.folder, **self.source)
        self._is_siglip = self.config.model_type.startswith("siglip")
        self._length = min(self.config.text_config.max_position_embeddings, self._tokenizer.model_max_length)
        self._scale, self._bias = 100.0, 0.0
        if task.ar.options.get("logits"):
            self._scale = self.model.logit_scale.double().exp().item()
            self._bias = self.model.logit_bias.item() if self._is_siglip else 0.0
        self._prompts = Memo[str, _Prompt](key=str)

    def score(self, batch: Sequence[ScoreRequest]) -> list[Result]:
        prompts = self._prompts.get([request.prompt for request in batch], self._embed_texts)
        pictures = self.embed([request.images[-1] for request in batch])
        cosines = torch.cosine_similarity(
            pictures, torch.stack([each.embedding for each in prompts]).double()
        )
        cut = [f"prompt cut: the encoder reads {self._length} tokens"]
        return [
            Result(request.key, metrics={MAIN: self._scale * cosine + self._bias}, warnings=cut * text.is_cut)
            for request, cosine, text in zip(batch, cosines.tolist(), prompts, strict=True)
        ]

    def _embed_texts(self, texts: list[str]) -> list[_Prompt]:
        # SigLIP was trained on lower case, padded to full length and unmasked. It reads the last position.
        texts = [text.lower() for text in texts] if self._is_siglip else texts
        lengths = map(len, self._tokenizer(texts, verbose=False).input_ids)
        tokens = self._tokenizer(
            texts,
            padding="max_length" if self._is_siglip else "longest",
            padding_side="right",
            truncation=True,
            max_length=self._length,
            return_attention_mask=not self._is_siglip,
            return_tensors="pt",
        )
        embeddings = self.model.get_text_features(**tokens.to(self.model.device)).pooler_output.cpu()
        return [
            _Prompt(each, length > self._length) for each, length in zip(embeddings, lengths, strict=True)
        ]
