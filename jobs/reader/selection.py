"""Which of a folder's files hold its rows."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from jobs.reader.files import File
from jobs.reader.formats.choose import BINARY_FORMATS, first_lines, format_of
from jobs.reader.formats.listing import Names
from jobs.reader.formats.samples import SIDECARS
from jobs.reader.images import is_picture_name, is_picture_or_pdf
from jobs.reader.settings import DataSettings
from jobs.store.base import Store
from prompt_utils.errors import SettingsError

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
NOT_ROWS = re.compile(
    r"(.*/)?((readme|license|licence)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json)", re.I
)
SHARD_FORMATS = ("webdataset", "parquet", "arrow")
SPLITS = ("train", "validation", "valid", "val", "dev", "test")
SNIFFED_FILES = 10


@dataclass(frozen=True)
class Selection:
    tables: Sequence[str] = ()
    listing: Names | None = None  # Set instead, where each file is a row.
    passed_over: Sequence[str] = ()
    split_pictures: frozenset[str] | None = None  # Set where one metadata file describes every split.


def select(
    root: Store, names: list[str], data: DataSettings, has_prompt: bool, takes_images: bool, is_folder: bool
) -> Selection:
    everything = names
    if data.split is not None:
        names = _in_split(root, names, data.split)
    usable = [name for name in names if not NOT_ROWS.fullmatch(name) or is_picture_name(name)]
    pictures = list(filter(is_picture_or_pdf if takes_images else is_picture_name, usable))
    stems = {os.path.splitext(name)[0] for name in pictures}
    sidecars = {name for name in usable if name.endswith(SIDECARS) and os.path.splitext(name)[0] in stems}

    def less(*used: Sequence[str] | set[str]) -> list[str]:
        return sorted(set(names).difference(*used))

    if pictures and data.format != "files":
        if described := [name for name in usable if posixpath.basename(name) in METADATA_FILES]:
            _require_one_kind(root, described, data, is_folder, everything)
            return Selection(described, None, less(described, pictures))
        if described := [name for name in METADATA_FILES if name in everything]:
            _require_one_kind(root, described, data, is_folder, everything)
            return Selection(described, None, less(pictures), frozenset(pictures))

    tables = _tables([name for name in usable if not is_picture_or_pdf(name)], data.format)
    if pictures and _are_the_rows(root, pictures, sidecars, tables, data, has_prompt):
        return Selection((), Names(pictures, sidecars), less(pictures, sidecars))
    if not tables:
        hint = " A PDF is read by img2text and img2img." * any(map(is_picture_or_pdf, usable))
        raise SettingsError(
            f"{root} holds no prompt files and no pictures. For a sweep, name one of its runs.{hint}"
        )
    are_tars = all(format_of(name) == "webdataset" for name in tables)
    if (data.format == "files" and not are_tars) or (
        data.format is None and _is_one_each(root, tables, data)
    ):
        return Selection((), Names(tables, ()), less(tables))
    _require_one_kind(root, tables, data, is_folder, everything)
    return Selection(tables, None, less(tables))


def _tables(names: list[str], kind: str | None) -> list[str]:
    # img2dataset leaves its reports beside each shard, which is a tar or a folder.
    shards = {
        name.removesuffix(".tar") if name.endswith(".tar") else posixpath.dirname(name) for name in names
    }
    shards &= {name.removesuffix("_stats.json") for name in names}
    reports = {
        stem + suffix for stem in shards for suffix in (".parquet", "_stats.json") if kind != "parquet"
    }
    names = [name for name in names if name not in reports]
    if kind is None:  # Beside other tables, YAML holds their settings.
        known = [name for name in names if format_of(name)]
        return [name for name in known if format_of(name) != "yaml"] or known
    if kind in BINARY_FORMATS:
        return [name for name in names if format_of(name) == kind] or names
    texts = [name for name in names if format_of(name) not in BINARY_FORMATS]
    tars = [name for name in names if format_of(name) == "webdataset" and kind == "files"]
    return tars or texts


def _are_the_rows(
    root: Store,
    pictures: list[str],
    sidecars: set[str],
    tables: list[str],
    data: DataSettings,
    has_prompt: bool,
) -> bool:
    """Whether the pictures are, and not the tables beside them."""
    if not tables or data.format == "files":
        return bool(has_prompt or sidecars or not tables)
    if data.format or not (has_prompt or sidecars):
        return False
    rivals = [name for name in tables if name not in sidecars and format_of(name) not in ("text", "yaml")]
    has_shards = any(format_of(name) in SHARD_FORMATS for name in rivals)
    if rivals and (has_shards or len(rivals) >= sum(map(is_picture_name, pictures))):
        raise SettingsError(
            f"The rows of {root} could be in files like {rivals[0]}, or be pictures like {pictures[0]}. "
            f"Set data.format={format_of(rivals[0])} for the first, or data.format=files for the pictures."
        )
    return True


def _is_one_each(root: Store, names: list[str], data: DataSettings) -> bool:
    """Whether they are text files that hold a prompt each, rather than one per line."""
    if not all(name.lower().endswith(".txt") for name in names):
        return False
    sniffed = names[:SNIFFED_FILES]
    if 2 * sum(len(first_lines(File(root, name), data.encoding, 2)) > 1 for name in sniffed) >= len(sniffed):
        raise SettingsError(
            f"The text files in {root} have several lines each. Set data.format=text for a prompt per line, "
            "or data.format=files for a prompt per file."
        )
    return True


def _has_word(name: str, word: str) -> bool:
    return bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W\d_])", name))


def _in_split(root: Store, names: list[str], split: str) -> list[str]:
    exact = [name for name in names if name.startswith(f"{split}/")]
    chosen = exact or [name for name in names if _has_word(name, split)]
    if not chosen:
        raise SettingsError(f"No file or folder in {root} is named after data.split={split}.")
    return chosen


def _require_one_kind(
    root: Store, tables: list[str], data: DataSettings, is_folder: bool, everything: list[str]
) -> None:
    """One format, and one split."""
    if data.format is None and len(examples := {format_of(name): name for name in reversed(tables)}) > 1:
        raise SettingsError(
            f"{root} mixes formats: {', '.join(examples.values())}. Set data.path to one file, or to a glob."
        )
    if data.split is None and is_folder:
        if "dataset_dict.json" in everything:
            splits = sorted({name.partition("/")[0] for name in tables})
        else:
            splits = [split for split in SPLITS if any(_has_word(name, split) for name in tables)]
        if len(splits) > 1:
            raise SettingsError(f"Choose a split of {root} with data.split: {', '.join(splits)}.")
