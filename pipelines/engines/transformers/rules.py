"""The settings of a `GenerationConfig` that need one row's history, as transformers' logits processors."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers as hf

from prompt_utils.errors import RowError


def build_rules(
    model: Any, config: Any, prompt: list[int], start: int, budget: int, stop_ids: Collection[int]
) -> list[Any]:
    """In the order in which `generate` applies them. `start` is how many ids come before the reply."""
    ends, device = sorted(stop_ids), model.device
    forces_start = start <= 1 and config.forced_bos_token_id is not None

    def source() -> torch.Tensor:
        return torch.tensor([prompt], dtype=torch.long, device=device)

    builders = {
        "sequence_bias": hf.SequenceBiasLogitsProcessor,
        "encoder_repetition_penalty": lambda by: hf.EncoderRepetitionPenaltyLogitsProcessor(by, source()),
        "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
        "encoder_no_repeat_ngram_size": lambda size: hf.EncoderNoRepeatNGramLogitsProcessor(size, source()),
        "bad_words_ids": lambda words: hf.NoBadWordsLogitsProcessor(words, ends),
        "min_length": lambda length: hf.MinLengthLogitsProcessor(length, ends, device),
        "min_new_tokens": lambda count: hf.MinNewTokensLengthLogitsProcessor(start, count, ends, device),
        "forced_bos_token_id": hf.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda ids: hf.ForcedEOSTokenLogitsProcessor(start + budget, ids, device),
        "remove_invalid_values": lambda _: hf.InfNanRemoveLogitsProcessor(),
        "exponential_decay_length_penalty": lambda decay: hf.ExponentialDecayLengthPenalty(
            decay, ends, start
        ),
        "suppress_tokens": lambda ids: hf.SuppressTokensLogitsProcessor(ids, device),
        "begin_suppress_tokens": lambda ids: hf.SuppressTokensAtBeginLogitsProcessor(
            ids, start + forces_start, device
        ),
        "watermarking_config": lambda marks: marks.construct_processor(
            model.config.get_text_config().vocab_size, device
        ),
    }
    return [build(value) for name, build in builders.items() if _is_on(name, value := getattr(config, name))]


def own_rules(model: Any, sampling: Mapping[str, Any], start: int) -> list[Any]:
    """OpenAI's fields that transformers lacks. Their penalties count only the reply's tokens."""
    presence, frequency = sampling.get("presence_penalty", 0), sampling.get("frequency_penalty", 0)
    biases = {int(token): bias for token, bias in sampling.get("logit_bias", {}).items()}
    if biases and max(biases) >= (vocabulary := model.config.get_text_config(decoder=True).vocab_size):
        raise RowError(f"bad logit_bias: this model's token ids end at {vocabulary - 1}")

    def penalize(history: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        tokens, counts = history[0, start:].unique(return_counts=True)
        logits[0, tokens] -= presence + frequency * counts
        return logits

    def bias(history: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        logits[0, list(biases)] += logits.new_tensor(list(biases.values()))
        return logits

    return [rule for rule, is_on in ((bias, biases), (penalize, presence or frequency)) if is_on]


def _is_on(name: str, value: Any) -> bool:
    if name.endswith("token_id"):
        return value is not None
    return bool(value) and not (name == "encoder_repetition_penalty" and value == 1)
