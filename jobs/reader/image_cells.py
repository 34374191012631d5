"""The pictures that a cell holds or names."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from urllib.parse import unquote

from jobs.reader.cells import list_in
from jobs.reader.files import File, is_remote, open_folder
from jobs.reader.images import EmbeddedPicture, FilePicture, Picture, UrlPicture
from jobs.reader.limits import MAX_ROW_PICTURES
from jobs.reader.settings import DataSettings
from jobs.store.disk import DiskStore
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.redaction import redact_urls

# A data URL, or the first bytes of a JPEG, PNG, WebP or GIF in bare base64.
_BASE64_START = r"data:image\\?/[\w.+-]+;base64,|(?=\\?/9j\\?/|iVBORw0KGgo|UklGR|R0lGOD)"
_BASE64 = re.compile(rf"(?:{_BASE64_START})(?=[A-Za-z0-9+/\s]{{32}})")
_BASE64_IN_JSON = re.compile(rf"""(?<=["'])(?:{_BASE64_START})(?:[A-Za-z0-9+/=]|\\[/n]){{32,}}+""")
_URL_IN_JSON = re.compile(r"""(?<=["'])https?:(?:[^\s"'\\]++|\\[/u])++(?=\\?["'])""", re.IGNORECASE)
_PAGE = re.compile(r"(.*\.(?:pdf|tiff?)(?:\?.*)?)#page=([1-9][0-9]{,8})", re.IGNORECASE)


class PictureFinder:
    def __init__(self, data: DataSettings, allowed: Sequence[str] | None) -> None:
        """`allowed` holds the only folders that a cell may name, besides `data.image_root`."""
        self._root = data.image_root and open_folder(data.image_root).location
        self._allowed = None if allowed is None else [*allowed, *filter(None, [self._root])]
        self._fetch_urls, self._working_directory = data.fetch_urls, os.getcwd()

    def pictures_in(self, value: Any, folder: str) -> list[Picture]:
        """Nothing is read. Relative paths start at `folder`, unless `data.image_root` is set."""
        found = list(islice(self._find(value, folder), MAX_ROW_PICTURES + 1))
        if len(found) > MAX_ROW_PICTURES:
            raise RowError(f"too many images: the limit is {MAX_ROW_PICTURES:,} in a row")
        return found

    def _find(self, value: Any, folder: str) -> Iterator[Picture]:
        if isinstance(value, str):
            value = list_in(value.strip())
        if value is None or value == "":
            return
        if isinstance(value, list):
            for item in value:
                yield from self._find(item, folder)
        elif isinstance(value, dict):  # A datasets.Image, or OpenAI's image_url.
            yield from self._find(value.get("bytes") or value.get("path") or value.get("url"), folder)
        elif isinstance(value, Picture):
            yield value
        elif isinstance(value, bytes):
            yield EmbeddedPicture(value)
        elif not isinstance(value, str):
            raise RowError(f"unreadable image: {value!r} is not a path, a URL or a picture's bytes")
        elif start := _BASE64.match(value):
            yield EmbeddedPicture(value[start.end() :])
        else:
            yield self._named(value, folder)

    def _named(self, text: str, folder: str) -> Picture:
        name, page = (paged[1], int(paged[2])) if (paged := _PAGE.fullmatch(text)) else (text, None)
        if name.lower().startswith(("http://", "https://")):
            return UrlPicture(text, self._fetch_urls, page)
        if name.startswith("file:///"):
            name = unquote(name.removeprefix("file://"))
        start = self._root or folder or self._working_directory
        location = name if is_remote(name) else posixpath.join(start, os.path.expanduser(name))
        if is_remote(location) or self._allowed is not None:
            scheme, mark, path = location.partition("://") if is_remote(location) else ("", "", location)
            location = scheme + mark + posixpath.normpath(path)
        if self._allowed is not None and not any(
            location.startswith(f"{a.rstrip('/')}/") for a in self._allowed
        ):
            raise RowError(f"image outside the dataset: {text}. To allow its place, set data.image_root")
        parent, name = posixpath.split(location)
        try:
            return FilePicture(
                File(open_folder(parent) if is_remote(location) else DiskStore(parent), name), page
            )
        except SettingsError as error:
            raise RowError(f"unreadable image: {error}") from error


def without_pictures(source: str) -> str:
    """A row's JSON with its base64 pictures emptied."""
    if ";base64," in source or "9j" in source or "iVBOR" in source or "UklGR" in source or "R0lG" in source:
        return _BASE64_IN_JSON.sub("", source)
    return source


def without_credentials(source: str) -> str:
    """A row's JSON with the secrets hidden in each string that is a URL. A URL inside a text is left."""
    return _URL_IN_JSON.sub(_redacted, source) if "http" in source or "HTTP" in source else source


def _redacted(match: re.Match[str]) -> str:
    url = match[0].replace("\\/", "/").replace("\\u0026", "&")
    return hidden if (hidden := redact_urls(url)) != url else match[0]
