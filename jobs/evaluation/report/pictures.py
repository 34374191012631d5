"""The page's pictures, named by their contents, so that a rebuild writes only what is new."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

from jobs.evaluation.background import Background
from jobs.evaluation.destination import replace_file
from jobs.reader.digest import digest_of
from jobs.reader.rows import ImageRef, InputChanged
from jobs.store.images import encode_image
from prompt_utils.errors import RowError

THUMBNAIL_SIDE = 320
FOLDERS = FULL, THUMBNAILS = "images", "thumbnails"
_INPUT_SIDE = 4096

Addresses = dict[str, str]  # Of a picture, and of its thumbnail.


class Pictures:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._used: set[str] = set()
        self._writers = Background()
        for name in FOLDERS:
            (folder / name).mkdir(exist_ok=True)

    def add(self, data: bytes, suffix: str, size: tuple[int, int]) -> Addresses:
        """Keep the picture byte for byte."""
        return self._add(data, suffix, size, partial(self._writers.run, self._write))

    def add_input(self, ref: ImageRef, role: str) -> Addresses:
        """By the time of `close` it has the picture's addresses, or says why it has none."""
        added = {"role": role}

        def fill() -> None:
            try:
                added.update(self._add_input(ref))
            except (RowError, InputChanged):
                added["lost"] = "Cannot be read"

        self._writers.run(fill)
        return added

    def close(self) -> None:
        self._writers.close()

    def remove_unused(self) -> None:
        """Only files with names of our own making go."""
        for name in FOLDERS:
            for path in (self._folder / name).glob("[0-9a-f]" * len(digest_of([])) + ".*"):
                if f"{name}/{path.name}" not in self._used:
                    path.unlink()

    def _add_input(self, ref: ImageRef) -> Addresses:
        """As the model saw it: upright, in a format that browsers show, and without the photo's metadata."""
        image = ref.load()
        image.thumbnail((_INPUT_SIDE, _INPUT_SIDE))
        image.info = {}
        # JPEG would smear a picture so small that the page enlarges it.
        kind = "jpeg" if max(image.size) > THUMBNAIL_SIDE else "png"
        return self._add(encode_image(image, kind), kind, image.size, self._write)

    def _add(self, data: bytes, suffix: str, size: tuple[int, int], write: Callable[..., None]) -> Addresses:
        stem = digest_of([data])
        full = f"{FULL}/{stem}.{suffix}"
        thumbnail = f"{THUMBNAILS}/{stem}.jpg" if max(size) > THUMBNAIL_SIDE else full
        if full not in self._used:
            self._used.update((full, thumbnail))
            write(data, full, thumbnail)
        return {"full": full, "thumbnail": thumbnail}

    def _write(self, data: bytes, full: str, thumbnail: str) -> None:
        if not (self._folder / full).exists():
            replace_file(self._folder / full, data)
        if not (self._folder / thumbnail).exists():
            image, buffer = Image.open(io.BytesIO(data)), io.BytesIO()
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            image.convert("RGB").save(buffer, "jpeg", quality=85)
            replace_file(self._folder / thumbnail, buffer.getvalue())
