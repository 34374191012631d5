"""Input pictures, and how their bytes become upright RGB."""

import base64
import copy
import io
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from PIL import Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from jobs.reader.digest import digest_of
from jobs.reader.fetch import download
from jobs.reader.files import File
from jobs.reader.limits import MAX_IMAGE_FILE_BYTES, MAX_PIXELS
from jobs.reader.pages import count_pages, is_pdf, open_page
from jobs.reader.rows import InputChanged
from prompt_utils.errors import RowError
from prompt_utils.redaction import redact_urls

_PICTURE_NAME = re.compile(r"\.(avif|bmp|gif|heic|jfif|jp2|jpe?g|p[gp]m|png|tiff?|webp)$", re.IGNORECASE)
# Pillow knows more, but hands some to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

# A generated PNG may carry its whole workflow. Pillow's limit on all of a picture's text still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def is_picture_name(name: str) -> bool:
    return bool(_PICTURE_NAME.search(name))


def is_picture_or_pdf(name: str) -> bool:
    return is_picture_name(name) or name.lower().endswith(".pdf")


class Picture(ABC):
    """An ImageRef whose bytes are somewhere."""

    page: int | None = None
    _digest: str | None = None
    _is_mask = False

    @property
    @abstractmethod
    def name(self) -> str:
        """For errors."""

    @abstractmethod
    def read(self) -> bytes: ...

    def problem(self) -> str | None:
        return None

    def stamp(self) -> str | None:
        return None

    def digest(self) -> str:
        if self._digest is None:
            self._bytes()
        return str(self._digest)

    def as_mask(self) -> "Picture":
        mask = copy.copy(self)
        mask._is_mask = True
        return mask

    def count_pages(self) -> int | None:
        """None for a plain picture, and for one that cannot be read, whose row fails when it is loaded."""
        try:
            return count_pages(self._bytes())
        except RowError:
            return None

    def load(self) -> Image.Image:
        data = self._bytes()
        # Some model libraries turn this on for the whole process, which fills a cut picture with grey.
        ImageFile.LOAD_TRUNCATED_IMAGES = False
        try:
            if self.page is None and (pages := count_pages(data) or 1) > 1:
                raise RowError(f"several pages: {self.name} has {pages}. Name one, as in NAME#page=1")
            is_paged = self.page or is_pdf(data)
            with open_page(data, self.page or 1) if is_paged else _open(data) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                ImageOps.exif_transpose(image, in_place=True)
                return _as_mask(image, self.name) if self._is_mask else as_seen(image)
        except RowError:
            raise
        except Image.DecompressionBombError as error:
            raise RowError(f"image too large: {self.name} has over {MAX_PIXELS:,} pixels") from error
        except UnidentifiedImageError as error:
            raise RowError(f"unreadable image: {self.name} is not a picture in a known format") from error
        except Exception as error:  # The decoders raise many types on damaged files.
            cause = "truncated image" if "truncated" in str(error).lower() else "unreadable image"
            raise RowError(f"{cause}: {self.name}: {error}") from error

    def _bytes(self) -> bytes:
        try:
            data = self.read()
        except (RowError, InputChanged):
            raise
        except (OSError, ValueError) as error:
            raise RowError(self.problem() or f"unreadable image: {self.name}: {error}") from error
        self._digest = digest_of([data, str(self.page)] if self.page else [data])
        return data


@dataclass
class FilePicture(Picture):
    file: File
    page: int | None = None

    @property
    def name(self) -> str:
        return self.file.location

    def problem(self) -> str | None:
        return None if self._identity() else f"missing image: {self.name}"

    def stamp(self) -> str:
        return f"{self.name} {self.page or ''} {identity}" if (identity := self._identity()) else "missing"

    def read(self) -> bytes:
        if self.page:
            return _read_document(self.file, self._identity())
        if self.file.root.local_path and (problem := self.problem()):  # Opening a pipe would wait for ever.
            raise RowError(problem)
        return _read_file(self.file)

    def _identity(self) -> str | None:
        with suppress(OSError, ValueError):
            return stat.identity if (stat := self.file.root.stat(self.file.name)) else None
        return None


def _read_file(file: File) -> bytes:
    stream, stat = file.root.open(file.name)
    with stream:
        if stat.size > MAX_IMAGE_FILE_BYTES:
            raise RowError(f"image too large: {file.location} has over {MAX_IMAGE_FILE_BYTES:,} bytes")
        return stream.read()


@lru_cache(maxsize=1)
def _read_document(file: File, _identity: str | None) -> bytes:
    """Once for all its pages."""
    return _read_file(file)


@dataclass
class EmbeddedPicture(Picture):
    data: bytes | str  # Text is base64.

    @property
    def name(self) -> str:
        return "the embedded picture"

    def read(self) -> bytes:
        return base64.b64decode(self.data + "==") if isinstance(self.data, str) else self.data


@dataclass
class UrlPicture(Picture):
    url: str
    allowed: bool
    page: int | None = None

    @property
    def name(self) -> str:
        return redact_urls(self.url)

    def problem(self) -> str | None:
        return None if self.allowed else f"image is a URL: set data.fetch_urls=true to download {self.name}"

    def stamp(self) -> str:
        return self.name

    def read(self) -> bytes:
        if problem := self.problem():
            raise RowError(problem)
        return download(self.url)


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=FORMATS)


def as_seen(image: Image.Image) -> Image.Image:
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


def _as_mask(image: Image.Image, name: str) -> Image.Image:
    from jobs.reader.masks import at_full_range, without_transparency  # Few jobs need to wait for numpy.

    return as_seen(at_full_range(without_transparency(image, name))).convert("L")


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    profile = image.info["icc_profile"]
    with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image
