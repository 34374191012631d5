"""A row per file: pictures and prompt files in a folder, or in a WebDataset shard.

A picture takes its prompt from the .txt, and its other columns from the .json, that share its stem.
"""

import io
import os
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from jobs.reader.digest import digest_files, digest_of
from jobs.reader.formats.json_lines import parse_json
from jobs.reader.formats.table import FileTable, Record, Table, to_json, unreadable_as_settings_error
from jobs.reader.formats.text import TOO_LONG, decode
from jobs.reader.images import FilePicture, Picture, is_picture_name
from jobs.reader.limits import MAX_IMAGE_BYTES, MAX_LINE_CHARS
from prompt_utils.errors import RowError

SIDECARS = (".txt", ".caption", ".json")

Opener = Callable[[], IO[bytes]]


def sample_record(
    key: str,
    place: str,
    folder: Path,
    pictures: Sequence[Picture],
    texts: Mapping[str, Opener],
    encoding: str,
) -> Record:
    """`texts` is by suffix."""
    fields: dict[str, Any] = {}
    try:
        if ".json" in texts:
            record = parse_json(_read(texts[".json"], encoding).strip(), place, folder)
            if record.error:
                raise RowError(record.error)
            fields.update(record.fields)
        if caption := texts.get(".txt") or texts.get(".caption"):
            fields["prompt"] = _read(caption, encoding).rstrip("\r\n")
    except RowError as error:
        return Record({}, to_json(fields), place, folder, key, str(error))
    source = to_json({**fields, "image": key} if pictures else fields)
    return Record({**fields, "image": list(pictures)} if pictures else fields, source, place, folder, key)


def _read(opener: Opener, encoding: str) -> str:
    try:
        with opener() as file:
            data = file.read(MAX_LINE_CHARS + 1)
        if len(data) > MAX_LINE_CHARS:
            raise RowError(TOO_LONG)
        return "".join(decode(iter([data]), encoding))
    except (OSError, UnicodeError) as error:
        raise RowError(f"unreadable file: {error}") from error


class Folder(Table):
    """`names` are relative to `root`. A picture's id is its name, and a prompt file's is its stem."""

    def __init__(self, root: Path, names: Sequence[str], sidecars: Sequence[str], encoding: str) -> None:
        self.name, self.root, self.encoding = root.name, root, encoding
        self._names, self._sidecars = names, set(sidecars)
        self.has_pictures = is_picture_name(names[0])

    def entries(self) -> Iterator[str]:
        return iter(self._names)

    def parse(self, entry: str) -> Record:
        texts = {os.path.splitext(name)[1].lower(): (self.root / name) for name in self._texts(entry)}
        openers = {suffix: partial(io.FileIO, path) for suffix, path in texts.items()}
        if is_picture_name(entry):
            key, pictures = entry, [FilePicture(str(self.root / entry))]
        else:
            key, pictures = os.path.splitext(entry)[0], []
        record = sample_record(key, entry, self.root, pictures, openers, self.encoding)
        record.file = entry
        return record

    def digest(self) -> str:
        def parts() -> Iterator[str]:
            for name in self._names:
                yield name
                for text in self._texts(name):
                    with unreadable_as_settings_error(self.root / text):
                        yield digest_files([self.root / text])

        return digest_of(parts())

    def _texts(self, name: str) -> list[str]:
        if not is_picture_name(name):
            return [name]
        stem = os.path.splitext(name)[0]
        return [stem + suffix for suffix in SIDECARS if stem + suffix in self._sidecars]


@dataclass
class TarMember(Picture):
    name: str
    shard: Path
    offset: int
    size: int

    def open(self) -> IO[bytes]:
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return io.BytesIO(file.read(min(self.size, MAX_IMAGE_BYTES)))


class Shard(FileTable):
    """Neighbours in a tar whose names agree up to the first dot are one row. Only headers are read."""

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self.encoding = encoding

    def entries(self) -> Iterator[tuple[str, list[TarMember]]]:
        return ((key, list(members)) for key, members in groupby(self._members(), _sample_key))

    def parse(self, entry: tuple[str, list[TarMember]]) -> Record:
        key, members = entry
        pictures = [member for member in members if is_picture_name(member.name)]
        texts = {os.path.splitext(member.name)[1].lower(): member.open for member in members}
        return sample_record(key, f"{self.name} sample {key}", self.folder, pictures, texts, self.encoding)

    def _members(self) -> Iterator[TarMember]:
        with unreadable_as_settings_error(self.path), tarfile.open(self.path, "r:") as tar:
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                if info.isfile() and not os.path.basename(info.name).startswith("."):
                    yield TarMember(info.name.removeprefix("./"), self.path, info.offset_data, info.size)


def _sample_key(member: TarMember) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]
