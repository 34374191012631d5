"""Fetching what a job needs from the hub, once, for nodes that cannot reach it or must not crowd it."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from jobs.plan.plan import Plan
from jobs.reader.files import HUB_PREFIX
from jobs.reader.hashing import pictures_of
from jobs.reader.images import FilePicture
from jobs.reader.layout import Input
from jobs.reader.rows import InputChanged
from jobs.reader.settings import DataSettings
from jobs.reader.source import FileSource
from pipelines.engines.downloads import fetch, is_whole, needs_hub, read_note, write_note
from pipelines.engines.pins import hub_loras, hub_models
from pipelines.settings import Task

if TYPE_CHECKING:
    from jobs.plan.resume import Verdict

_THREADS = 8
_NOTED_FILES = 100  # Enough to tell that the cache has been cleared.


def uses_hub(task: Task, input: Input) -> bool:
    return bool(hub_models(task) or hub_loras(task)) or _reads_hub(input)


def hub_environment(plans: Sequence[Plan]) -> dict[str, str]:
    """For their workers. Online, libraries ask about files that they have, and stall behind a firewall."""
    has_models = any(hub_models(plan.task) or hub_loras(plan.task) for plan in plans)
    if os.getenv("HF_HUB_OFFLINE") or not has_models or any(needs_hub(plan.task) for plan in plans):
        return {}
    readers = {(id(plan.input.source), plan.run.manifest.rows): plan for plan in plans}
    return {"HF_HUB_OFFLINE": "1"} if all(map(_has_its_input, readers.values())) else {}


def _has_its_input(plan: Plan) -> bool:
    if plan.task.reads_pictures and not isinstance(plan.input.source, FileSource):
        return False  # An earlier run takes its pictures from its own input, wherever that is.
    return not _reads_hub(plan.input) or is_whole(_input_key(plan.input, plan.run.manifest.rows))


def fetched_revision(data: DataSettings) -> str | None:
    """The commit of a hub dataset at its last fetch."""
    commit: str | None = read_note(["dataset", data.path, data.revision])
    return commit


def prefetch(verdicts: Sequence["Verdict"]) -> Iterator[str]:
    """Yields each name with its commit. A run that has begun gets the commits that it began with."""
    for verdict in {(id(each.draft.indexer), each.rows): each for each in verdicts}.values():
        if _reads_hub(input := verdict.input):
            data = verdict.draft.job.data
            # `datasets` has already fetched and converted whatever is not plain Parquet.
            paths = _fetch_files(
                _hub_files(input, verdict.rows if verdict.task.reads_pictures else 0)
            ) or _table_files(input)
            write_note(_input_key(input, verdict.rows), paths[:_NOTED_FILES])
            write_note(["dataset", data.path, data.revision], input.source.revision)
            yield (
                f"{data.path}@{input.source.revision}" if input.source.revision else f"{data.path}'s pictures"
            )
    seen = set()
    for name in (name for verdict in verdicts for name in fetch(verdict.task)):
        if name not in seen:
            seen.add(name)
            yield name


def _input_key(input: Input, rows: int) -> list[Any]:
    return ["input", input.source.revision, input.layout.place, input.layout.contents, rows]


def _reads_hub(input: Input) -> bool:
    """A table elsewhere may name pictures on the hub. Its first row stands for all."""
    with suppress(InputChanged, OSError):  # The worker will say so.
        return bool(input.source.revision or _hub_files(input, rows=1))
    return True


def _table_files(input: Input) -> list[str]:
    if not isinstance(input.source, FileSource):
        return []
    root, selection = input.source.located.root, input.source.located.selection
    names = [*selection.listing.rows, *selection.listing.sidecars] if selection.listing else selection.tables
    return [f"{root}/{name}" for name in names]


def _hub_files(input: Input, rows: int) -> list[str]:
    """Every file of rows, since each task indexes them all, and the pictures that the first rows name."""
    locations = _table_files(input) if input.source.revision else []
    # A pinned dataset's pictures need no stamps, but its rows may still name files of the repository.
    if input.source.names_pictures or input.source.revision:
        pictures = (picture for row in input.read(range(rows)) for picture in pictures_of(row, 0))
        locations += (each.name for each in pictures if isinstance(each, FilePicture) and not each.problem())
    return [location for location in dict.fromkeys(locations) if location.startswith(HUB_PREFIX)]


def _fetch_files(locations: Sequence[str]) -> list[str]:
    from huggingface_hub import errors, hf_hub_download

    from jobs.reader.hub_store import parse_location

    def fetch_file(location: str) -> str:
        repo, commit, name = parse_location(location)
        try:
            return hf_hub_download(repo, name, repo_type="dataset", revision=commit)
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            raise OSError(f"{location}: {' '.join(str(error).split())}") from None

    threads = ThreadPoolExecutor(_THREADS)
    try:
        return list(
            tqdm(threads.map(fetch_file, locations), "Data", len(locations), unit=" files", disable=None)
        )
    finally:
        threads.shutdown(cancel_futures=True)
