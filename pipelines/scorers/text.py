"""`exact` and `cer`: a reply against its references."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

from rapidfuzz.distance import Levenshtein

from pipelines.contract import Result
from pipelines.scorers import MAIN, ScoreRequest
from pipelines.settings import Task


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def as_answer(text: str) -> str:
    """Only a closing mark goes: -5 is not 5, nor is 3.5 35."""
    text = _tidy(text).casefold()
    return text.rstrip(".!?。！？ ") or text


def exact(text: str, references: Sequence[str]) -> float:
    return float(as_answer(text) in map(as_answer, references))


def cer(text: str, references: Sequence[str]) -> float:
    text = _tidy(text)
    return min([Levenshtein.distance(text, each) / (len(each) or 1) for each in map(_tidy, references)])


TEXT_MEASURES: dict[str, Callable[[str, Sequence[str]], float]] = {"exact": exact, "cer": cer}


class TextScorer:
    def __init__(self, name: str, task: Task) -> None:
        self._measure = TEXT_MEASURES[name]

    def stream(self, requests: Iterable[ScoreRequest], task: Task) -> Iterator[Result]:
        for request in requests:
            yield Result(request.key, metrics={MAIN: self._measure(request.text, request.references)})

    def close(self) -> None:
        pass
