"""`reuse=OLD_RUN`: copying the good samples whose requests a new run has too, wherever their rows now lie."""

import json
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import xxhash

from jobs.plan.code import code_of, require_same_code
from jobs.plan.drafts import Draft
from jobs.plan.fingerprint import changed_settings, result_settings
from jobs.plan.plan import Plan
from jobs.plan.resume import adopt, siblings
from jobs.plan.weights import changed_weights, hash_weights
from jobs.reader.hashing import input_hash, pictures_of, pictures_stamp, prompt_of
from jobs.reader.rows import Row
from jobs.store import SCHEMA, Run, find_runs, progress_of
from jobs.store.claims import Claim
from jobs.store.leases import WorkerId
from jobs.store.manifest import fingerprint_of
from jobs.store.schema import keys_of, to_batch
from prompt_utils.errors import RowError, SettingsError

_CACHED_BYTES = 1 << 30
_KEY_COLUMNS = ("row", "sample", "error", "input_hash", "prompt", "source", "finish_reason", "output_tokens")


def _obstacles(draft: Draft, old: Run) -> list[str]:
    """How the old run's settings differ, apart from those that its requests show."""
    changes = changed_settings(old.manifest.settings, result_settings(draft.job, adopt(draft, old.manifest)))
    free = ["prompt", "data." if old.hashes_its_inputs else "data.template", "data.id_column"]
    # Without a number, the new limit is the engine's own, and nobody can tell which replies fit.
    free += ["ar.max_tokens"] if draft.job.task.ar and draft.job.task.ar.max_tokens else []
    lines = [line for key, line in changes.items() if not key.startswith(tuple(free))]
    return lines + old.upgrade_obstacles(accept_new_code=draft.job.config.accept_new_code)


def find_reusable(draft: Draft, *, required: bool) -> Run | None:
    """The run that `reuse` names, or the point of that sweep which has this job's settings."""
    if draft.job.config.reuse is None:
        return None
    runs = find_runs(draft.job.config.reuse)
    old = min(runs, key=lambda run: (len(_obstacles(draft, run)), run.directory.name != draft.directory.name))
    if old.directory == draft.directory:
        raise SettingsError(f"reuse={old.directory} is this run's own directory. Choose another output.dir.")
    lines = _obstacles(draft, old)
    lines = lines or changed_weights(
        old.manifest.weights, hash_weights(draft.job.task, old.manifest.weights, draft.share)
    )
    if (
        not lines
        and not old.hashes_its_inputs
        and (draft.job.task.preset.takes_images or draft.job.earlier_run)
    ):
        lines = ["  it does not record which pictures or thoughts its samples were given"]
    if lines and required:
        raise SettingsError("\n".join([f"reuse={old.directory} would not give this job's results:", *lines]))
    if not lines and not draft.job.config.accept_new_code:
        require_same_code(old, code_of(adopt(draft, old.manifest)))
    return None if lines else old


def matching_run(draft: Draft, runs: Iterable[Run]) -> Run | None:
    usable = (run for run in runs if run.hashes_its_inputs and run.directory != draft.directory)
    return next((run for run in usable if not _obstacles(draft, run)), None)


def reusable_sibling(draft: Draft) -> Run | None:
    """A run beside a new default folder, with the same settings and some good samples."""
    similar = (
        run for run in siblings(draft) if run.directory != draft.directory and not _obstacles(draft, run)
    )
    same_prompt = (run for run in similar if run.manifest.settings.get("prompt") == draft.job.config.prompt)
    return next((run for run in same_prompt if progress_of(run, audit=False).done), None)


def copy_reusable(draft: Draft, plan: Plan, old: Run) -> int:
    """Returns how many samples were copied. It is done once, however many processes ask."""
    run, layout = plan.run, plan.input.layout
    asked = [run.manifest.id, old.manifest.id, run.manifest.rows, run.manifest.samples, layout.contents]
    key = f"reuse-{fingerprint_of(asked)}"
    run.amend(lambda stored: replace(stored, code=old.manifest.code | stored.code))
    return int(draft.share({key: lambda: _copy(plan, old, draft.job.config.lease_seconds)})[key])


def _copy(plan: Plan, old: Run, lease_seconds: float) -> int:
    run, copied = plan.run, 0
    matches, records = _match(plan, old), _OldRecords(old)
    # It takes no lease, so a worker that is at the run already may take any chunk from it.
    worker = WorkerId.new(lease_seconds)
    for chunk in run.grid:
        old_rows = matches[chunk.rows.start : chunk.rows.stop, chunk.samples.start : chunk.samples.stop]
        if (old_rows < 0).all() or (
            claim := Claim.take(run, chunk, worker, plan.input.layout.stamp(chunk.rows))
        ) is None:
            continue
        rows = {row.index: row for row in plan.input.read(chunk.rows)}
        to_do = claim.keys_to_do(retry=True)
        found = [(rows[row], sample) for row, sample in to_do if matches[row, sample] >= 0]
        copies = [
            records.get(int(matches[row.index, sample]), sample) | _place(row, sample)
            for row, sample in found
        ]
        batch = to_batch({name: [copy[name] for copy in copies] for name in SCHEMA.names}) if copies else None
        if batch is not None and len(copies) == len(to_do):
            claim.publish(batch)
        else:
            if batch is not None:
                claim.save(batch)
            claim.release()
        copied += len(copies)
    return copied


def _place(row: Row, sample: int) -> dict[str, Any]:
    """What a copied record takes from its new row. Its seed and its result stay."""
    return {
        "id": row.id,
        "row": row.index,
        "source": row.source,
        "input_file": row.file,
        "input_page": row.page,
        "input_stamp": pictures_stamp(pictures_of(row, sample)),
        "input_hash": input_hash(row, sample),
    }


def _match(plan: Plan, old: Run) -> Any:
    """For each new row and sample, the old row to copy that sample from, or -1. None is used twice.

    Old rows `a b a` and new rows `b b a a` give `-1 1 2 0`: rows that stayed match first.
    """
    import numpy as np
    import pandas

    rows, samples = plan.run.manifest.rows, plan.run.manifest.samples
    before = pandas.DataFrame(_numbers(_old_requests(plan, old)), columns=["request", "sample", "row"])
    now = pandas.DataFrame(_numbers(_new_requests(plan, old)), columns=["request", "sample", "row"])
    matches = np.full((rows, samples), -1)
    # A row that has not moved keeps its own samples. Otherwise it could be drawn with a copy's seed.
    stayed = now.merge(before)
    matches[stayed["row"], stayed["sample"]] = stayed["row"]
    moved = []
    for side in (now, before):
        side = side[side.merge(stayed, how="left", indicator=True)["_merge"].to_numpy() == "left_only"]
        moved.append(side.assign(repeat=side.groupby(["request", "sample"]).cumcount()))
    pairs = moved[0].merge(moved[1], on=["request", "sample", "repeat"], suffixes=("", "_before"))
    matches[pairs["row"], pairs["sample"]] = pairs["row_before"]
    return matches


def _numbers(requests: Iterable[tuple[str, int, int]]) -> Any:
    import numpy as np

    numbers = array("q")
    for request, sample, row in requests:
        numbers.extend((xxhash.xxh3_64_intdigest(request.encode()) >> 1, sample, row))
    return np.frombuffer(numbers, np.int64).reshape(-1, 3)


def _old_requests(plan: Plan, old: Run) -> Iterator[tuple[str, int, int]]:
    would_end_alike = _length_test(
        old.manifest.settings.get("ar.max_tokens"), plan.run.manifest.settings.get("ar.max_tokens")
    )
    for record in old.records(_KEY_COLUMNS):
        request = (
            record["input_hash"]
            if old.hashes_its_inputs
            else json.dumps([record["prompt"], record["source"]])
        )
        if request and record["error"] is None and would_end_alike(record):
            yield request, record["sample"], record["row"]


def _new_requests(plan: Plan, old: Run) -> Iterator[tuple[str, int, int]]:
    for row in plan.input.read(range(plan.run.manifest.rows)):
        request = None
        for sample in range(plan.run.manifest.samples) if row.error is None else ():
            try:
                if not old.hashes_its_inputs:
                    request = None if old.misread(row) else json.dumps([prompt_of(row, sample), row.source])
                elif request is None or row.earlier:
                    request = input_hash(row, sample)
            except RowError:
                break  # The worker will record it.
            if request:
                yield request, sample, row.index


def _length_test(before: int | None, now: int | None) -> Callable[[dict[str, Any]], bool]:
    """Whether a reply under the old `ar.max_tokens` is also the reply under the new one."""
    if before == now:
        return lambda record: True

    def ended_below(record: dict[str, Any]) -> bool:
        length = record["output_tokens"] or before
        return record["finish_reason"] == "stop" and length is not None and length <= (now or 0)

    return ended_below


class _OldRecords:
    """Looks records up by key, keeping the chunks that were used last."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._chunks: OrderedDict[str, tuple[Any, dict[tuple[int, int], int]]] = OrderedDict()

    def get(self, row: int, sample: int) -> dict[str, Any]:
        chunk = self._run.grid.chunk_of(row, sample)
        if chunk.name not in self._chunks:
            while sum(table.nbytes for table, _ in self._chunks.values()) > _CACHED_BYTES:
                self._chunks.popitem(last=False)
            table = self._run.chunk_table(chunk, SCHEMA.names)
            self._chunks[chunk.name] = table, {key: index for index, key in enumerate(keys_of(table))}
        self._chunks.move_to_end(chunk.name)
        table, positions = self._chunks[chunk.name]
        return dict(table.slice(positions[row, sample], 1).to_pylist()[0])
