"""Finds the files that `data.path` names: one, a folder, a pattern or a hub dataset's."""

import difflib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jobs.reader.digest import digest_of
from jobs.reader.files import HUB_PREFIX, is_remote, open_folder
from jobs.reader.formats.choose import FORMAT_NAMES, format_of, likely_suffix
from jobs.reader.formats.listing import LISTING, Names
from jobs.reader.formats.samples import SIDECARS
from jobs.reader.images import is_picture_name, is_picture_or_pdf
from jobs.reader.pages import may_have_pages
from jobs.reader.patterns import is_pattern, matching_names, split_pattern
from jobs.reader.rows import InputFile
from jobs.reader.selection import Selection, select
from jobs.reader.settings import DataSettings
from jobs.store.base import Stat, Store
from jobs.store.locations import is_url, open_store
from prompt_utils.errors import SettingsError

_HUB_ID = re.compile(r"hf://datasets/[^/]+/[^/]+/?|\w[\w.-]*(/[\w.-]+)?")
_LITTER = re.compile(r"(^|/)(__MACOSX|~\$)")
_BYTES_PER_NAME = 100


@dataclass(frozen=True)
class Located:
    root: Store
    selection: Selection
    files: Sequence[InputFile]
    data: DataSettings  # For each file, less what chose the files.
    allowed: Sequence[str] | None = None  # The only folders whose pictures a row may name.
    revision: str | None = None
    repository: str | None = None  # Set for a hub dataset. Its relative image paths start there.


def is_on_hub(path: str | None) -> bool:
    return path is not None and (path.startswith(HUB_PREFIX) or is_hub_id(path))


def is_hub_id(path: str) -> bool:
    is_file_name = format_of(path) or likely_suffix(path) or is_picture_or_pdf(path)
    return bool(_HUB_ID.fullmatch(path)) and not os.path.lexists(path) and (is_url(path) or not is_file_name)


def locate(data: DataSettings, has_prompt: bool, takes_images: bool) -> Located:
    path = str(data.path)
    if data.format not in (None, *FORMAT_NAMES):
        raise SettingsError(f"data.format={data.format} is not one of {', '.join(FORMAT_NAMES)}.")
    if is_hub_id(path):
        return _hub_dataset(data)
    if data.subset is not None:
        raise SettingsError("data.subset is for hub datasets. Point data.path at the files you want.")
    revision = repository = None
    if path.startswith(HUB_PREFIX):
        from jobs.reader.hub_store import pin_location

        store = pin_location(path, data.revision)
        path, revision, repository = store.location, store.commit, store.repository
    elif data.revision is not None:
        raise SettingsError("data.revision is for hub datasets and hf:// files, so leave it out.")
    place = open_folder(path)
    if place.parent.stat(place.name):
        root, selection = place.parent, _one_file(place.parent, place.name, data)
    else:
        is_folder = not is_pattern(path) or os.path.isdir(place.location)
        root, names = (place, _walk(place, path)) if is_folder else _match(place.location)
        selection = select(root, names, data, has_prompt, takes_images, is_folder)
        data = replace(data, split=None)
    if selection.listing and has_prompt and not takes_images and is_picture_or_pdf(selection.listing.rows[0]):
        raise SettingsError(
            f"This modality would not look at the pictures in {path}. Use img2text or img2img."
        )
    allowed = [repository or root.location] if is_remote(path) else None
    return Located(root, selection, _stamped(root, selection), data, allowed, revision)


def _hub_dataset(data: DataSettings) -> Located:
    from jobs.reader.hub import find_dataset

    try:
        found = find_dataset(data)
    except SettingsError as error:
        raise SettingsError(f"{error}{_suggestion(str(data.path))}") from error
    root, selection = open_folder(found.root), Selection(found.names)
    each = replace(data, split=None, format=None)
    return Located(
        root, selection, _stamped(root, selection), each, found.folders, found.commit, found.folders[0]
    )


def _one_file(root: Store, name: str, data: DataSettings) -> Selection:
    if is_picture_or_pdf(name) or (data.format == "files" and format_of(name) != "webdataset"):
        beside = (os.path.splitext(name)[0] + suffix for suffix in SIDECARS)
        return Selection(listing=Names([name], {other for other in beside if root.stat(other)}))
    if data.split is not None and (data.format or format_of(name)) not in ("json", "yaml", "xlsx"):
        raise SettingsError(f"{name} has no splits, so leave data.split out.")
    return Selection([name])


def _match(pattern: str) -> tuple[Store, list[str]]:
    folder, rest = split_pattern(pattern)
    root = open_folder(folder)
    return root, matching_names(root, rest)


def _walk(root: Store, path: str) -> list[str]:
    if (folder := root.local_path) and not folder.is_dir():
        what = "is not a regular file, and it must be read twice" if folder.exists() else "does not exist"
        raise SettingsError(f"data.path={path} {what}.{_suggestion(root.location)}")
    names = sorted(name for name in root.walk() if not _LITTER.search(name))
    if not names and not folder:
        raise SettingsError(f"data.path={path} does not exist.")
    # Results, perhaps this very job's, are not prompts.
    runs = tuple(name.removesuffix("run.json") for name in names if name.endswith("/run.json"))
    return [name for name in names if not name.startswith(runs)]


def _suggestion(path: str) -> str:
    folder, name = os.path.split(path)
    others = (
        [other for other in open_store(folder or ".").names() if other != name] if not is_url(path) else []
    )
    likely = difflib.get_close_matches(name, others, 1, 0.75)
    if not likely and not format_of(name) and (suffix := likely_suffix(name)):
        likely = [os.path.splitext(name)[0] + suffix]
    return f" Did you mean {likely[0]}?" if likely else ""


def _stamped(root: Store, selection: Selection) -> list[InputFile]:
    if (listing := selection.listing) is None:
        stats = _stats(root, selection.tables)
        scope = sorted(selection.split_pictures or ())
        if gone := [name for name in selection.tables if name not in stats]:
            raise SettingsError(f"{root / gone[0]} is not a regular file, or is a link to one that is gone.")
        stamps = {
            name: digest_of([root.location, name, stat.identity, *scope]) for name, stat in stats.items()
        }
        return [InputFile(name, stamps[name], stats[name].size) for name in selection.tables]
    read = [name for name in listing.rows if not is_picture_name(name) or may_have_pages(name)]
    stats = _stats(root, [*read, *listing.sidecars])
    identities = (f"{name} {stat.identity}" for name, stat in sorted(stats.items()))
    size = _BYTES_PER_NAME * len(listing.rows) + sum(stat.size for stat in stats.values())
    return [InputFile(LISTING, digest_of([root.location, *listing.rows, *identities]), size)]


def _stats(root: Store, names: Iterable[str]) -> dict[str, Stat]:
    """One listing for each folder, since a bucket would otherwise be asked once for each file."""
    by_folder = defaultdict(list)
    for name in names:
        by_folder[posixpath.dirname(name)].append(name)
    found: dict[str, Stat | None] = {}
    for folder, wanted in by_folder.items():
        listed = root.stats(folder) if len(wanted) > 1 else {}
        found |= {name: listed.get(posixpath.basename(name)) or root.stat(name) for name in wanted}
    return {name: stat for name, stat in found.items() if stat}
