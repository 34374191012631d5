"""`vqa` and `judge`: what a chat model is shown of each sample, and what it is asked."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jobs.evaluation.inputs import Inputs, draws, takes_images
from jobs.evaluation.points import as_text
from jobs.evaluation.records import Record
from jobs.evaluation.scoring import prompts
from jobs.evaluation.scoring.columns import require_column
from jobs.evaluation.scoring.pictures import drawn_picture, edit_notes, prompt_asker, require_pictures
from jobs.evaluation.scoring.prompts import Filler, Wording
from jobs.evaluation.scoring.scorer import Ask, Asked, ScoreOptions, Scorer
from jobs.evaluation.scoring.settings import WORDING, chat_job, quoted, typed_keys
from jobs.reader.cells import cell, is_blank, list_in
from jobs.reader.hashing import COMPARED_COLUMNS
from jobs.reader.settings import DataSettings
from jobs.store import Run
from pipelines.contract import Key
from pipelines.scorers import MAIN, Question, ScoreRequest
from pipelines.scorers.judge import RATINGS, Judge, Rater, Vqa, object_schema
from pipelines.scorers.text import as_answer
from prompt_utils.errors import RowError, SettingsError

DEFAULT_VQA_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = 'Does this image show "{prompt}"? Answer Yes or No.'
_MOST_NUMBERS = 32  # A judge may make up new names in every answer.

_REPLY = "A model was asked:\n{prompt}\n\nIt replied:\n{run.text}\n\n"
# By modality: what the judge is looking at, and what it rates by default.
_BRIEFS = {
    "text2img": ("", 'Rate how well this image shows "{prompt}"'),
    "img2img": (
        "The last image is an edit of what comes before it. ",
        'Rate how well it carries out "{prompt}" and leaves the rest as it was',
    ),
    "img2text": (_REPLY, "Rate how correct and helpful the reply is"),
    "text2text": (_REPLY, "Rate how correct and helpful the reply is"),
}
_RATE = ', from 0 to 10. Answer in JSON, as {{"score": NUMBER}}.'
_ANSWER = '{question}\nAnswer in JSON, as {{"answer": CHOICE}}. The choices are: {choices}.'
_RATING_SCHEMA = object_schema(MAIN, {"type": "integer", "enum": list(RATINGS)})


def vqa_scorer(runs: Sequence[Run], options: ScoreOptions) -> Scorer:
    require_pictures("vqa", runs)
    defaults = ["modality=img2text", quoted("data.path", runs[0].directory), "ar.choices=[Yes,No]"]
    if not options.model and not typed_keys(options) & {"model", "ar.model"}:
        # One tile for each image instead of 17, which would take a CPU a minute.
        defaults += [
            f"ar.model={DEFAULT_VQA_MODEL}",
            "ar.options.mm_processor_kwargs.do_image_splitting=false",
        ]
    job = chat_job(options, defaults)
    if not (choices := job.config.ar.choices):
        raise SettingsError("vqa weighs ar.choices, so it needs some.")
    wording = Wording.of(job, QUESTION, options.prompt, runs)
    return Scorer(
        name="vqa",
        description=f"the probability of {choices[0]} to {wording.subject}",
        settings={"name": "vqa", **vars(wording)},
        load=Vqa,
        asker=partial(prompt_asker, wording),
        columns=[*prompts.COLUMNS, "image"],
        job=job,
        notes=[*edit_notes("vqa", runs), *wording.notes(runs)],
    )


def judge_scorer(runs: Sequence[Run], options: ScoreOptions) -> Scorer:
    keys, first = typed_keys(options), runs[0]
    if not options.model and not keys & {"model", "ar.model", "ar.engine"}:
        raise SettingsError("judge needs a chat model. Name one, as in --model Qwen/Qwen3-VL-8B-Instruct.")
    modalities = sorted({run.manifest.settings["modality"] for run in runs})
    if len(modalities) > 1:
        raise SettingsError(f"judge asks one question, and these runs are {' and '.join(modalities)}.")
    if modalities[0].endswith("img"):
        require_pictures("judge", runs)
    if options.questions:
        require_column(runs, "--questions", options.questions)
    if clash := keys & ({"ar.choices", "ar.json_schema"} if options.questions else {"ar.choices"}):
        raise SettingsError(f"judge reads an answer in JSON of its own shape, so leave {clash.pop()} out.")

    sees = "img2text" if draws(first) or takes_images(first) else "text2text"
    defaults = [f"modality={sees}", quoted("data.path", first.directory), "ar.temperature=0"]
    is_rating = not options.questions and not keys.intersection([*WORDING, "ar.json_schema"])
    job = chat_job(options, defaults + [f"ar.json_schema={json.dumps(_RATING_SCHEMA)}"] * is_rating)
    scene, rating = _BRIEFS[modalities[0]]
    default = scene + (_ANSWER if options.questions else rating + _RATE)
    wording = Wording.of(
        job, default, options.prompt, runs, ("question", "choices") if options.questions else ()
    )
    if not draws(first) and "run.text" not in wording.names:
        raise SettingsError("The judge would not see the reply. Put {run.text} in data.template.")
    if options.questions and "question" not in wording.names:
        raise SettingsError("The judge would not see the questions. Put {question} in data.template.")
    scorer = Scorer(
        name="judge",
        description=f"the answer to {wording.subject}",
        settings={"name": "judge", "questions": options.questions, **vars(wording)},
        load=Judge,
        asker=partial(_judge_asker, wording, options.questions),
        columns=list({*prompts.COLUMNS, *COMPARED_COLUMNS, "image"}),
        job=job,
        notes=wording.notes(runs),
    )
    if options.questions:
        return replace(scorer, description=f"the share of right answers to the column {options.questions}")
    if is_rating:
        return replace(scorer, description="a rating from 0 to 10", load=Rater)
    return replace(scorer, numbers=None, most_numbers=_MOST_NUMBERS)


def _judge_asker(wording: Wording, column: str | None, run: Run) -> Ask:
    filler, inputs = Filler(wording, run), Inputs(run)
    conditions = len(DataSettings(**run.manifest.data).condition_columns)  # A mask is no input picture.

    def ask(key: Key, record: Record) -> Asked:
        given = inputs.images(record) if takes_images(run) else ()
        if takes_images(run) and not given:
            raise RowError("input pictures gone: they have been moved or changed since")
        pictures = [*given[: len(given) - conditions], *([drawn_picture(record)] if draws(run) else ())]
        if column is None:
            return ScoreRequest(key, 0, filler.fill(record)), pictures
        questions = [
            each._replace(
                prompt=filler.fill(record, {"question": each.prompt, "choices": ", ".join(each.choices)})
            )
            for each in _questions(cell(json.loads(record["source"]), column), column)
        ]
        return ScoreRequest(key, 0, "", questions=questions), pictures

    return ask


def _questions(value: Any, column: str) -> list[Question]:
    """A cell holds one or a list. Each is a text whose answer should be yes, or an object as in TIFA."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = list_in(value.strip())
        if not isinstance(value, list):
            raise RowError(f"bad question: {column!r} begins as a list, and is not one")
    if value == [] or is_blank(value):
        raise RowError(f"no question: the row has nothing in {column!r}")
    return list(map(_question, value if isinstance(value, list) else [value]))


def _question(value: Any) -> Question:
    fields = value if isinstance(value, dict) else {"question": value}
    text, answer, choices = (fields.get(name) for name in ("question", "answer", "choices"))
    if not isinstance(text, str) or is_blank(text) or not isinstance(choices, list | None):
        raise RowError(f"bad question: {value!r:.80}")
    if isinstance(answer, bool | None):
        answer = "no" if answer is False else "yes"
    question = Question(text, list(map(as_text, choices or ("yes", "no"))), as_text(answer))
    if as_answer(question.answer) not in map(as_answer, question.choices):
        raise RowError(f"bad question: its answer is not among its choices in {value!r:.80}")
    return question
