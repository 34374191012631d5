"""Files as lines of text, and the format with a prompt on each."""

import gzip
import io
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import webencodings

from jobs.reader.formats.table import FileTable, Record, bad_record, to_json, unreadable_as_settings_error
from jobs.reader.limits import MAX_LINE_CHARS

BLOCK_BYTES = 1 << 16
ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding, as in data.encoding=windows-1252"
TOO_LONG = f"line too long: the limit is {MAX_LINE_CHARS:,} characters"


def decode(blocks: Iterator[bytes], encoding: str) -> Iterator[str]:
    """Bytes that are not text become lone surrogates, which later fail their row and no other."""
    return webencodings.iter_decode(blocks, encoding, errors="surrogateescape")[0]


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """Yield a file's text in pieces."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with unreadable_as_settings_error(path), opener(path, "rb") as file:
        yield from decode(iter(partial(file.read, BLOCK_BYTES), b""), encoding)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield lines with their endings. Of one past the limit, only enough is kept to see that it is."""
    return chain.from_iterable(_line_batches(read_text(path, encoding)))


def _line_batches(pieces: Iterator[str]) -> Iterator[list[str]]:
    rest = ""
    for piece in pieces:
        if "\n" in piece or "\r" in piece or rest.endswith("\r"):
            # Unlike str.splitlines, this leaves form feeds and Unicode separators inside their prompts.
            lines = io.StringIO(rest + piece, newline="").readlines()
            rest = "" if lines[-1].endswith("\n") else lines.pop()
            yield lines
        elif len(rest) <= MAX_LINE_CHARS:
            rest += piece
    if rest:
        yield [rest]


class TextLines(FileTable):
    header: tuple[str, ...] | None = ("prompt",)

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self.encoding = encoding

    def entries(self) -> Iterator[tuple[int, str]]:
        lines = enumerate(read_lines(self.path, self.encoding), 1)
        return (entry for entry in lines if not entry[1].isspace())

    def parse(self, entry: tuple[int, str]) -> Record:
        number, line = entry
        place = f"{self.name} line {number}"
        if len(line) > MAX_LINE_CHARS:
            return bad_record(line, place, TOO_LONG)
        return self.parse_line(line, place)

    def parse_line(self, line: str, place: str) -> Record:
        prompt = line.rstrip("\r\n")
        return Record({"prompt": prompt}, f'{{"prompt": {to_json(prompt)}}}', place, self.folder)
