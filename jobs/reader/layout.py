"""How a run numbers the rows of its input's files. Rows that arrive later come last, so no number moves."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import xxhash

from jobs.reader.rows import FileIndex, Row, Source


class Segment(NamedTuple):
    """Some consecutive rows of one file."""

    file: str
    start: int
    stop: int


@dataclass(frozen=True)
class Layout:
    reading: str  # A hash of the settings and the release that turn the files into rows.
    place: str  # A hash of where the files and their pictures lie.
    attempt: str  # The command or Slurm array that last changed this.
    files: dict[str, FileIndex]
    segments: Sequence[Segment]

    @classmethod
    def decode(cls, data: bytes) -> "Layout":
        fields = json.loads(data)
        files = {name: FileIndex(**index) for name, index in fields["files"].items()}
        return cls(**fields | {"files": files, "segments": [Segment(*each) for each in fields["segments"]]})

    def encode(self) -> bytes:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return json.dumps(fields, default=asdict, separators=(",", ":")).encode()

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(segment.stop - segment.start for segment in self.segments)]

    @property
    def rows(self) -> int:
        return self._starts[-1]

    @property
    def contents(self) -> str:
        """The same for a copy of the input."""
        return _hash([(self.files[file].digest, start, stop) for file, start, stop in self.segments])

    def spans(self, rows: range) -> Iterator[tuple[FileIndex, range, int]]:
        """For these of the run's rows: each file, its own numbers for them, and the run's for the first."""
        for position in range(bisect_right(self._starts, rows.start) - 1, len(self.segments)):
            (file, start, stop), first = self.segments[position], self._starts[position]
            if first >= rows.stop:
                return
            skipped = max(0, rows.start - first)
            yield self.files[file], range(start, stop)[skipped : rows.stop - first], first + skipped

    def stamp(self, rows: range) -> str:
        """Stays the same for as long as nobody touches the files that these rows come from."""
        return _hash([self.reading, *((index.stamp, own.start) for index, own, _ in self.spans(rows))])

    def numbers_like(self, other: "Layout") -> bool:
        """Whether a row that both have is the same line of the same file, or of the only file."""
        if len(self.files) == len(other.files) == 1:
            return True
        shared = range(min(self.rows, other.rows))
        mine, theirs = ([(index.name, own) for index, own, _ in each.spans(shared)] for each in (self, other))
        return mine == theirs


def arrange(indexes: Sequence[FileIndex], earlier: Sequence[Segment] = ()) -> list[Segment]:
    """The earlier segments, as far as their files still reach, and then all other rows in order of name."""
    lengths = {index.name: index.rows for index in indexes}
    segments = [Segment(file, start, min(stop, lengths.get(file, 0))) for file, start, stop in earlier]
    segments = [segment for segment in segments if segment.start < segment.stop]
    placed = {file: stop for file, _, stop in segments}
    for file, length in lengths.items():
        if (start := placed.get(file, 0)) < length:
            if segments and segments[-1].file == file:
                start = segments.pop().start
            segments.append(Segment(file, start, length))
    return segments


@dataclass(frozen=True)
class Input:
    """A source, as one run numbers it."""

    source: Source
    layout: Layout

    def read(self, rows: range) -> Iterator[Row]:
        """Raises InputChanged rather than give a row that the layout does not describe."""
        for span in self.layout.spans(rows):
            yield from self.source.read(*span)

    def reads_like(self, theirs: Layout) -> bool:
        """Whether workers with that layout may share a run with ours.

        Those that read the same place stop by themselves where it has changed.
        """
        ours = self.layout
        is_copy = ours.contents == theirs.contents and not self.source.names_pictures
        is_same = ours.place == theirs.place or ours.attempt == theirs.attempt or is_copy
        return is_same and ours.numbers_like(theirs)


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
