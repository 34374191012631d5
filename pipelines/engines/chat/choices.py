"""`ar.choices`: how likely each of a few answers is, judged by its first token."""

import math
from collections.abc import Sequence
from typing import Any

from prompt_utils.errors import SettingsError

# Below this share of the probability, the model is about to say something else, and the ratio is noise.
LEAST_PROBABILITY = 0.01


def first_token(text: str, tokenizer: Any) -> int:
    """A tokenizer may give a leading space a token of its own, which says nothing about the text."""
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
    return next((token for token in ids if tokenizer.decode([token]).strip()), ids[0])


class Choices:
    def __init__(self, answers: Sequence[str], tokenizer: Any) -> None:
        self._answers = list(answers)
        self._tokenizer = tokenizer
        self._owners: dict[int, str] = {}
        for answer in answers:
            # After `Assistant:` an answer starts with a space, and after a newline it does not.
            for spelling in (answer.strip(), " " + answer.strip()):
                if (other := self._owners.setdefault(first_token(spelling, tokenizer), answer)) != answer:
                    raise SettingsError(
                        f"ar.choices {other!r} and {answer!r} start with the same token, so they cannot be "
                        "told apart. Label the answers A, B, C in the prompt, and weigh the letters."
                    )
        self.ids = list(self._owners)

    def weigh(self, logprobs: Sequence[float]) -> tuple[str, list[float]] | None:
        """The likeliest answer and every answer's share, or None if they hold almost no probability."""
        weights = dict.fromkeys(self._answers, 0.0)
        for answer, logprob in zip(self._owners.values(), logprobs, strict=True):
            weights[answer] += math.exp(logprob)
        total = sum(weights.values())
        if total < LEAST_PROBABILITY:
            return None
        return max(weights, key=weights.__getitem__), [weights[answer] / total for answer in self._answers]

    def explain(self, logprobs: Sequence[float], likeliest: int) -> str:
        """The warning for a row that `weigh` gave up on."""
        return (
            f"choices not weighed: they hold {sum(map(math.exp, logprobs)):.2%} of the probability, and the "
            f"model would begin with {self._tokenizer.decode([likeliest])!r}. Ask for one in the prompt."
        )
