"""Pick each row's next token from its own random stream, so that its batch mates do not matter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Sampler:
    """Draws what transformers' `generate` draws for one row alone after `torch.manual_seed(seed)`."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0

    def __call__(self, logits: torch.Tensor, generators: Sequence[torch.Generator]) -> torch.Tensor:
        """One token id for each row of `logits`, which is (rows, vocabulary) and is left as it is."""
        if self.temperature == 0:
            return logits.argmax(-1)
        return draw(self.narrow(logits), generators)

    def narrow(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply the temperature, and rule out the tokens beyond top-k, top-p and min-p."""
        logits = self._keep_top(logits.float() / self.temperature)
        if self.min_p:
            logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + math.log(self.min_p), -torch.inf)
        return logits

    def _keep_top(self, logits: torch.Tensor) -> torch.Tensor:
        vocabulary = logits.shape[-1]
        kept = self.top_k if 0 < self.top_k < vocabulary else vocabulary
        if kept == vocabulary and self.top_p >= 1:
            return logits
        best = logits.topk(kept).values
        floor = best[:, -1:]
        if self.top_p < 1:
            reached = best.softmax(-1).cumsum(-1) >= self.top_p
            floor = best.gather(-1, (~reached).sum(-1, keepdim=True).clamp(max=kept - 1))
        return logits.masked_fill_(logits < floor, -torch.inf)


def seeded(seed: int, device: torch.device | str) -> torch.Generator:
    """A row's random stream, on the device of its logits. Keep it until the row is finished."""
    return torch.Generator(device).manual_seed(seed)


def draw(logits: torch.Tensor, generators: Sequence[torch.Generator]) -> torch.Tensor:
    """An exponential race, as in `torch.multinomial`: rounding in the logits seldom changes its winner."""
    noise = torch.empty_like(logits)
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    return logits.softmax(-1).div_(noise).argmax(-1)


def says_stop(ids: list[int], start: int, stops: Sequence[str], decode: Callable[[list[int]], str]) -> bool:
    """Whether the reply, which begins at `start`, has just written one of the stop strings."""
    if not stops:
        return False
    # A token is at least a byte. The spare ones absorb a tokenizer's habit of dropping a leading space.
    reach = max(len(stop.encode()) for stop in stops) + 2
    tail = decode(ids[max(start, len(ids) - reach) :])
    return any(stop in tail for stop in stops)
