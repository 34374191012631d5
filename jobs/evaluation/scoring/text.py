"""`exact` and `cer`: a reply against a reference column of the input."""

import json
import unicodedata
from collections.abc import Callable
from typing import Any

from rapidfuzz.distance import Levenshtein

from jobs.evaluation.points import as_text
from jobs.evaluation.records import Record
from jobs.evaluation.scoring.columns import require_column
from jobs.evaluation.scoring.scorer import Metric, Scorer
from jobs.reader.cells import cell, is_blank, list_in
from jobs.store import Run
from jobs.store.manifest import fingerprint_of
from prompt_utils.errors import RowError, SettingsError

_SOURCE_DECODER = json.JSONDecoder(parse_float=str)  # Numbers stay as they were written: 1.10 is not 1.1.


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _as_answer(text: str) -> str:
    """Only a closing mark goes: -5 is not 5, nor is 3.5 35."""
    text = _tidy(text).casefold()
    return text.rstrip(".!?。！？ ") or text


def exact(text: str, references: list[str]) -> float:
    return float(_as_answer(text) in map(_as_answer, references))


def cer(text: str, references: list[str]) -> float:
    return min(Levenshtein.distance(_tidy(text), each) / max(len(each), 1) for each in map(_tidy, references))


TEXT_MEASURES: dict[str, Callable[[str, list[str]], float]] = {"exact": exact, "cer": cer}


def _references(value: Any, column: str) -> list[str]:
    if isinstance(value, str) and value.strip() and not value.startswith("["):
        return [value]
    answers = value if isinstance(value, list) else [value]
    listed = list_in(value) if isinstance(value, str) else None
    if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
        answers += listed
    if any(isinstance(each, dict) for each in answers):
        raise RowError(f"bad reference: {column!r} holds an object. Name the text in it with a dotted path")
    if references := [as_text(each) for each in answers if not is_blank(each)]:
        return references
    raise RowError(f"no reference: the row has nothing in {column!r}")


def text_scorer(name: str, run: Run, column: str | None) -> Scorer:
    if not (modality := run.manifest.settings["modality"]).endswith("2text"):
        raise SettingsError(f"{name} scores text, and {run.directory.name} is a {modality} run.")
    require_column([run], "--reference", column)
    measure, path = TEXT_MEASURES[name], str(column)

    def score(record: Record) -> float:
        value = cell(_SOURCE_DECODER.decode(record["source"]), path)
        return measure(record["text"] or "", _references(value, path))

    description = f"the {'character error' if name == 'cer' else 'exact match'} rate against {column}"
    metric = Metric(name, description, fingerprint_of([name, column]), name == "cer")
    return Scorer(metric, score, ["source", "text"])
