"""What a layout is, and the ways of writing a file that all layouts share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from jobs.evaluation.inputs import draws
from jobs.evaluation.records import Record, open_image
from jobs.store import SCHEMA, Run
from jobs.store.images import encode_image
from prompt_utils.errors import RowError

if TYPE_CHECKING:
    from jobs.evaluation.export.samples import Samples

PICTURE = SCHEMA.field("image").type
_LONGEST_NAME = 255  # Bytes, on nearly every file system.
_PNG_SIGNATURE = b"\x89PNG"

Batches = Iterator[pa.RecordBatch]  # The samples to export, in order and a few at a time.


@dataclass(frozen=True, kw_only=True)
class Written:
    advice: str | None = None  # What the user needs in order to run the scorer.
    data_files: str | None = None  # The pattern of a dataset's files. Only a dataset gets a card.
    schema: pa.Schema | None = None  # For the card, where the files do not hold their own types.
    card_name: str = "README.md"


def _needs_drawing(run: Run) -> str | None:
    return None if draws(run) else f"holds images, and {run.directory} drew none. Choose jsonl or parquet."


@dataclass(frozen=True, kw_only=True)
class Layout:
    summary: str
    write: Callable[["Samples", Path], Written]  # Fills an empty folder.
    # Why it cannot hold a run of this kind, in words that follow the layout's name.
    misfit: Callable[[Run], str | None] | None = _needs_drawing
    # Why a good sample is left out before any is chosen by score, going by `flaw_columns`.
    flaw: Callable[[Run, Record], str | None] | None = None
    flaw_columns: tuple[str, ...] = ()
    # A sample's path or id, which no other row may share. Raises RowError if a scorer would misread the row.
    place: Callable[[Run, Record], str] | None = None
    samples: tuple[int, ...] | None = None  # The counts per prompt that the scorer reads, its default first.
    is_table: bool = False  # A table also holds failed rows, with their errors.
    is_benchmark: bool = False
    makes_pairs: bool = False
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
