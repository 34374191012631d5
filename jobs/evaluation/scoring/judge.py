"""`vqa`: an img2text job that reads a run as its data and weighs Yes against No."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jobs.evaluation.inputs import draws
from jobs.evaluation.records import Record
from jobs.evaluation.scoring.scorer import Metric, Scorer
from jobs.evaluation.scoring.stored import holds_replaced_samples
from jobs.launchers.local import fill
from jobs.plan.drafts import Draft, draft_all
from jobs.plan.fingerprint import comparable
from jobs.plan.opening import open_plan
from jobs.plan.plan import Plan
from jobs.plan.points import Invocation
from jobs.plan.resume import OtherInput, Verdict, examine
from jobs.store import Manifest, Run, Store, progress_of
from jobs.store.manifest import fingerprint_of
from jobs.store.run import runs_under
from prompt_utils.errors import RowError, SettingsError

DEFAULT_JUDGE = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = 'Does this image show "{prompt}"? Answer Yes or No.'
_FIXED_KEYS = ("modality", "samples", "data.path", "data.limit", "output.dir", "launcher", "dry_run")


class JudgeError(RuntimeError):
    """The judge's job died, and the message says where its log is."""


def vqa_scorers(
    runs: Sequence[Run], overrides: Sequence[str], config_dirs: Sequence[Path], *, again: bool
) -> list[Scorer | None]:
    """Judge the finished runs with one load of the model. An unfinished run gets None."""
    for run in runs:
        if not draws(run):
            raise SettingsError(f"vqa scores images, and {run.directory.name} drew none.")
    finished = [run for run in runs if not progress_of(run).missing]
    if not finished:
        raise SettingsError(f"vqa needs a finished run. Finish it first:\n  {runs[0].manifest.command}")
    drafts = {run.directory: _draft(run, overrides, config_dirs, again=again) for run in finished}
    plans = _open_plans(drafts)
    _generate(list(plans.values()), drafts[finished[0].directory][0])
    return [_scorer(plans[run.directory].run) if run.directory in plans else None for run in runs]


def _draft(
    run: Run, overrides: Sequence[str], config_dirs: Sequence[Path], *, again: bool
) -> tuple[Draft, Invocation]:
    keys = {override.lstrip("+").partition("=")[0] for override in overrides}
    if fixed := keys.intersection(_FIXED_KEYS):
        raise SettingsError(f"vqa sets {', '.join(sorted(fixed))} itself, so leave it out.")
    defaults = ["modality=img2text", "ar.choices=[Yes,No]"]
    if not keys & {"model", "ar.model"}:
        # One tile for each image instead of 17, which would take a CPU a minute.
        defaults += [f"ar.model={DEFAULT_JUDGE}", "ar.options.mm_processor_kwargs.do_image_splitting=false"]
    if not keys & {"prompt", "data.prompt_column"}:
        defaults.append(f"data.template={QUESTION}")
    quoted = str(run.directory).replace("'", "\\'")
    invocation = Invocation([*defaults, *overrides, f"data.path='{quoted}'"], config_dirs=config_dirs)
    (draft,) = draft_all(invocation)
    # Inside the run, so that the answers move with its images and vanish with them.
    judged = next(
        (each for each in runs_under(run.judges) if comparable(each.manifest.asked) == draft.asked), None
    )
    directory = judged.directory if judged else run.judges / fingerprint_of(draft.asked)
    if judged and (again or holds_replaced_samples(run, _identity(judged.manifest))):
        run.judges.delete_tree(directory.name)
    invocation = replace(invocation, overrides=[*invocation.overrides, f"output.dir={directory}"])
    return replace(draft.at(directory), is_named_by_us=False), invocation


def _open_plans(drafts: dict[Store, tuple[Draft, Invocation]]) -> dict[Store, Plan]:
    """A point that joins a sweep later meets the same commit of the judge."""
    plans: dict[Store, Plan] = {}
    revision = None
    for directory in sorted(drafts, key=lambda directory: not Run.find(drafts[directory][0].directory)):
        draft, invocation = drafts[directory]
        if revision:
            draft.job.task.stages["ar"].revision = revision
        plans[directory] = open_plan(_examine(draft), invocation)
        revision = revision or plans[directory].run.manifest.settings.get("ar.revision")
    return plans


def _examine(draft: Draft) -> Verdict:
    try:
        return examine(draft)
    except OtherInput:
        draft.directory.delete_tree("")  # An image was drawn again, so its answer is stale.
        return examine(draft)


def _generate(plans: Sequence[Plan], draft: Draft) -> None:
    if all(progress_of(plan.run).is_finished for plan in plans):
        return
    print(f"Judging with {draft.job.task.stages['ar'].model}.", file=sys.stderr)
    outcome = fill(plans, draft, draft.directory)
    if outcome.stop_signal:
        raise KeyboardInterrupt
    for failure in outcome.failures.values():
        raise (SettingsError if failure.exit_code == 2 else JudgeError)(failure.message)


def _identity(judged: Manifest) -> str:
    return fingerprint_of(judged.settings)


def _scorer(judged: Run) -> Scorer:
    answers: dict[tuple[int, int], dict[str, Any]] = {}

    def score(record: Record) -> float:
        key = record["row"], record["sample"]
        if key not in answers:
            columns = ["row", "sample", "probabilities", "error", "warnings"]
            table = judged.chunk_table(judged.grid.chunk_of(*key), columns)
            answers.clear()
            answers.update({(answer["row"], answer["sample"]): answer for answer in table.to_pylist()})
        answer = answers.get(key, {"error": "not judged yet: another worker holds the sample"})
        if answer["error"] or not answer["probabilities"]:
            reasons = [answer["error"], *answer.get("warnings", ())]
            raise RowError(
                next(filter(None, reasons), "no probabilities: the judge's engine ignored ar.choices")
            )
        return float(answer["probabilities"][0])

    settings = judged.manifest.settings
    description = f"the probability of {settings['ar.choices'][0]} from {settings['ar.model']}"
    return Scorer(Metric("vqa", description, _identity(judged.manifest)), score, ["row", "sample"])
