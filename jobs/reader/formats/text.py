"""Text files, cut into blocks of whole rows that can each be found again and checked."""

import gzip
import io
import re
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple, TextIO

import webencodings
import xxhash

from jobs.reader.doubts import Doubts
from jobs.reader.files import File
from jobs.reader.formats.table import Batch, Details, Record, Scan, Table, unreadable_as_settings_error
from jobs.reader.limits import MAX_LINE_CHARS
from jobs.store.base import ObjectChanged
from prompt_utils.errors import SettingsError

BLOCK_CHARS = 1 << 18
_LONG_ROW_CHARS = 1000
_BASE64_RUN = re.compile(r"(?<![\w+/\\])[\w+/\\]{1000,}+", re.ASCII)
_SIGNS_OF_CHANGE = (FileNotFoundError, ObjectChanged, ValueError, EOFError, gzip.BadGzipFile, zlib.error)


def is_gzipped(name: str) -> bool:
    return name.lower().endswith(".gz")


def as_text(stream: IO[bytes], encoding: str) -> TextIO:
    """Bytes that are not text become lone surrogates, which later fail their row and no other."""
    codec = webencodings.decode(stream.read(4), encoding)[1].codec_info.name
    stream.seek(0)
    text = io.TextIOWrapper(stream, codec, "surrogateescape", newline="")
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


@contextmanager
def open_text(file: File, encoding: str) -> Iterator[TextIO]:
    with file.open() as stream:
        plain: Any = gzip.GzipFile(fileobj=stream) if is_gzipped(file.name) else stream
        with as_text(plain, encoding) as text:
            yield text


def read_line(text: TextIO, name: str, begun: int = 0) -> str:
    """The next line, or the rest of one that has `begun` characters so far."""
    line = text.readline(MAX_LINE_CHARS + 2)
    if begun + len(line) > MAX_LINE_CHARS:
        raise SettingsError(f"{name} has a line of over {MAX_LINE_CHARS:,} characters, which is the limit.")
    return line


def read_whole_lines(text: TextIO, name: str) -> str:
    """About a block."""
    piece = text.read(BLOCK_CHARS)
    return piece + read_line(text, name, len(piece) - 1 - max(piece.rfind("\n"), piece.rfind("\r")))


def split_lines(text: str) -> list[str]:
    """Unlike str.splitlines, this leaves form feeds and Unicode separators inside their prompts."""
    return io.StringIO(text, newline="").readlines()


class Mark(NamedTuple):
    """Where a block starts."""

    position: int  # From `tell`, at or before the block.
    skip: int  # Characters from there to the block.
    offset: int  # Characters from the top of the file.
    line: int
    state: Any = None  # What the format must know of the lines above.


class Block(NamedTuple):
    mark: Mark
    text: str
    entries: list[Any]


class TextTable(Table):
    _gzip: tuple[ExitStack, TextIO, int] | None = None  # Kept open, at that offset.

    @abstractmethod
    def cut(self, text: TextIO, doubts: Doubts) -> Iterator[Block]:
        """The whole file."""

    @abstractmethod
    def split(self, text: str, mark: Mark) -> list[Any]:
        """The entries that `cut` gave for this block."""

    def inspect(self, block: Block) -> None:
        """Look at a block's rows during the pass."""

    def finish(self, doubts: Doubts, counts: list[int]) -> None:
        """Note the doubts that only the whole file shows."""

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        with open_text(self.file, self.data.encoding) as text:
            yield text

    def _blocks(self, doubts: Doubts) -> Iterator[Block]:
        with unreadable_as_settings_error(self.file.location), self.open() as text:
            yield from self.cut(text, doubts)

    def head(self) -> Iterator[Record]:
        return (self.parse(entry) for block in self._blocks(Doubts(self.name)) for entry in block.entries)

    def scan(self, previous: Details | None) -> Scan:
        doubts, whole = Doubts(self.name), xxhash.xxh3_128()
        blocks, counts, size = [], [], 0
        for block in self._blocks(doubts):
            self.inspect(block)
            data = _encoded(block.text)
            whole.update(data)
            if block.entries:
                blocks.append([len(block.text), xxhash.xxh3_64_hexdigest(data), *block.mark])
                counts.append(len(block.entries))
                may_hold_pictures = len(data) > _LONG_ROW_CHARS * len(block.entries)
                size += len(_encoded(_BASE64_RUN.sub("", block.text)) if may_hold_pictures else data)
        self.finish(doubts, counts)
        doubts.ask()
        return Scan(size, whole.hexdigest(), {"counts": counts, "blocks": blocks})

    def batches(self, details: Details, block: int) -> Iterator[Batch]:
        length, digest, *place = details["blocks"][block]
        mark = Mark(*place)
        try:
            text = (self._read_on if is_gzipped(self.name) else self._read_at)(mark, length)
        except _SIGNS_OF_CHANGE:
            raise self.file.changed() from None
        if xxhash.xxh3_64_hexdigest(_encoded(text)) != digest:
            raise self.file.changed()
        yield self.split(text, mark)

    def _read_at(self, mark: Mark, length: int) -> str:
        with self.open() as text:
            text.seek(mark.position)
            return text.read(mark.skip + length)[mark.skip :]

    def _read_on(self, mark: Mark, length: int) -> str:
        """Gzip can only be read from the top, so go on from the last block if this one lies below it."""
        kept, self._gzip = self._gzip, None
        if kept is None or kept[2] > mark.offset:
            kept = (stack := ExitStack()), stack.enter_context(self.open()), 0
        stack, text, offset = kept
        for start in range(offset, mark.offset, BLOCK_CHARS):
            text.read(min(BLOCK_CHARS, mark.offset - start))
        found = text.read(length)
        self._gzip = stack, text, mark.offset + length
        return found


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
