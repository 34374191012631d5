"""Writes small inputs and reads them back."""

import io
import json
import pickle
import tarfile
import tracemalloc
from dataclasses import asdict

from PIL import Image

from jobs.reader import open_source
from jobs.reader.rows import FileIndex
from jobs.reader.settings import DataSettings

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def source_of(path, prompt=None, images=False, draws=False, **settings):
    return open_source(DataSettings(path=str(path), **settings), prompt, images, draws)


def indexed(source):
    """The source and its indexes as a worker gets them."""
    indexes = [FileIndex(**json.loads(json.dumps(asdict(source.index(file, None))))) for file in source.files]
    return pickle.loads(pickle.dumps(source)), indexes


def all_rows(source):
    source, indexes = indexed(source)
    rows = []
    for index in indexes:
        rows += source.read(index, range(index.rows), len(rows))
    assert [row.index for row in rows] == list(range(sum(index.rows for index in indexes)))
    return rows


def rows_of(path, prompt=None, images=False, **settings):
    rows = all_rows(source_of(path, prompt, images, **settings))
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


def outcomes(path, **settings):
    """Each row's prompt, or else why it failed."""
    rows = rows_of(path, **settings)
    return [cause or row.prompt for row, cause in zip(rows, causes(rows), strict=True)]


def seen(rows):
    return [(row.id, row.prompt, colours(row.images)) for row in rows]


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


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


def tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def turn(role, content):
    return {"role": role, "content": content}
