"""The pages of a PDF or a TIFF."""

import io
import math
import re
import threading
from collections.abc import Sequence
from contextlib import closing, suppress

from PIL import Image, ImageSequence

from jobs.reader.limits import MAX_PIXELS

PDF_DPI = 200
_PAGED_NAME = re.compile(r"\.(pdf|tiff?)$", re.IGNORECASE)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101
_PDFIUM = threading.Lock()  # It allows one call at a time, even on different documents.


def may_have_pages(name: str) -> bool:
    return bool(_PAGED_NAME.search(name))


def is_pdf(data: bytes) -> bool:
    return data[:1024].lstrip().startswith(b"%PDF-")


def page_numbers(count: int | None) -> Sequence[int | None]:
    return range(1, count + 1) if count else [None]


def count_pages(data: bytes) -> int | None:
    """None for a plain picture, which a TIFF of one page is, and for a damaged file."""
    if is_pdf(data):
        import pypdfium2

        with suppress(pypdfium2.PdfiumError), _PDFIUM, closing(pypdfium2.PdfDocument(data)) as document:
            return len(document)
    elif data.startswith(_TIFF_STARTS):
        with suppress(Exception), Image.open(io.BytesIO(data), formats=["TIFF"]) as image:
            return count if (count := len(_tiff_pages(image))) > 1 else None
    return None


def open_page(data: bytes, page: int) -> Image.Image:
    """`page` counts from 1."""
    if is_pdf(data):
        return _render(data, page)
    image = Image.open(io.BytesIO(data), formats=["TIFF"])
    frames = _tiff_pages(image)
    if page > len(frames):
        raise ValueError(f"it has no page {page}")
    image.seek(frames[page - 1])
    return image


def _tiff_pages(image: Image.Image) -> list[int]:
    frames = ImageSequence.Iterator(image)
    return [
        frame.tell() for frame in frames if not frame.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK
    ]


def _render(data: bytes, number: int) -> Image.Image:
    import pypdfium2

    scale = PDF_DPI / 72
    with _PDFIUM, closing(pypdfium2.PdfDocument(data)) as document:
        if number > len(document):
            raise ValueError(f"it has no page {number}")
        document.init_forms()  # Without this, what was typed into a form is not drawn.
        page = document[number - 1]
        if math.prod(page.get_size()) * scale**2 > MAX_PIXELS:
            raise Image.DecompressionBombError
        with closing(page.render(scale)) as bitmap:
            return bitmap.to_pil().copy()
