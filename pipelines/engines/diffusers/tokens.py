"""Watch a pipeline's tokenizers, to learn which prompts they cut and which hold control tokens."""

import re
from dataclasses import dataclass, replace
from typing import Any

from diffusers import DiffusionPipeline
from transformers import PreTrainedTokenizerBase

from prompt_utils.errors import RowError


@dataclass(frozen=True, slots=True)
class Reading:
    """One text that went through a tokenizer with a limit. Both counts include any template."""

    encoder: str
    text: str
    tokens: int
    limit: int

    def capped(self, limit: int) -> "Reading":
        return replace(self, limit=min(self.limit, limit))


class TokenWatch:
    """Pipelines set their limits in many ways, but all end in a tokenizer call that truncates."""

    def __init__(self, pipe: DiffusionPipeline) -> None:
        self._readings: list[Reading] = []
        controls: set[str] = set()
        for name, component in pipe.components.items():
            tokenizer = getattr(component, "tokenizer", component)  # A processor holds one.
            if isinstance(tokenizer, PreTrainedTokenizerBase):
                self._watch(tokenizer, name.replace("tokenizer", "text_encoder"))
                controls |= {
                    token.content for token in tokenizer.added_tokens_decoder.values() if token.special
                }
        # Only bracketed ones: SDXL pads with "!", which is also ordinary text.
        self._controls = sorted(token for token in controls if re.fullmatch(r"<.+>|\[.+\]", token))

    def take(self) -> list[Reading]:
        """What has been read since the last call."""
        readings, self._readings = self._readings, []
        return readings

    def refuse_control_tokens(self, text: str) -> None:
        if "<" in text or "[" in text:
            for token in filter(text.__contains__, self._controls):
                raise RowError(f"control token in prompt: the text encoder would obey {token}. Remove it.")

    def _watch(self, tokenizer: PreTrainedTokenizerBase, encoder: str) -> None:
        original: Any = type(tokenizer)

        def call(this: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("truncation") not in (None, False, "do_not_truncate"):
                limit = kwargs.get("max_length") or this.model_max_length
                whole = {"add_special_tokens": kwargs.get("add_special_tokens", True), "verbose": False}
                for item in [text] if isinstance(text, str) else text:
                    tokens = len(original.__call__(this, item, **whole)["input_ids"])
                    self._readings.append(Reading(encoder, item, tokens, limit))
            return original.__call__(this, text, *args, **kwargs)

        # Python looks for `__call__` on the class, so this instance gets a class of its own.
        tokenizer.__class__ = type(original.__name__, (original,), {"__call__": call})


def cut_warnings(readings: list[Reading], prompt: str, negative_prompt: str | None) -> list[str]:
    def holds(reading: Reading, text: str | None) -> bool:
        return bool(text) and str(text).strip().lower() in reading.text.lower()  # Some pipelines lower it.

    warnings = []
    for reading in readings:
        if reading.tokens > reading.limit:
            # A short prompt can occur inside a long negative one, so the longer match decides.
            negative = holds(reading, negative_prompt) and (
                not holds(reading, prompt) or len(str(negative_prompt)) > len(prompt)
            )
            warnings.append(
                f"{'negative prompt' if negative else 'prompt'} cut by the image encoder: "
                f"{reading.encoder} read {reading.limit} of {reading.tokens} tokens"
            )
    return list(dict.fromkeys(warnings))
