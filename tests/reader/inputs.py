"""Writes small inputs and reads them back."""

import io
import json

from PIL import Image

from jobs.reader import open_source
from jobs.reader.settings import DataSettings

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def source_of(path, prompt=None, images=False, **settings):
    return open_source(DataSettings(path=str(path), **settings), prompt, images)


def rows_of(path, prompt=None, images=False, **settings):
    source = source_of(path, prompt, images, **settings)
    rows = list(source.read([range(source.count() + 5)]))
    assert [row.index for row in rows] == list(range(source.count()))
    for row in rows:
        assert isinstance(json.loads(row.source), dict)
        f"{row.id}{row.prompt}{row.source}{row.place}{row.error}".encode()  # Parquet needs valid UTF-8.
    return rows


def pairs(path, **settings):
    rows = rows_of(path, **settings)
    assert [row.error for row in rows] == [None] * len(rows)
    return [(row.id, row.prompt) for row in rows]


def prompts(path, **settings):
    return [prompt for _, prompt in pairs(path, **settings)]


def causes(rows):
    return [row.error and row.error.partition(":")[0] for row in rows]


def colours(images):
    return [image.load().getpixel((0, 0)) for image in images]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(path, *rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def png(colour):
    return encoded(Image.new("RGB", (8, 8), colour))
