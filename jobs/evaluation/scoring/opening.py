"""From a scorer to plans: pinning its model, and beginning or going on with each run of scores.

A run of scores is named by all that shapes them, so other settings never resume it: they begin another.
"""

import copy
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from jobs.cli import program
from jobs.evaluation.scoring.samples import Samples
from jobs.evaluation.scoring.scorer import Ask, ScoreOptions, Scorer
from jobs.evaluation.scoring.stored import ScoreRun
from jobs.plan.code import Code, code_changes, code_of, forget_code, versions_of
from jobs.plan.fingerprint import forget_digests, result_settings
from jobs.plan.opening import lora_pins, pin_models
from jobs.plan.overrides import without_secret
from jobs.plan.resume import with_lora_pins
from jobs.plan.weights import Weights, hash_weights
from jobs.store import Manifest, Run, Store, progress_of
from jobs.store.base import unique_name
from jobs.store.chunks import Chunk
from jobs.store.directories import begin_run, make_folders
from jobs.store.manifest import fingerprint_of
from jobs.store.once import do_here
from jobs.store.run import runs_under
from jobs.workers.placement import is_cluster_task
from jobs.workers.scoring import ScoringPlan
from pipelines.contract import EngineUnavailable
from pipelines.engines import computes_here, engine_kind, require_installed
from pipelines.engines.pins import LORA_PINS
from pipelines.settings import ArSettings, Task
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset
from prompt_utils.redaction import redact_urls

_LIBRARIES = ("genbatch", "torch", "transformers", "vllm", "pillow")


class _Unfinished(NamedTuple):
    """A chunk's counts of samples."""

    name: str
    good: int
    tried: int
    scored: int


@dataclass(frozen=True)
class PinnedScorer:
    """A scorer with one commit of its model, which all the points share."""

    scorer: Scorer
    options: ScoreOptions
    task: Task
    asked: dict[str, Any]
    settings: dict[str, Any]
    weights: Weights
    code: Code
    precedent: Run | None = None  # Scores that it has given already.

    @property
    def identity(self) -> str:
        pins = [self.settings.get(key) for key in ("ar.revision", LORA_PINS)]
        return fingerprint_of([self.asked, pins, sorted(digest for _, digest in self.weights.values())])

    @property
    def versions(self) -> dict[str, str]:
        """Its model's name and revision, and the releases that computed the scores."""
        if self.scorer.job is None:
            return {}
        revision = self.settings.get("ar.revision") or self.settings.get("ar.files")
        code = list(self.precedent.manifest.code.values())[-1] if self.precedent else self.code
        model = redact_urls(self.settings.get("ar.model") or self.settings["ar.engine"])
        return {"model": model, **({"revision": revision} if revision else {}), **_libraries(code)}

    def open(
        self, directory: Store, samples: Samples, asker: Callable[[], Ask], contents: str = ""
    ) -> ScoringPlan:
        """The run there begins again if it was made from other `contents`."""
        manifest = self._manifest(samples, contents)
        found = Run.find(directory)
        if found and (self.options.again or _is_obsolete(found, manifest)):
            directory.delete_tree("")
            found = None
        if found is None:
            begin_run(directory, manifest)
        stored = Run.open(directory)
        make_folders(stored)
        latest: dict[str, Any] = {name: getattr(manifest, name) for name in ("rows", "samples", "weights")}
        scores = ScoreRun(Run(directory, stored.amend(lambda each: replace(each, **latest))), samples)
        unfinished = list(self._unfinished_chunks(scores))
        if unfinished and (changes := self._changes()):
            if any(each.tried < each.good for each in unfinished):
                advice = "Add --again to score everything anew, or accept_new_code=true to keep those."
                raise SettingsError(
                    "\n".join(["The stored scores were computed otherwise:", *changes, advice])
                )
            unfinished = []  # Only errors are left. A login node can still print the table.
        if unfinished:
            scores.run.amend(lambda each: replace(each, code=each.code | manifest.code))
        task = with_lora_pins(self.task, stored.manifest)
        task = replace(task, began=date.fromisoformat(stored.manifest.began))
        return ScoringPlan(
            run=scores.run,
            task=task,
            input=samples,
            code=self.code,
            load=self.scorer.load,
            asker=asker,
            columns=self.scorer.columns,
            wanted={each.name: each.good for each in unfinished},
            unscored=sum(each.good - each.scored for each in unfinished),
        )

    def _manifest(self, samples: Samples, contents: str) -> Manifest:
        tiers, rows, count = samples.shape
        arguments = list(map(without_secret, [*self.options.flags, *self.options.overrides]))
        return Manifest(
            id=unique_name(),
            began=self.precedent.manifest.began if self.precedent else date.today().isoformat(),
            fingerprint=self.identity,
            settings=self.settings,
            asked=self.asked,
            platform=self.task.platform,
            versions=versions_of(_LIBRARIES if self.scorer.job else _LIBRARIES[:1]),
            tiers=tiers,
            code={fingerprint_of(self.code)[:8]: self.code},
            weights=self.weights,
            input_rows=rows,
            input_contents=contents,
            rows=rows,
            samples=count,
            data={},
            arguments=arguments,
            working_directory=str(Path.cwd()),
            command=f"cd {shlex.quote(str(Path.cwd()))} && {program('score')} {shlex.join(arguments)}",
        )

    def _unfinished_chunks(self, scores: ScoreRun) -> Iterator[_Unfinished]:
        """A chunk that holds a replaced sample's score is emptied."""
        confirmed = {}
        for chunk in scores.run.grid:
            stamp, part = scores.samples.stamp(chunk.rows), scores.parts.get(chunk.name)
            valid = scores.valid_records(chunk, ())
            tried, scored = len(valid), valid["error"].null_count
            if not scores.is_current(chunk):
                held = scores.records(chunk, ())
                if part and 0 < len(held) == tried:
                    confirmed[chunk.name] = part._replace(read_from=stamp)
                elif scored < held["error"].null_count and self.scorer.imported is None:
                    _empty(scores.run, chunk)
                    tried = scored = 0
            if scored < chunk.size and scored < (good := scores.samples.count(chunk)):
                yield _Unfinished(chunk.name, good, tried, scored)
        scores.run.catalog.update(confirmed)

    def _changes(self) -> list[str]:
        """Why new scores may not stand beside the earlier ones in one table."""
        job = self.scorer.job
        if job is None or self.precedent is None or job.config.accept_new_code:
            return []
        earlier = self.precedent.manifest
        changes = code_changes(list(earlier.code.values())[-1], self.code)
        for key in ("ar.dtype", "ar.engine") if computes_here(self.task) else ():
            before, now = (each.get(key, "the checkpoint's") for each in (earlier.settings, self.settings))
            if before != now:
                changes.append(f"  {key}: {before} on {earlier.platform}, {now} on {self.task.platform} now")
        return changes


def _libraries(code: Code) -> dict[str, str]:
    """Without the hashes of wordings and of users' classes."""
    return {name: release for name, release in code.items() if " " not in name}


def pin(scorer: Scorer, options: ScoreOptions, runs: Sequence[Run]) -> PinnedScorer:
    """A point that joins a sweep later meets the commit that scored the others."""
    own, job = {"scorer": scorer.settings}, scorer.job
    if job is None:
        task = Task(find_preset("img2text", "auto"), ArSettings(engine=scorer.engine))
        return PinnedScorer(scorer, options, task, own, own, {}, code_of(task))
    forget_digests()
    forget_code()
    asked, task = result_settings(job, job.asked) | own, copy.deepcopy(job.task)
    assert task.ar is not None
    alike = [each for run in runs for each in runs_under(run.scores) if each.manifest.asked == asked]
    usable = [] if options.again else _of_the_served_model(task.ar, alike)
    precedent = next(filter(_has_scores, usable), None)
    # A cluster's task takes the commit that was pinned and fetched for it.
    if pinned := precedent or (next(iter(usable), None) if is_cluster_task() else None):
        task.ar.revision = pinned.manifest.settings.get("ar.revision")
    else:
        require_installed(str(task.ar.engine))
        pin_models(task, asked, [])
    settings = result_settings(job, task) | own
    if pins := lora_pins(task, [pinned] if pinned else []):
        settings[LORA_PINS] = pins
    weights = hash_weights(task, pinned.manifest.weights if pinned else {}, do_here)
    for run in alike if options.again else ():  # Or the next command might go back to their commit.
        run.directory.delete_tree("")
    pinned_scorer = PinnedScorer(scorer, options, task, asked, settings, weights, code_of(task))
    is_same = precedent and precedent.manifest.fingerprint == pinned_scorer.identity
    return replace(pinned_scorer, precedent=precedent if is_same else None)


def _of_the_served_model(ar: ArSettings, runs: list[Run]) -> list[Run]:
    """A server may run other weights under the same name by now. Finished scores need no server."""
    if runs and (served_model := engine_kind(str(ar.engine)).served_model):
        with suppress(EngineUnavailable):
            served = served_model("ar", ar)
            return [run for run in runs if run.manifest.settings["ar.revision"] == served]
    return runs


def _has_scores(run: Run) -> bool:
    return progress_of(run.in_full(), audit=False).done > 0


def _is_obsolete(found: Run, wanted: Manifest) -> bool:
    """A run without one score binds nobody to the hardware and libraries that it was begun on."""
    stored = found.manifest
    is_unlike = (stored.settings, stored.code) != (wanted.settings, wanted.code)
    return stored.input_contents != wanted.input_contents or (
        is_unlike and not is_cluster_task() and not _has_scores(found) and not found.leases.live()
    )


def _empty(run: Run, chunk: Chunk) -> None:
    run.directory.delete([run.part_key(chunk.name)])
    run.log(chunk.name).delete(run.log(chunk.name).numbers())
