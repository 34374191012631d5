"""Hold replies to their JSON schemas, by ruling out the tokens that llguidance does not allow."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from pipelines.engines.chat.checkpoint import Checkpoint
from prompt_utils.errors import RowError, SettingsError

# For each byte of a bit mask, what to add to its eight tokens' logits.
_PENALTIES = torch.where((torch.arange(256)[:, None] >> torch.arange(8) & 1).bool(), 0.0, -torch.inf)


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._compile = lru_cache(maxsize=64)(self._compile_anew)

    def matcher(self, schema: str) -> LLMatcher:
        """One reply's own. Raises RowError for a schema that cannot be enforced."""
        return self._compile(schema).deep_copy()

    def mask(self, matchers: Sequence[Any], logits: torch.Tensor) -> None:
        """In place. A row whose matcher is None is left as it is."""
        places = [at for at, matcher in enumerate(matchers) if matcher]
        if not places:
            return
        masks = bytearray().join(matchers[at].compute_bitmask() for at in places)
        allowed = torch.frombuffer(masks, dtype=torch.uint8).view(len(places), -1).to(logits.device)
        penalties = torch.embedding(_PENALTIES.to(logits.device), allowed.int()).flatten(1)[
            :, : logits.shape[1]
        ]
        if len(places) == len(logits):
            logits += penalties
        else:
            logits[places] += penalties

    def _compile_anew(self, schema: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_json_schema(schema), log_level=0)
        if matcher.is_error():
            raise RowError(f"unsupported schema: {' '.join(matcher.get_error().split())[:300]}")
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        checkpoint = self._checkpoint
        size = max(len(checkpoint.tokenizer), checkpoint.text_config.vocab_size)
        ends = sorted(token for token in checkpoint.stop_ids if token < len(checkpoint.tokenizer))
        try:
            return from_tokenizer(checkpoint.tokenizer, size, ends)
        except ValueError as error:
            raise SettingsError(
                f"A JSON schema cannot be enforced with this model's tokenizer: {error}"
            ) from None
