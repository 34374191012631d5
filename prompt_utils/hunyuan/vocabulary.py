"""The checkpoint's tokenizer, with text and control tokens kept apart."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from prompt_utils.errors import SettingsError

# The model may point at parts of an image while it reasons. These give a sequence no structure.
GROUNDING = re.compile(r"(</?ref>|</?quad>|<pos_[xyz]_\d+>)")
# Tencent's system prompts show the model these, as tokens.
SECTION_TAGS = re.compile(r"(</?think>|</?recaption>)")


class Vocabulary:
    """`vocabulary["<think>"]` is that control token's id."""

    def __init__(self, path: Path) -> None:
        self._whole = Tokenizer.from_file(str(path))
        self._whole.no_truncation()
        self._whole.no_padding()
        self._names = {id: token.content for id, token in self._whole.get_added_tokens_decoder().items()}
        self._ids = {name: id for id, name in self._names.items()}
        # The same tokenizer without its added tokens, so that no text can spell one.
        self._plain = Tokenizer(self._whole.model)
        self._plain.normalizer = self._whole.normalizer
        self._plain.pre_tokenizer = self._whole.pre_tokenizer
        ratios = itertools.takewhile(self._ids.__contains__, (f"<img_ratio_{i}>" for i in itertools.count()))
        self.ratio_ids = tuple(self._ids[name] for name in ratios)

    def __getitem__(self, name: str) -> int:
        if name not in self._ids:
            raise SettingsError(f"The tokenizer has no {name} token. Is this a HunyuanImage-3 checkpoint?")
        return self._ids[name]

    def encode(self, text: str, keep: re.Pattern[str] | None = None) -> list[int]:
        """Text stays text even where it spells a control token, except for the tokens that `keep` matches."""
        ids: list[int] = []
        for index, piece in enumerate(keep.split(text) if keep else [text]):
            is_token = index % 2 and piece in self._ids
            ids += [self._ids[piece]] if is_token else self._plain.encode(piece, add_special_tokens=False).ids
        return ids

    def encode_all(self, text: str) -> list[int]:
        """As an ordinary tokenizer does, with every control token recognised."""
        return self._whole.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        """With control tokens spelled out."""
        return self._whole.decode(list(ids), skip_special_tokens=False)

    def control_token_in(self, text: str, keep: re.Pattern[str] | None = None) -> str | None:
        """The first control token that `encode_all` would find and `encode` would leave as text."""
        names = (self._names[id] for id in self.encode_all(text) if id in self._names)
        return next((name for name in names if not (keep and keep.fullmatch(name))), None)
