"""Input pictures: where a cell says that one is, and how it becomes upright RGB."""

import ast
import base64
import io
import os
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from jobs.reader.digest import digest_of
from jobs.reader.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from jobs.reader.rows import ImageRef
from jobs.store.locations import open_store
from prompt_utils.errors import RowError
from prompt_utils.redaction import redact_urls

PICTURE_NAME = re.compile(r"\.(avif|bmp|gif|heic|jfif|jp2|jpe?g|p[gp]m|png|tiff?|webp)$", re.IGNORECASE)
# Pillow knows more, but hands some to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
FETCH_TIMEOUT_S = 30

# A data URL, or the first bytes of a JPEG, PNG, WebP or GIF in bare base64.
_BASE64_START = r"data:image\\?/[\w.+-]+;base64,|(?=\\?/9j\\?/|iVBORw0KGgo|UklGR|R0lGOD)"
_BASE64 = re.compile(rf"(?:{_BASE64_START})(?=[A-Za-z0-9+/\s]{{32}})")
_BASE64_IN_JSON = re.compile(rf"""(?<=["'])(?:{_BASE64_START})(?:[A-Za-z0-9+/=]|\\[/n]){{32,}}+""")


class Picture(ABC):
    """An ImageRef whose bytes are somewhere."""

    name: str

    @abstractmethod
    def open(self) -> IO[bytes]: ...

    def problem(self) -> str | None:
        return None

    _digest: str | None = None

    def stamp(self) -> str | None:
        return None

    def digest(self) -> str:
        if self._digest is None:
            self._read()
        return str(self._digest)

    def _read(self) -> IO[bytes]:
        if problem := self.problem():
            raise RowError(problem)
        with self.open() as file:
            data = file.read()
        self._digest = digest_of([data])
        return io.BytesIO(data)

    def load(self) -> Image.Image:
        if problem := self.problem():
            raise RowError(problem)
        # Some model libraries turn this on for the whole process, which fills a cut picture with grey.
        ImageFile.LOAD_TRUNCATED_IMAGES = False
        try:
            with self._read() as file, Image.open(file, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                ImageOps.exif_transpose(image, in_place=True)
                return _as_seen(image)
        except RowError:
            raise
        except Image.DecompressionBombError as error:
            raise RowError(f"image too large: {self.name} has over {MAX_PIXELS:,} pixels") from error
        except UnidentifiedImageError as error:
            raise RowError(f"unreadable image: {self.name} is not a picture in a known format") from error
        except Exception as error:  # Pillow's decoders raise many types on damaged files.
            cause = "truncated image" if "truncated" in str(error).lower() else "unreadable image"
            raise RowError(f"{cause}: {self.name}: {error}") from error


@dataclass
class FilePicture(Picture):
    name: str

    def problem(self) -> str | None:
        return None if os.path.isfile(self.name) else f"missing image: {self.name}"

    def stamp(self) -> str | None:
        stat = open_store("/").stat(os.path.abspath(self.name))
        return f"{os.path.abspath(self.name)} {stat.identity}" if stat else "missing"

    def open(self) -> IO[bytes]:
        return open(self.name, "rb")


@dataclass
class EmbeddedPicture(Picture):
    data: bytes | str  # Text is base64.
    name: str = "the embedded picture"

    def open(self) -> IO[bytes]:
        return io.BytesIO(base64.b64decode(self.data + "==") if isinstance(self.data, str) else self.data)


@dataclass
class UrlPicture(Picture):
    name: str
    allowed: bool

    def stamp(self) -> str | None:
        return redact_urls(self.name)

    def problem(self) -> str | None:
        return None if self.allowed else f"image is a URL: set data.fetch_urls=true to download {self.name}"

    def open(self) -> IO[bytes]:
        from http.client import HTTPException
        from urllib.request import urlopen

        try:
            with urlopen(self.name, timeout=FETCH_TIMEOUT_S) as response:
                data = response.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise RowError(f"image not fetched: {self.name}: {error}") from error
        if len(data) > MAX_IMAGE_BYTES:
            raise RowError(f"image too large: {self.name} has over {MAX_IMAGE_BYTES:,} bytes")
        return io.BytesIO(data)


def pictures_in(value: Any, root: Path, fetch_urls: bool) -> list[ImageRef]:
    """The pictures that a cell holds or names. Nothing is read."""
    if isinstance(value, str):
        value = list_in(value.strip())
    if value is None or value == "":
        return []
    if isinstance(value, list):
        return [picture for item in value for picture in pictures_in(item, root, fetch_urls)]
    if isinstance(value, dict):  # A datasets.Image, or OpenAI's image_url.
        return pictures_in(value.get("bytes") or value.get("path") or value.get("url"), root, fetch_urls)
    if isinstance(value, Picture):
        return [value]
    if isinstance(value, bytes):
        return [EmbeddedPicture(value)]
    if not isinstance(value, str):
        raise RowError(f"unreadable image: {value!r} is not a path, a URL or a picture's bytes")
    if start := _BASE64.match(value):
        return [EmbeddedPicture(value[start.end() :])]
    if value.lower().startswith(("http://", "https://")):
        return [UrlPicture(value, fetch_urls)]
    if value.startswith("file:///"):
        value = unquote(value.removeprefix("file://"))
    return [FilePicture(os.path.join(root, os.path.expanduser(value)))]


def is_picture_name(name: str) -> bool:
    return bool(PICTURE_NAME.search(name))


def without_pictures(source: str) -> str:
    """A row's JSON with its base64 pictures emptied."""
    if ";base64," in source or "9j" in source or "iVBOR" in source or "UklGR" in source or "R0lG" in source:
        return _BASE64_IN_JSON.sub("", source)
    return source


def list_in(cell: str) -> Any:
    """A spreadsheet holds a list as the text that JSON or Python gives it."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(cell)
    return cell


def _as_seen(image: Image.Image) -> Image.Image:
    """Convert as a viewer shows it: a plain `convert` clips deep greys and uncovers transparent pixels."""
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    elif image.mode == "F" and image.getextrema()[1] <= 1:  # type: ignore[operator]
        image = image.point(lambda level: level * 255 + 0.5).convert("L")
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    profile = image.info["icc_profile"]
    with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image
