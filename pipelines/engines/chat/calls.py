"""The boundary between a conversation and whatever decodes its turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from PIL.Image import Image


@dataclass(eq=False, slots=True)
class Call:
    """One prompt to continue."""

    seed: int
    max_tokens: int
    stop_ids: frozenset[int]
    ids: list[int]  # Each image is still one placeholder.
    text: str = ""  # What `ids` encode. Empty when the row brought its own ids or embeddings.
    images: Sequence[Image] = ()
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    embeds: Any = None  # A (tokens, width) tensor, in place of `ids`.
    stop: Sequence[str] = ()
    json_schema: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # The row's own, by SAMPLING_FIELDS.
    top_logprobs: int | None = None  # With None, no token's log-probability is kept.
    # Tokens whose log-probabilities are wanted. The reply is then the likeliest token, whatever the sampling.
    logprob_token_ids: Sequence[int] = ()
    attempt: int = 0  # How many calls were made for the same turn before this one.


class TokenScores(NamedTuple):
    """Log-probabilities at one place in a reply, before temperature and penalties."""

    chosen: float
    top: Sequence[tuple[int, float]]  # By token id, likeliest first.


@dataclass(slots=True)
class Completion:
    call: Call
    ids: list[int] = field(default_factory=list)  # With the token that stopped it.
    cut: bool = False
    prompt_tokens: int = 0
    logprobs: Sequence[float] = ()  # Of `call.logprob_token_ids`, before temperature and penalties.
    scores: Sequence[TokenScores] = ()  # One for each of `ids`, if `call.top_logprobs` is set.
    error: str | None = None


class Decoder(Protocol):
    @property
    def room(self) -> int:
        """How many more calls it wants now. It is above 0 when it holds none."""

    def add(self, call: Call) -> None:
        """Raises RowError for a call that it cannot run."""

    def step(self) -> list[Completion]:
        """Do some of the work that it holds, and return what finished."""
