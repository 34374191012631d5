"""`ar.choices`: how likely each of a few answers is, judged by its first token."""

import math
from collections.abc import Sequence
from typing import Any

from prompt_utils.errors import SettingsError


class Choices:
    def __init__(self, answers: Sequence[str], tokenizer: Any) -> None:
        self._answers = list(answers)
        self._owners: dict[int, str] = {}
        for answer in answers:
            # After `Assistant:` an answer starts with a space, and after a newline it does not.
            for spelling in (answer.strip(), " " + answer.strip()):
                ids = tokenizer.encode(spelling, add_special_tokens=False)
                first = next((token for token in ids if tokenizer.decode([token]).strip()), ids[0])
                if (other := self._owners.setdefault(first, answer)) != answer:
                    raise SettingsError(
                        f"ar.choices {other!r} and {answer!r} start with the same token, so they cannot be "
                        "told apart. Label the answers A, B, C in the prompt, and weigh the letters."
                    )
        self.ids = list(self._owners)

    def weigh(self, scores: Sequence[float]) -> tuple[str, list[float]]:
        """The likeliest answer, and every answer's probability, from the logits of `ids`."""
        top = max(scores)
        weights = dict.fromkeys(self._answers, 0.0)
        for answer, score in zip(self._owners.values(), scores, strict=True):
            weights[answer] += math.exp(score - top)
        total = sum(weights.values())
        return max(weights, key=weights.__getitem__), [weights[answer] / total for answer in self._answers]
