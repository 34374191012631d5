"""What a layout is, and the ways of writing a file that all layouts share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from jobs.evaluation.records import Record, open_image
from jobs.store import Run
from jobs.store.images import encode_image
from prompt_utils.errors import RowError

_LONGEST_NAME = 255  # Bytes, on nearly every file system.
_PNG_SIGNATURE = b"\x89PNG"

Batches = Iterator[pa.RecordBatch]  # The samples to export, in order and a few at a time.


@dataclass(frozen=True, kw_only=True)
class Layout:
    summary: str
    # Fills an empty folder. It may return a line that the user needs in order to run the scorer.
    write: Callable[[Run, Batches, Path], str | None]
    # A sample's path, which no other row may share. Raises RowError if the scorer would misread the row.
    place: Callable[[Run, Record], str] | None = None
    samples: tuple[int, ...] | None = None  # The counts per prompt that the scorer reads, its default first.
    is_table: bool = False  # A table also holds text runs, and failed rows with their errors.
    allows_gaps: bool = True
    equal_squares: bool = False


def file_name(stem: str, suffix: str, forbidden: str = "") -> str:
    """The only way from a user's text to a path."""
    name = stem + suffix
    if bad := sorted({c for c in stem if c in "/\\" + forbidden or c < " " or c == "\x7f"}):
        raise RowError(f"{stem!r:.80} cannot be a file name here: it holds {', '.join(map(repr, bad))}")
    if not stem.strip() or stem.startswith("."):
        raise RowError(f"{stem!r:.80} cannot be a file name: it is empty or starts with a dot")
    if len(name.encode()) > _LONGEST_NAME:
        raise RowError(f"{stem[:40]!r}... cannot be a file name: it is over {_LONGEST_NAME} bytes long")
    return name


def neutral_stem(record: Record) -> str:
    """Sorts in input order, and holds no dot and no word that a loader would take for a split."""
    return f"{record['row']:09d}_{record['sample']:05d}"


def as_png(record: Record) -> bytes:
    stored: bytes = record["image"]["bytes"]
    return stored if stored.startswith(_PNG_SIGNATURE) else encode_image(open_image(record), "png")


def write_new(path: Path, contents: bytes) -> None:
    """Never overwrites, so names that only a case-blind file system confuses fail too."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(contents)
