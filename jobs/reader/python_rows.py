"""Rows that a program holds, saved as JSONL so that workers and later commands can read them."""

import base64
import io
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from jobs.reader.digest import digest_of
from jobs.reader.formats.table import plain
from jobs.reader.images import as_seen
from prompt_utils.errors import SettingsError

_BATCH_ROWS = 64
_PIECE_BYTES = 1 << 20


def save_rows(rows: Iterable[Any]) -> Path:
    """The same rows give the same file, and rows that go on from a saved list make its file grow.

    A run knows its input by its path, so it then resumes or grows as it would for any other file.
    """
    lines = (f"{json.dumps(_as_json(row))}\n".encode() for row in _each(rows))
    if (first := next(lines, None)) is None:
        raise SettingsError("data= has no rows.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "genbatch", "rows")
    cache.mkdir(0o700, parents=True, exist_ok=True)
    family = cache / digest_of([first])  # All the lists that start with this row.
    family.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=family, prefix=".") as scratch:
        with (new := Path(scratch, "rows.jsonl")).open("wb") as file:
            file.writelines(itertools.chain([first], lines))
            file.flush()
            os.fsync(file.fileno())
        return _keep(new, family)


def _keep(new: Path, family: Path) -> Path:
    saved = sorted(((path.stat().st_size, path) for path in family.glob(f"[0-9]*/{new.name}")), reverse=True)
    for size, path in saved:
        if _starts_with(new, path):
            if size == new.stat().st_size:
                return path
            with suppress(FileExistsError):  # Another call is making it grow another way.
                path.with_name(f"grown-from-{size}").touch(exist_ok=False)
                return new.replace(path)
    for number in itertools.count(len(saved)):
        with suppress(FileExistsError):
            (folder := family / str(number)).mkdir()
            return new.replace(folder / new.name)
    raise AssertionError


def _starts_with(whole: Path, start: Path) -> bool:
    with whole.open("rb") as ours, start.open("rb") as theirs:
        return all(piece == ours.read(len(piece)) for piece in iter(lambda: theirs.read(_PIECE_BYTES), b""))


def _each(rows: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(rows, str | bytes | Mapping | os.PathLike | set):
        raise TypeError(
            f"data= takes a list of rows, a DataFrame or one Dataset, not a {type(rows).__name__}. "
            'Give a file as the override "data.path=...".'
        )
    if hasattr(rows, "cache_files") and rows.format["type"] != "custom":  # Its pictures stay encoded.
        tables = rows.with_format("arrow", columns=rows.format["columns"]).iter(_BATCH_ROWS)
        rows = (row for table in tables for row in table.to_pylist())
    elif hasattr(rows, "iloc") and rows.ndim == 2:
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    for row in rows:
        yield (
            row if isinstance(row, Mapping) else {"image" if isinstance(row, Image.Image) else "prompt": row}
        )


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Image.Image):
        as_seen(ImageOps.exif_transpose(value)).save(encoded := io.BytesIO(), "PNG", compress_level=1)
        value = encoded.getvalue()
    if isinstance(value, bytes):  # The reader leaves a data URL out of a result's `source`.
        return f"data:image/any;base64,{base64.b64encode(value).decode()}"
    return _as_json(value.tolist()) if hasattr(value, "tolist") else plain(value)
