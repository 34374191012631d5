"""The files of one split of a hub dataset. Parquet stays on the hub, and `datasets` prepares the rest."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jobs.reader.digest import digest_of
from jobs.reader.formats.table import unreadable_as_settings_error
from jobs.reader.hub_store import cache_folder, note_path, parse_location, remembered, resolve_commit
from jobs.reader.settings import DataSettings
from jobs.store.base import unique_name
from prompt_utils.errors import SettingsError

_BATCH_ROWS = 256


@dataclass(frozen=True)
class HubDataset:
    commit: str
    root: str
    names: list[str]
    folders: list[str]  # Where its own pictures are: the repository, and what was unpacked from it.


def find_dataset(data: DataSettings) -> HubDataset:
    path = str(data.path)
    repo, named, _ = parse_location(path) if path.startswith("hf://") else (path, None, "")
    commit = resolve_commit(repo, data.revision or named)
    note = note_path(repo, commit, f"{digest_of([str(data.subset), str(data.split)])}.json")

    def find() -> HubDataset:
        return HubDataset(**remembered(note, lambda: asdict(_prepare(repo, commit, data, note))))

    found = find()
    if os.path.isabs(found.root) and not all(Path(found.root, name).is_file() for name in found.names):
        note.unlink(missing_ok=True)  # The cache has been cleared.
        found = find()
    return found


def _prepare(repo: str, commit: str, data: DataSettings, note: Path) -> HubDataset:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each load.
    repository = f"hf://datasets/{repo}@{commit}"
    with unreadable_as_settings_error(f"the hub dataset {repo}"):
        builder = datasets.load_dataset_builder(repo, data.subset, revision=commit)
        files = builder.config.data_files or {}
        splits = list(map(str, files or builder.info.splits or ()))
        if data.split is None and len(splits) != 1:
            raise SettingsError(f"Choose a split of {repo} with data.split: {', '.join(splits)}.")
        split = data.split or splits[0]
        is_whole = split in splits  # Not a slice, such as test[:100].
        if not is_whole and split.replace("_", "").isalnum() and split != "all":
            raise SettingsError(
                f"{repo} has no split {split}. Set data.split to one of: {', '.join(splits)}."
            )
        if split in files and _is_plain_parquet(builder, files[split], repository):
            names = [url.removeprefix(f"{repository}/") for url in files[split]]
            return HubDataset(commit, repository, names, [repository])
        only = {"data_files": {split: list(files[split])}} if split in files else {}
        dataset = datasets.load_dataset(
            repo, data.subset, split=split, revision=commit, verification_mode="no_checks", **only
        )
        paths = (
            [Path(file["filename"]) for file in dataset.cache_files] if is_whole else [_save(dataset, note)]
        )
    unpacked = [cache_folder(repo) / "snapshots" / commit, datasets.config.EXTRACTED_DATASETS_PATH]
    return HubDataset(
        commit, str(paths[0].parent), [path.name for path in paths], [repository, *map(str, unpacked)]
    )


def _is_plain_parquet(builder: Any, urls: list[str], repository: str) -> bool:
    """A dataset's card may choose columns or rows, which only `datasets` knows how to do."""
    if builder.name != "parquet" or builder.config.columns or builder.config.filters:
        return False
    return all(url.startswith(f"{repository}/") and url.endswith(".parquet") for url in urls)


def _save(dataset: Any, note: Path) -> Path:
    import pyarrow as pa

    path, partial = note.with_suffix(".arrow"), note.with_name(f".{unique_name()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(str(partial), dataset.data.schema) as writer:
        for table in dataset.with_format("arrow").iter(_BATCH_ROWS):
            writer.write_table(table)
    return partial.replace(path)
