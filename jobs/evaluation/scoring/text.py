"""`exact` and `cer`: a reply against a reference column of the input."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from jobs.evaluation.points import as_text
from jobs.evaluation.records import Record
from jobs.evaluation.scoring.columns import require_column
from jobs.evaluation.scoring.scorer import Ask, Asked, ScoreOptions, Scorer
from jobs.reader.cells import cell, is_blank, list_in
from jobs.store import Run
from pipelines.contract import Key
from pipelines.scorers import ScoreRequest
from pipelines.scorers.text import TextScorer
from prompt_utils.errors import RowError, SettingsError

_SOURCE_DECODER = json.JSONDecoder(parse_float=str)  # Numbers stay as they were written: 1.10 is not 1.1.


def text_scorer(name: str, runs: Sequence[Run], options: ScoreOptions) -> Scorer:
    column = options.reference
    for run in runs:
        if not (modality := run.manifest.settings["modality"]).endswith("2text"):
            raise SettingsError(f"{name} scores text, and {run.directory.name} is a {modality} run.")
        require_column([run], "--reference", column)
    return Scorer(
        name=name,
        description=f"the {'character error' if name == 'cer' else 'exact match'} rate against {column}",
        settings={"name": name, "reference": column},
        load=partial(TextScorer, name),
        asker=partial(_asker, str(column)),
        columns=["source", "text"],
        lower_is_better=name == "cer",
        reference=column,
    )


def _asker(column: str, run: Run) -> Ask:
    def ask(key: Key, record: Record) -> Asked:
        source, _ = _SOURCE_DECODER.raw_decode(record["source"].lstrip())
        references = _references(cell(source, column), column)
        return ScoreRequest(key, 0, "", text=record["text"] or "", references=references), ()

    return ask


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
