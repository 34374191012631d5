"""`clip`, `similarity` and `fd`: which pictures and texts an encoder is given."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import xxhash

from jobs.evaluation.inputs import draws, takes_images
from jobs.evaluation.matching import match_rows
from jobs.evaluation.records import Record
from jobs.evaluation.scoring import prompts
from jobs.evaluation.scoring.prompts import Filler, Wording
from jobs.evaluation.scoring.samples import RunSamples
from jobs.evaluation.scoring.scorer import Ask, Asked, ScoreOptions, Scorer
from jobs.evaluation.scoring.settings import LAUNCHING, encoder_job, require_only
from jobs.reader.images import EmbeddedPicture
from jobs.store import Run, find_runs
from jobs.store.locations import resolved
from jobs.store.schema import keys_of
from pipelines.contract import Key
from pipelines.scorers import MAIN, LazyScorer, ScoreRequest
from pipelines.scorers.psnr import PSNR, Psnr
from prompt_utils.errors import RowError, SettingsError

DEFAULT_CLIP = "google/siglip-base-patch16-224"
DEFAULT_ENCODER = "facebook/dinov2-small"
NO_MODEL = "none"


def require_pictures(scorer: str, runs: Sequence[Run]) -> None:
    for run in runs:
        if not draws(run):
            raise SettingsError(f"{scorer} scores images, and {run.directory.name} drew none.")


def edit_notes(scorer: str, runs: Sequence[Run]) -> list[str]:
    note = f"On an edit, {scorer} sees only the output. --scorer judge sees the input pictures too."
    return [note] if any(map(takes_images, runs)) else []


def drawn_picture(record: Record) -> EmbeddedPicture:
    return EmbeddedPicture(record["image"]["bytes"])


def prompt_asker(wording: Wording, run: Run) -> Ask:
    filler = Filler(wording, run)
    return lambda key, record: (ScoreRequest(key, 0, filler.fill(record)), [drawn_picture(record)])


def clip_scorer(runs: Sequence[Run], options: ScoreOptions) -> Scorer:
    require_pictures("clip", runs)
    job = encoder_job(options, DEFAULT_CLIP)
    wording = Wording.of(job, "{prompt}", options.prompt, runs)
    measure = "the model's logit for" if job.config.ar.options.get("logits") else "100 x the cosine of"
    return Scorer(
        name="clip",
        description=f"{measure} the image and {wording.subject}",
        settings={"name": "clip", **vars(wording)},
        load=LazyScorer("clip", "Clip"),
        asker=partial(prompt_asker, wording),
        columns=[*prompts.COLUMNS, "image"],
        job=job,
        notes=[*edit_notes("clip", runs), *wording.notes(runs)],
    )


def features_scorer(runs: Sequence[Run], options: ScoreOptions) -> Scorer:
    """It stores the embeddings from which `fd` is computed, whatever they are compared with."""
    require_pictures("fd", runs)
    return Scorer(
        name="fd",
        description=f"the Fréchet and kernel distances to the pictures of {options.against}",
        settings={"name": "features"},
        load=LazyScorer("encoder", "Features"),
        asker=_picture_asker,
        columns=["image"],
        job=encoder_job(options, DEFAULT_ENCODER),
        numbers={},
        lower_is_better=True,
    )


def _picture_asker(run: Run) -> Ask:
    return lambda key, record: (ScoreRequest(key, 0, ""), [drawn_picture(record)])


def similarity_scorer(runs: Sequence[Run], options: ScoreOptions) -> Scorer:
    if not options.against:
        raise SettingsError(
            "similarity compares with another run, or a point of a sweep. Name it with --against."
        )
    other, *more = find_runs(resolved(options.against))
    if more:
        raise SettingsError(
            f"--against {options.against} is a sweep. Name a point, such as {other.directory}."
        )
    require_pictures("similarity", [*runs, other])
    # By its pictures, so that no score outlives the one that it was measured against.
    contents = xxhash.xxh3_128()
    for chunk in other.grid:
        contents.update(repr(RunSamples(other).digests(chunk)).encode())
    theirs = f"the same sample of {other.directory.name}"
    decibels = f"the PSNR in dB against {theirs}"
    scorer = Scorer(
        name="similarity",
        description=decibels,
        settings={"name": "similarity", "against": contents.hexdigest()},
        load=Psnr,
        asker=partial(_pair_asker, other),
        columns=["image"],
        numbers={PSNR: decibels},
        needs_worker=True,
    )
    if options.model == NO_MODEL:
        require_only(f"--model {NO_MODEL}", LAUNCHING, options)
        return scorer
    return replace(
        scorer,
        description=f"the cosine of the image's embedding and that of {theirs}",
        load=LazyScorer("similarity", "Similarity"),
        job=encoder_job(options, DEFAULT_ENCODER),
        numbers={MAIN: "", PSNR: decibels},
    )


def _pair_asker(other: Run, run: Run) -> Ask:
    ours, theirs = match_rows([run, other]).prompts
    their_rows = {prompt: row for row, prompt in enumerate(theirs.tolist())}
    held_chunk, held = None, dict[Key, bytes]()

    def ask(key: Key, record: Record) -> Asked:
        nonlocal held_chunk, held
        if (row := their_rows.get(int(ours[key[0]]))) is None:
            raise RowError("not in the other run: it has no such prompt")
        if (chunk := other.grid.chunk_of(row, key[1])) != held_chunk:
            table = other.chunk_table(chunk, ["row", "sample", "image"])
            images = zip(keys_of(table), table["image"].to_pylist(), strict=True)
            held_chunk, held = chunk, {place: image["bytes"] for place, image in images if image}
        if (row, key[1]) not in held:
            raise RowError("not in the other run: that sample failed or is missing")
        return ScoreRequest(key, 0, ""), [EmbeddedPicture(held[row, key[1]]), drawn_picture(record)]

    return ask
