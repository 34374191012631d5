"""Chooses the table for what `data.path` names: a file, a folder, a glob or a hub dataset."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from jobs.reader.formats.files import FORMAT_NAMES, first_lines, format_of, open_file
from jobs.reader.formats.samples import SIDECARS, Folder
from jobs.reader.formats.table import Chain, Table, unreadable_as_settings_error
from jobs.reader.images import is_picture_name
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
NOT_ROWS = re.compile(
    r"(.*/)?((readme|license|licence)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json)", re.I
)
SPLITS = ("train", "validation", "valid", "val", "dev", "test")
SNIFFED_FILES = 10


def open_table(data: DataSettings, has_prompt: bool, takes_images: bool) -> Table:
    if data.format not in (None, *FORMAT_NAMES):
        raise SettingsError(f"data.format={data.format} is not one of {', '.join(FORMAT_NAMES)}.")
    table = _open(data, has_prompt, takes_images)
    if isinstance(table, Folder) and has_prompt and not takes_images and table.has_pictures:
        raise SettingsError(
            f"This modality would not look at the pictures in {data.path}. Use img2text or img2img."
        )
    return table


def _open(data: DataSettings, has_prompt: bool, takes_images: bool) -> Table:
    path = Path(str(data.path))
    is_local = os.path.exists(path) or path.is_absolute() or format_of(path.name) or glob.has_magic(str(path))
    if not is_local:
        from jobs.reader.formats.hub import HubDataset

        return HubDataset(data)
    if data.subset is not None:
        raise SettingsError("data.subset is for hub datasets. Point data.path at the files you want.")
    if not path.is_file():
        root, names = _list(path)
        return _open_many(root, names, data, has_prompt, takes_images)
    if is_picture_name(path.name) or data.format == "files":
        beside = [path.stem + suffix for suffix in SIDECARS if path.with_suffix(suffix).is_file()]
        return Folder(path.parent, [path.name], beside, data.encoding)
    if data.split is not None and (data.format or format_of(path.name)) not in ("json", "xlsx"):
        raise SettingsError(f"{path.name} has no splits, so leave data.split out.")
    return open_file(path, data, takes_images)


def _list(path: Path) -> tuple[Path, list[str]]:
    """A root, and the visible files that `path` covers, relative to it, in order."""
    if path.is_dir():
        with unreadable_as_settings_error(path):
            return path, sorted(_walk(path, "", frozenset()))
    if not glob.has_magic(str(path)):
        what = (
            "is not a regular file, and it must be read twice" if os.path.exists(path) else "does not exist"
        )
        raise SettingsError(f"data.path={path} {what}.")
    root = next(parent for parent in path.parents if parent.is_dir())
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    names = sorted({name for name in matches if not (root / name).is_dir()})
    if not names:
        raise SettingsError(f"data.path={path} matches no file.")
    return root, names


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # A link back to a parent.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX", "~$")):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif os.path.exists(os.path.join(entry.path, "run.json")):
                continue  # Results, perhaps this very job's, are not prompts.
            else:
                yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})


def _open_many(
    root: Path, names: list[str], data: DataSettings, has_prompt: bool, takes_images: bool
) -> Table:
    names = [name for name in names if not NOT_ROWS.fullmatch(name) or is_picture_name(name)]
    if data.split is not None:
        names = _in_split(root, names, data.split)
    pictures = [name for name in names if is_picture_name(name)]
    stems = {os.path.splitext(name)[0] for name in pictures}
    sidecars = [name for name in names if name.endswith(SIDECARS) and os.path.splitext(name)[0] in stems]
    tables = [name for name in names if os.path.basename(name) in METADATA_FILES] if pictures else []
    if not tables:
        tables = [name for name in names if (data.format and not is_picture_name(name)) or format_of(name)]
        if pictures and (has_prompt or sidecars or not tables):
            return Folder(root, pictures, sidecars, data.encoding)
    if not tables:
        raise SettingsError(
            f"{root} holds no prompt files and no pictures. For a sweep, name one of its runs."
        )

    kinds = {data.format or format_of(name) for name in tables}
    if kinds == {"webdataset", "parquet", "json"}:  # img2dataset leaves its reports beside the shards.
        tables, kinds = [name for name in tables if format_of(name) == "webdataset"], {"webdataset"}
    if len(kinds) > 1:
        examples = ", ".join({format_of(name): name for name in reversed(tables)}.values())
        raise SettingsError(f"{root} mixes formats: {examples}. Set data.path to one file, or to a glob.")
    if data.format == "files" or (
        data.format is None and kinds == {"text"} and _is_one_each(root, tables, data)
    ):
        return Folder(root, tables, [], data.encoding)
    if data.split is None and root == Path(str(data.path)):
        _require_one_split(root, tables)
    each = replace(data, split=None)
    return Chain(
        root.name, [root / name for name in tables], lambda path: open_file(path, each, takes_images)
    )


def _is_one_each(root: Path, names: list[str], data: DataSettings) -> bool:
    """Whether text files hold a prompt each, rather than one per line."""
    if names[0].lower().endswith(".gz"):
        return False
    sniffed = names[:SNIFFED_FILES]
    if 2 * sum(len(first_lines(root / name, data.encoding, 2)) > 1 for name in sniffed) >= len(sniffed):
        raise SettingsError(
            f"The text files in {root} have several lines each. Set data.format=text for a prompt per line, "
            "or data.format=files for a prompt per file."
        )
    return True


def _has_word(name: str, word: str) -> bool:
    return bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W\d_])", name))


def _in_split(root: Path, names: list[str], split: str) -> list[str]:
    exact = [name for name in names if name.startswith(f"{split}/")]
    chosen = exact or [name for name in names if _has_word(name, split)]
    if not chosen:
        raise SettingsError(f"No file or folder in {root} is named after data.split={split}.")
    return chosen


def _require_one_split(root: Path, names: list[str]) -> None:
    if (root / "dataset_dict.json").exists():
        splits = sorted({name.partition("/")[0] for name in names})
    else:
        splits = [split for split in SPLITS if any(_has_word(name, split) for name in names)]
    if len(splits) > 1:
        raise SettingsError(f"Choose a split of {root} with data.split: {', '.join(splits)}.")
