"""Scorers: engines that take stored samples and fill `Result.metrics`. This module imports no model library.

A scorer's model is its task's `ar` stage. A judge wraps any chat engine, and the others have a kind here.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

from pipelines.contract import EngineKind, Request, Result
from pipelines.settings import Task

MAIN = "score"  # The number that goes by the scorer's own name.
_SMALL_FILES = ["*.json", "*.txt", "*.model"]


class Question(NamedTuple):
    prompt: str
    choices: Sequence[str]
    answer: str


@dataclass(slots=True)
class ScoreRequest(Request):
    """One sample to score. The last of its `images` is the one that it drew."""

    text: str = ""  # What it wrote.
    references: Sequence[str] = ()  # The right answers.
    questions: Sequence[Question] = ()  # Each is asked alone, in place of `prompt`.
    row: Callable[[], dict[str, Any]] = dict  # Decodes the row that a user's function gets.


class ScorerEngine(Protocol):
    """An `Engine` for these requests."""

    def stream(self, requests: Iterable[ScoreRequest], task: Task) -> Iterator[Result]: ...

    def close(self) -> None: ...


LoadScorer = Callable[[Task], ScorerEngine]


@dataclass(frozen=True)
class LazyScorer:
    """Loads a class of this package, whose module imports torch."""

    module: str
    name: str

    def __call__(self, task: Task) -> ScorerEngine:
        scorer: ScorerEngine = getattr(import_module(f"{__name__}.{self.module}"), self.name)(task)
        return scorer


def encoder_folder(task: Task) -> Path:
    """Fetches the weights in one format, though a repository may hold five."""
    assert task.ar is not None
    model, revision = str(task.ar.model), task.ar.revision
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    def fetch(weights: str) -> Path:
        return Path(snapshot_download(model, revision=revision, allow_patterns=[*_SMALL_FILES, weights]))

    folder = fetch("model*.safetensors")
    return folder if any(folder.glob("model*.safetensors")) else fetch("pytorch_model*.bin")


def _loaded_by_its_scorer(task: Task) -> NoReturn:
    raise TypeError("These kinds say how a model is pinned and fetched. Each scorer names its own class.")


SCORER_KINDS = {
    "encoder": EngineKind(
        stages=("ar",), load=_loaded_by_its_scorer, fetch=encoder_folder, computes_with=("transformers",)
    ),
    "modelless": EngineKind(stages=("ar",), load=_loaded_by_its_scorer, hub_marker=None),
}
