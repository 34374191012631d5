"""Keep a control token that a user typed, such as `<|im_end|>`, from acting as one."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from prompt_utils.errors import RowError

# A Unicode noncharacter. Set inside a typed token, it hides the token until BPE is about to run.
_MARK = "\ufdd0"


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that its chat template writes."""

    def __init__(self, tokenizer: Any, template: str, placeholders: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._tokens = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1 and (token.special or token.content in template)
        }
        longest_first = sorted({*self._tokens.values(), *placeholders}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def hide(self, text: str, allowed: Iterable[str] = ()) -> str:
        """Mark the control tokens in a user's text, before it goes into a template."""
        kept = {token for tag in allowed for token in self._pattern.findall(tag)}
        return self._pattern.sub(lambda hit: hit[0] if hit[0] in kept else _MARK.join(hit[0]), text)

    def refuse(self, text: str, where: str) -> None:
        if hit := self._pattern.search(text):
            raise RowError(f"control token in the prompt: {hit[0]} cannot stay text {where}. Remove it.")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokenizer's own ids, except that hidden tokens are spelled out as ordinary text."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        typed = (
            " ".join(reveal(run) for run in re.findall(f"(?s)(?:.{_MARK})+.", text)) if _MARK in text else ""
        )
        if not self._pattern.search(typed):
            return ids
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            self.refuse(typed, "in this tokenizer")
        spelled: list[int] = self._speller.encode(text, add_special_tokens=add_special_tokens).ids
        if self._controls(spelled) != self._controls(ids):  # A Unigram vocabulary holds them as pieces.
            self.refuse(typed, "in this tokenizer")
        return spelled

    def _controls(self, ids: list[int]) -> list[int]:
        unknown = self._tokenizer.unk_token_id
        return [token for token in ids if token in self._tokens and token != unknown]

    @cached_property
    def _speller(self) -> Any:
        """A copy of the tokenizer that drops the marks once it has picked out the added tokens."""
        backend = self._tokenizer.backend_tokenizer
        spec = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        unmark = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        spec["normalizer"] = {
            "type": "Sequence",
            "normalizers": [unmark, *filter(None, [spec["normalizer"]])],
        }
        for token in spec["added_tokens"]:
            token["normalized"] &= token["id"] not in self._tokens
        return type(backend).from_str(json.dumps(spec))


def reveal(text: str) -> str:
    return text.replace(_MARK, "")
