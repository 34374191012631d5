"""`vqa` and `judge`: any chat engine is asked about a sample, and its replies become numbers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from statistics import fmean
from typing import Any

from pipelines.contract import Key, Request, Result
from pipelines.engines import engine_kind
from pipelines.scorers import MAIN, Question, ScoreRequest
from pipelines.scorers.text import as_answer
from pipelines.settings import Task
from prompt_utils.errors import RowError
from prompt_utils.verdicts import numbers_in, verdict_in

RATINGS = range(11)


def object_schema(name: str, value: dict[str, Any]) -> dict[str, Any]:
    """Of a JSON object with this one field."""
    return {"type": "object", "properties": {name: value}, "required": [name], "additionalProperties": False}


class _ChatScorer(ABC):
    def __init__(self, task: Task) -> None:
        assert task.ar is not None
        kind = engine_kind(str(task.ar.engine))
        self._chat = kind.load(task)
        self._takes_schemas = kind.chat_fields is None or "response_format" in kind.chat_fields

    @abstractmethod
    def read(self, request: ScoreRequest, replies: Sequence[Result]) -> dict[str, float]:
        """There is a good reply for each question, or one for the prompt. Raises RowError."""

    def stream(self, requests: Iterable[ScoreRequest], task: Task) -> Iterator[Result]:
        # A sample may have several questions, so each call has a key of its own.
        waiting: dict[Key, tuple[ScoreRequest, list[Result | None], int]] = {}
        numbers = count()

        def calls() -> Iterator[Request]:
            for request in requests:
                asked = [(each.prompt, self._fields(each)) for each in request.questions]
                replies: list[Result | None] = [None] * (len(asked) or 1)
                for place, (prompt, fields) in enumerate(asked or [(request.prompt, {})]):
                    waiting[key := (next(numbers), 0)] = request, replies, place
                    yield Request(key, request.seed, prompt, request.images, chat_fields=fields)

        for reply in self._chat.stream(calls(), task):
            if reply.key in waiting:
                request, replies, place = waiting.pop(reply.key)
                replies[place] = reply
                if all(replies):
                    yield self._result(request, list(filter(None, replies)))

    def _fields(self, question: Question) -> dict[str, Any]:
        schema = object_schema("answer", {"type": "string", "enum": list(question.choices)})
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return {"response_format": wanted} if self._takes_schemas else {}

    def _result(self, request: ScoreRequest, replies: list[Result]) -> Result:
        if failed := next((reply for reply in replies if reply.error is not None), None):
            return Result(request.key, error=failed.error)
        result = replace(replies[0], key=request.key)
        if request.questions:
            result = Result(request.key, text=json.dumps([each.text for each in replies], ensure_ascii=False))
        try:
            return replace(result, metrics=self.read(request, replies))
        except RowError as error:
            return replace(result, error=str(error))

    def close(self) -> None:
        self._chat.close()


class Vqa(_ChatScorer):
    def read(self, request: ScoreRequest, replies: Sequence[Result]) -> dict[str, float]:
        (reply,) = replies
        if not reply.probabilities:
            raise RowError(next(iter(reply.warnings), "no probabilities: the engine ignored ar.choices"))
        return {MAIN: reply.probabilities[0]}


class Judge(_ChatScorer):
    def read(self, request: ScoreRequest, replies: Sequence[Result]) -> dict[str, float]:
        if any(reply.finish_reason == "length" for reply in replies):
            raise RowError("answer cut: it reached ar.max_tokens")
        verdicts = [verdict_in(reply.text or "") for reply in replies]
        if request.questions:
            return {MAIN: fmean(map(_is_right, request.questions, verdicts))}
        if not (numbers := numbers_in(verdicts[0])):
            raise RowError(f"answer without a number: {replies[0].text!r:.80}")
        return numbers


class Rater(Judge):
    def read(self, request: ScoreRequest, replies: Sequence[Result]) -> dict[str, float]:
        """A server may ignore the schema that it is sent."""
        rating = super().read(request, replies).get(MAIN)
        if rating is None or not RATINGS[0] <= rating <= RATINGS[-1]:
            raise RowError(f"answer off the scale: {replies[0].text!r:.80}")
        return {MAIN: rating}


def _is_right(question: Question, verdict: dict[str, Any]) -> bool:
    given = next((value for name, value in verdict.items() if name.lower() == "answer"), None)
    answer = ("no", "yes")[given] if isinstance(given, bool) else as_answer(str(given))
    if given is None or answer not in map(as_answer, question.choices):
        raise RowError(f"answer among no choices: {json.dumps(verdict):.80}")
    return answer == as_answer(question.answer)
