"""A tar: a WebDataset shard, or a packed folder of pictures. The pass reads its headers."""

import io
import os
import posixpath
import tarfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import BinaryIO, NamedTuple

import xxhash

from jobs.reader.doubts import DOTTED_NAMES, SCATTERED, Doubts
from jobs.reader.files import File
from jobs.reader.formats.samples import SIDECARS, read_fields, sample_record, sidecars_of
from jobs.reader.formats.table import Batch, Details, Record, Scan, Table, unreadable_as_settings_error
from jobs.reader.images import Picture, is_picture_name, is_picture_or_pdf
from jobs.reader.limits import MAX_IMAGE_BYTES
from jobs.reader.pages import may_have_pages, page_numbers
from prompt_utils.errors import RowError, SettingsError

BLOCK_SAMPLES = 64
_REMEMBERED_KEYS = 50_000


class Member(NamedTuple):
    name: str
    header: int
    offset: int
    size: int


class Sample(NamedTuple):
    key: str
    members: list[Member]


@dataclass
class TarPicture(Picture):
    shard: File
    version: str
    member: Member
    page: int | None = None

    @property
    def name(self) -> str:
        return self.member.name

    def read(self) -> bytes:
        if self.member.size > MAX_IMAGE_BYTES:
            raise RowError(f"image too large: {self.name} has over {MAX_IMAGE_BYTES:,} bytes")
        with self.shard.open_version(self.version) as stream:
            return _read(stream, self.member, MAX_IMAGE_BYTES)


class Shard(Table):
    """Neighbours whose names agree up to the first dot are one row. `data.format=files` reads a folder."""

    def head(self) -> Iterator[Record]:
        stream, version = self.file.open_for_pass()
        with stream:
            for sample in self._samples(stream, 0):
                yield self._record(stream, version, sample, 1 if self._is_pdf(sample) else None)

    def scan(self, previous: Details | None) -> Scan:
        doubts, whole, size = Doubts(self.name, "sample"), xxhash.xxh3_128(), 0
        blocks: list[int] = []
        counts: list[int] = []
        pages: dict[str, int] = {}  # By the sample's number.
        seen: dict[str, set[str]] = {}
        stream, version = self.file.open_for_pass()
        with stream:
            for number, sample in enumerate(self._samples(stream, 0)):
                if not blocks or (number % BLOCK_SAMPLES == 0 and not self._is_folder):
                    blocks.append(0 if self._is_folder else sample.members[0].header)
                    counts.append(0)
                if count := self._count_pages(sample, version):
                    pages[str(number)] = count
                counts[-1] += count or 1
                size += sum(member.size for member in sample.members if member.name.endswith(SIDECARS))
                whole.update(ascii(sample).encode())
                if self.data.format is None:
                    _check(number, sample, seen, doubts)
        doubts.ask()
        details = {"counts": counts, "blocks": blocks, "pages": pages, "version": version}
        return Scan(size, whole.hexdigest(), details)

    def batches(self, details: Details, block: int) -> Iterator[Batch]:
        version = details["version"]
        with self.file.open_version(version) as stream:
            samples = enumerate(self._samples(stream, details["blocks"][block]), block * BLOCK_SAMPLES)
            while batch := [
                self._record(stream, version, sample, page)
                for number, sample in islice(samples, BLOCK_SAMPLES)
                for page in page_numbers(details["pages"].get(str(number)))
            ]:
                self.file.require_version(version)
                yield batch

    def parse(self, entry: Record) -> Record:
        return entry

    @property
    def _is_folder(self) -> bool:
        return self.data.format == "files"

    def _pictures(self, sample: Sample) -> list[Member]:
        """A PDF beside a picture is what that picture was made from."""
        pictures = [member for member in sample.members if is_picture_name(member.name)]
        pdfs = [
            member
            for member in sample.members
            if is_picture_or_pdf(member.name) and self.options.takes_images
        ]
        return pictures or pdfs

    def _is_pdf(self, sample: Sample) -> bool:
        return [is_picture_name(member.name) for member in self._pictures(sample)] == [False]

    def _count_pages(self, sample: Sample, version: str) -> int | None:
        pictures = self._pictures(sample)
        if self.options.takes_images and len(pictures) == 1 and may_have_pages(pictures[0].name):
            return TarPicture(self.file, version, pictures[0]).count_pages()
        return None

    def _record(self, stream: BinaryIO, version: str, sample: Sample, page: int | None) -> Record:
        place = f"{self.name} sample {sample.key}"
        texts = {
            _suffix(member): member for member in sample.members if member.name.lower().endswith(SIDECARS)
        }
        alike = Counter(os.path.splitext("_" + suffix)[1] for suffix in texts)
        readers = {}
        for suffix, member in texts.items():  # A sample's only .txt is its prompt, whatever its full suffix.
            last = os.path.splitext("_" + suffix)[1]
            readers[last if alike[last] == 1 else suffix] = partial(_read, stream, member)
        try:
            fields = read_fields(readers, self.data.encoding)
        except RowError as error:
            return Record({}, "{}", place, self.folder, sample.key, str(error), page=page)
        pictures = [TarPicture(self.file, version, member, page) for member in self._pictures(sample)]
        return sample_record(sample.key, place, self.folder, fields, pictures, page)

    def _samples(self, stream: BinaryIO, start: int) -> Iterator[Sample]:
        members = self._members(stream, start)
        if not self._is_folder:
            return (Sample(key, list(group)) for key, group in groupby(members, _key))
        return _pair_by_stem({member.name: member for member in members})

    def _members(self, stream: BinaryIO, start: int | None) -> Iterator[Member]:
        with unreadable_as_settings_error(self.file.location):
            while start is not None:  # Tars that were joined end to end are read as one.
                stream.seek(start)
                tar = tarfile.TarFile(fileobj=stream)
                while info := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                    if not info.isdir() and not posixpath.basename(info.name).startswith("."):
                        yield Member(info.name.removeprefix("./"), info.offset, info.offset_data, info.size)
                start = self._after_end(stream, tar.offset)

    def _after_end(self, stream: BinaryIO, end: int) -> int | None:
        """Where more follows the end mark. `tarfile` takes a cut or damaged header for that mark."""
        stream.seek(end)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise SettingsError(
                f"{self.file.location} is cut short or damaged at byte {end:,}. Fetch it again."
            )
        while piece := stream.read(io.DEFAULT_BUFFER_SIZE):
            if rest := len(piece.lstrip(b"\0")):
                return stream.tell() - rest
        return None


def _pair_by_stem(members: dict[str, Member]) -> Iterator[Sample]:
    beside = {name: sidecars_of(name, members) for name in members if is_picture_or_pdf(name)}
    for name in sorted(members.keys() - {sidecar for names in beside.values() for sidecar in names}):
        key = name if name in beside else os.path.splitext(name)[0]
        yield Sample(key, [members[each] for each in [name, *beside.get(name, ())]])


def _read(stream: BinaryIO, member: Member, limit: int) -> bytes:
    stream.seek(member.offset)
    return stream.read(min(member.size, limit))


def _key(member: Member) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _suffix(member: Member) -> str:
    return member.name[len(_key(member)) :].lower()


def _check(number: int, sample: Sample, seen: dict[str, set[str]], doubts: Doubts) -> None:
    """Note the signs of a packed folder: a file named plainly `KEY.txt` shows that the dot was meant."""
    suffixes = {_suffix(member) for member in sample.members}
    if sum(map(is_picture_or_pdf, suffixes)) > 1 and all(suffix.count(".") > 1 for suffix in suffixes):
        doubts.note(DOTTED_NAMES, number, ", ".join(member.name for member in sample.members))
    if suffixes.isdisjoint(seen.get(sample.key, suffixes)):
        doubts.note(SCATTERED, number, sample.members[0].name)
    if len(seen) < _REMEMBERED_KEYS:
        seen[sample.key] = suffixes
