"""Everything that an export is refused for, found before a byte is written and without reading an image."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from jobs.evaluation.export.layout import Batches, Layout
from jobs.evaluation.records import every_row, records_in
from jobs.store import Run, progress_of
from prompt_utils.errors import RowError, SettingsError

_LISTED = 20


def checked(run: Run, name: str, layout: Layout, samples: int | None, *, partial: bool) -> Run:
    """The run as it will be exported."""
    if layout.misfit and (problem := layout.misfit(run)):
        raise SettingsError(f"{name} {problem}")
    run = _first_samples(run, name, layout, samples)
    if layout.makes_pairs and run.manifest.samples < 2:
        raise SettingsError(
            f"{name} compares a prompt's samples, and needs two or more of each from {run.directory}. "
            "To generate more, add samples=4 to its command."
        )
    if partial and not layout.allows_gaps:
        raise SettingsError(f"--partial does not apply to {name}, whose scorer finds images by position.")
    if not partial:
        advice = f"Finish it, or retry its failed rows, with:\n  {run.manifest.command}"
        advice += "\nOr add --partial to export what there is." * layout.allows_gaps
        _refuse(f"{run.directory} is incomplete:", _gaps(run, layout), advice)
    if next(exported(run, layout, ["row", "error"]), None) is None:
        raise SettingsError(f"{run.directory} has nothing to export yet.")
    if layout.equal_squares:
        advice = "Generate with a square dit.size, such as 1024x1024."
        _refuse(f"{name} needs square images of one size:", _odd_sizes(run, layout), advice)
    other = "jsonl" if layout.is_table else "imagefolder"
    advice = f"Mend those rows, choose other ids with data.id_column, or use a layout such as {other}."
    _refuse(f"{run.directory} does not fit the {name} layout:", _misplaced(run, layout), advice)
    return run


def exported(run: Run, layout: Layout, columns: list[str]) -> Batches:
    return (batch for block in run.grid.blocks for batch in exported_block(run, layout, block, columns))


def exported_block(run: Run, layout: Layout, block: int, columns: list[str]) -> Batches:
    whole = _whole_rows(run, block) if layout.samples else None  # A grid has no hole.
    for batch in run.block_batches(block, columns):
        if whole is not None:
            batch = batch.filter([row in whole for row in batch["row"].to_pylist()])
        elif not layout.is_table and batch["error"].null_count < len(batch):
            batch = batch.filter(batch["error"].is_null())
        if len(batch):
            yield batch


def _whole_rows(run: Run, block: int) -> set[int]:
    records = run.block_table(block, ["row", "error"]).to_pylist()
    counts = Counter(record["row"] for record in records if record["error"] is None)
    return {row for row, count in counts.items() if count == run.manifest.samples}


def _first_samples(run: Run, name: str, layout: Layout, samples: int | None) -> Run:
    held = run.manifest.samples
    if samples is None:
        if layout.samples and held != (usual := layout.samples[0]):
            advice = f"Add --samples {usual} to export the first of each prompt's samples."
            if held < usual:
                advice = f"Generate the rest by adding samples={usual} to its command."
                advice += f" Or add --samples {held}, if you will tell the scorer." * (held in layout.samples)
            raise SettingsError(f"{name} expects samples={usual}, and {run.directory} has {held}. {advice}")
        return run
    if samples > held:
        raise SettingsError(f"--samples must be from 1 to {held}, which is what {run.directory} has.")
    if layout.samples and samples not in layout.samples:
        raise SettingsError(f"For {name}, --samples must be one of: {', '.join(map(str, layout.samples))}.")
    return replace(run, manifest=replace(run.manifest, samples=samples))


def _refuse(headline: str, problems: Iterable[str], advice: str) -> None:
    problems = iter(problems)
    if listed := list(islice(problems, _LISTED)):
        more = sum(1 for _ in problems)
        lines = [f"  {line}" for line in listed + [f"and {more:,} more"] * bool(more)]
        raise SettingsError("\n".join([headline, *lines, advice]))


def _gaps(run: Run, layout: Layout) -> Iterator[str]:
    progress = progress_of(run)
    if not progress.missing and (layout.is_table or not progress.failed):
        return  # The footers say so, and no row need be read.
    for index, records in every_row(run, ["id", "row", "sample", "error"]):
        if absent := run.manifest.samples - len(records):
            yield f"row {index}: {absent} of {run.manifest.samples} samples missing"
        for record in records:
            if record["error"] is not None and not layout.is_table:
                sample = f"row {index} (id {record['id']!r:.80}) sample {record['sample']}"
                yield f"{sample}: {record['error']:.200}"


def _odd_sizes(run: Run, layout: Layout) -> Iterator[str]:
    side = None
    for record in records_in(exported(run, layout, ["row", "sample", "error", "width", "height"])):
        side = side or record["width"]
        if (size := (record["width"], record["height"])) != (side, side):
            yield f"row {record['row']} sample {record['sample']} is {size[0]}x{size[1]}, not {side}x{side}"


def _misplaced(run: Run, layout: Layout) -> Iterator[str]:
    if layout.place is None:
        return
    owners: dict[str, int] = {}
    reported = None
    for record in records_in(exported(run, layout, ["id", "row", "sample", "prompt", "source", "error"])):
        if (row := record["row"]) == reported:
            continue
        try:
            path = layout.place(run, record)
            if owners.setdefault(path, row) != row:
                raise RowError(f"{path!r} is also the name of row {owners[path]}")
        except RowError as error:
            reported = row
            yield f"row {row}: {error}"
