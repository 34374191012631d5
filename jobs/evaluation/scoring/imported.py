"""`--from`: giving each line of a result file to its sample. A line that fits no sample stops the import."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from jobs.evaluation.points import Point, find_points
from jobs.evaluation.records import Record
from jobs.evaluation.scoring.result_files import Entry, ResultFile, read_result_file
from jobs.evaluation.scoring.scorer import Ask, Asked, ScoreOptions, Scorer
from jobs.evaluation.scoring.settings import point_of
from jobs.plan.naming import is_point
from jobs.reader.columns import listed, match_column
from jobs.reader.settings import DataSettings
from jobs.store import Run
from jobs.store.manifest import fingerprint_of
from pipelines.contract import Key
from pipelines.scorers import ScoreRequest
from pipelines.scorers.function import FunctionScorer
from prompt_utils.errors import RowError, SettingsError

Numbers = dict[Key, dict[str, float]]


def import_scorer(points: Sequence[Point], options: ScoreOptions) -> Scorer:
    data = point_of(options).config.data if options.overrides else DataSettings()
    files = [read_result_file(path, data) for path in options.results]
    first = files[0]
    if any(file.description != first.description for file in files):
        raise SettingsError("The files of --from hold different scores. Import each kind by itself.")
    numbers = {
        points[number].run.directory: _by_key(points[number].run, entries)
        for number, entries in _by_point(points, files).items()
    }
    name = options.name or first.name
    unused = f"Not imported: {listed(first.unused)}. They hold no numbers, or are named like a run's columns."
    return Scorer(
        name=name,
        description=first.description,
        settings={"name": "imported", "as": name, "holds": first.description},
        load=partial(FunctionScorer, dict),
        asker=lambda run: _asker(numbers[run.directory]),
        columns=(),
        numbers=None,
        notes=[unused] if first.unused else [],
        mean_over=first.mean_over,
        imported={directory: fingerprint_of(sorted(each.items())) for directory, each in numbers.items()},
    )


def _asker(numbers: Numbers) -> Ask:
    def ask(key: Key, record: Record) -> Asked:
        if not numbers.get(key):
            raise RowError("not in the file")
        return ScoreRequest(key, 0, "", row=numbers[key].copy), ()

    return ask


def _by_point(points: Sequence[Point], files: Sequence[ResultFile]) -> Mapping[int, list[Entry]]:
    """An export names each point's folder as the sweep does, and `to_pandas` gives its label."""
    owners: dict[str, set[int]] = defaultdict(set)
    for number, point in enumerate(points):
        owners[point.run.directory.name].add(number)
        owners[point.label].add(number)
    directory = points[0].run.directory
    # A point that is scored alone must not take the results of its neighbours.
    sweep = find_points([directory.parent]) if len(points) == 1 and is_point(directory.name) else []
    others = {
        name
        for each in sweep
        if each.run.directory != directory
        for name in (each.run.directory.name, each.label)
    }
    entries = defaultdict(list)
    for entry in (entry for file in files for entry in file.entries):
        if theirs := others.intersection(entry.point):
            raise SettingsError(
                f"--from {entry.place} is of the point {theirs.pop()}, not of {directory.name}."
            )
        named = next((owners[name] for name in reversed(entry.point) if name in owners), set())
        if len(points) > 1 and len(named) != 1:
            raise SettingsError(
                f"--from {entry.place} names none of these points by its picture's folder or in a `point` "
                f"column. Import it into one point, such as {directory}."
            )
        entries[min(named, default=0)].append(entry)
    return entries


def _by_key(run: Run, entries: Sequence[Entry]) -> Numbers:
    rows: dict[str | int, set[int]] = defaultdict(set)
    prompts, good = {}, set()
    for record in run.records(["id", "row", "sample", "error", "source"]):
        rows[record["id"].strip()].add(record["row"])
        rows[record["row"]].add(record["row"])
        if record["error"] is None:
            good.add((record["row"], record["sample"]))
        if entries[0].prompt is not None:
            source = json.loads(record["source"])
            prompts[record["row"]] = source.get(match_column("prompt", list(source)))
    numbers: Numbers = {}
    for entry in entries:
        what = f"--from {entry.place} has {'id' if isinstance(entry.key, str) else 'row'} {entry.key!r:.80}"
        if entry.sample is None and run.manifest.samples > 1:
            raise SettingsError(
                f"{what} and no `sample`, though {run.directory.name} has several of each row."
            )
        if len(found := rows.get(entry.key, ())) > 1:
            raise SettingsError(f"{what}, as do several rows of {run.directory.name}. Give a `row` column.")
        key = min(found, default=-1), entry.sample or 0
        if key not in good and entry.numbers:
            raise SettingsError(f"{what} and sample {key[1]}, which {run.directory.name} has not generated.")
        if entry.prompt is not None and entry.prompt != prompts.get(key[0]):
            raise SettingsError(
                f"{what} with the prompt {entry.prompt!r:.80}, and {run.directory.name} has another."
            )
        if entry.id is not None and key in good and key[0] not in rows.get(entry.id, ()):
            raise SettingsError(f"{what} with the id {entry.id!r:.80}, and {run.directory.name} has another.")
        if key in numbers:
            raise SettingsError(f"{what} and sample {key[1]} for the second time.")
        if entry.numbers:
            numbers[key] = entry.numbers
    return numbers
