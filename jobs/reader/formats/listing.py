"""A folder with a row for each picture, page or prompt file. Only their names and texts are indexed."""

import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from jobs.reader.digest import digest_of
from jobs.reader.files import File
from jobs.reader.formats.samples import read_fields, sample_record, sidecars_of
from jobs.reader.formats.table import Batch, Details, Options, Record, Scan, Table, to_json
from jobs.reader.images import FilePicture, is_picture_or_pdf
from jobs.reader.pages import may_have_pages, page_numbers
from prompt_utils.errors import RowError

LISTING = "."  # Its name among an input's files.
_REMOTE_READERS = 32

Entry = tuple[str, int | None, str | None]  # A name, a page, and the hash that its texts must have.


@dataclass(frozen=True)
class Names:
    rows: Sequence[str]
    sidecars: Collection[str]


class Listing(Table):
    """A picture's id is its name, and a prompt file's is its stem."""

    def __init__(self, file: File, options: Options, names: Names) -> None:
        super().__init__(file, options)
        self.name, self.folder, self._names = file.root.name, file.root.location, names

    def head(self) -> Iterator[Record]:
        return (
            self.parse((name, 1 if name.lower().endswith(".pdf") else None, None))
            for name in self._names.rows
        )

    def scan(self, previous: Details | None) -> Scan:
        before = {name: place for place, name in enumerate(previous["names"] if previous else ())}
        names = sorted(self._names.rows, key=lambda name: before.get(name, len(before)))
        with ThreadPoolExecutor(_REMOTE_READERS) as readers:
            found = list((map if self.file.root.local_path else readers.map)(self._measure, names))
        hashes = [digest for digest, _, _ in found]
        pages = {name: count for name, (_, _, count) in zip(names, found, strict=True) if count}
        details = {"counts": [len(names) - len(pages) + sum(pages.values())], "names": names}
        details |= {"hashes": hashes, "pages": pages}
        size = sum(len(name) for name in names) + sum(size for _, size, _ in found)
        return Scan(size, digest_of([*names, *hashes, str(pages)]), details)

    def batches(self, details: Details, block: int) -> Iterator[Batch]:
        named = zip(details["names"], details["hashes"], strict=True)
        yield [
            (name, page, digest)
            for name, digest in named
            for page in page_numbers(details["pages"].get(name))
        ]

    def parse(self, entry: Entry) -> Record:
        name, page, digest = entry
        fields = self._fields(name)
        if digest is not None and _hash(fields) != digest:
            raise File(self.file.root, (self._texts(name) or [name])[0]).changed()
        key = name if is_picture_or_pdf(name) else os.path.splitext(name)[0]
        if isinstance(fields, str):
            record = Record({}, "{}", name, self.folder, key, fields, page=page)
        else:
            pictures = [FilePicture(File(self.file.root, name), page)] if is_picture_or_pdf(name) else []
            record = sample_record(key, name, self.folder, fields, pictures, page)
        record.file = name
        return record

    def _measure(self, name: str) -> tuple[str, int, int | None]:
        fields = self._fields(name)
        is_paged = self.options.takes_images and may_have_pages(name)
        pages = FilePicture(File(self.file.root, name)).count_pages() if is_paged else None
        return _hash(fields), len(str(fields)), pages

    def _texts(self, name: str) -> list[str]:
        return sidecars_of(name, self._names.sidecars) if is_picture_or_pdf(name) else [name]

    def _fields(self, name: str) -> dict[str, Any] | str:
        """Or why they cannot be read."""
        texts = {_suffix(text): partial(self._read, text) for text in self._texts(name)}
        try:
            return read_fields(texts, self.data.encoding)
        except RowError as error:
            return str(error)

    def _read(self, name: str, limit: int) -> bytes:
        try:
            stream, stat = self.file.root.open(name)
        except (FileNotFoundError, PermissionError) as error:
            raise RowError(f"unreadable file: {error}") from error
        with stream:
            return stream.read(min(limit, stat.size + 1))


def _suffix(name: str) -> str:
    return ".json" if name.lower().endswith(".json") else ".caption" if name.endswith(".caption") else ".txt"


def _hash(fields: dict[str, Any] | str) -> str:
    return digest_of([to_json(fields)])[:16] if fields else ""
