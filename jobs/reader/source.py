"""The Source over any files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from jobs.reader import links
from jobs.reader.builder import RowBuilder
from jobs.reader.cells import cell
from jobs.reader.chat_fields import ChatRules
from jobs.reader.columns import listed, match_column, named_columns
from jobs.reader.cursor import Cursor
from jobs.reader.digest import digest_of
from jobs.reader.files import File
from jobs.reader.formats.choose import choose_format, table_class
from jobs.reader.formats.listing import Listing
from jobs.reader.formats.table import (
    Details,
    NoRows,
    Options,
    Record,
    Table,
    Watch,
    unreadable_as_settings_error,
)
from jobs.reader.formats.tar import TarPicture
from jobs.reader.hashing import pictures_of
from jobs.reader.images import FilePicture, is_picture_name, is_picture_or_pdf
from jobs.reader.locate import Located
from jobs.reader.rows import FileIndex, InputFile, Row
from jobs.reader.settings import DataSettings
from jobs.reader.unused import UnusedInput, UnusedMask
from pipelines.contract import RICH_INPUTS
from prompt_utils.errors import SettingsError

SAMPLE_ROWS = 1000
SAMPLE_CHARS = 4_000_000
SAMPLE_FILES = 100  # Of rows that each cost a request to read.
_PICTURE_CHARS = 100_000  # What a row counts as if it may hold a picture, which its source does not show.


class FileSource:
    samples = 1
    columns: Mapping[str, str]
    passed_over: Sequence[str]

    def __init__(
        self,
        found: Located,
        data: DataSettings,
        prompt: str | None,
        takes_images: bool,
        draws: bool,
        chat: ChatRules,
    ) -> None:
        self.located, self.files, self.revision = found, found.files, found.revision
        reads_pictures = takes_images or bool(data.condition_columns)
        self._options = Options(found.data, reads_pictures, is_hub_dataset=found.repository is not None)
        self._cursors: dict[str, tuple[FileIndex, Cursor]] = {}
        table, sample = self._sample()
        if table.header is None:
            sample += _rows_with_named_keys(table, sample, named_columns(data))
        is_chosen_for_user = prompt is None and data.prompt_column is None and data.template is None
        takes_whole_rows = is_chosen_for_user and not draws
        self._builder = builder = RowBuilder(
            table.name,
            sample,
            data,
            prompt,
            takes_images,
            draws,
            header=table.header,
            is_sheet=table.is_sheet,
            allowed=found.allowed,
            chat=chat if takes_whole_rows else None,
        )
        self._header = table.header or ()
        self.columns = builder.columns | dict(table.notes)
        self.columns |= {"files": str(len(self.files))} if len(self.files) > 1 else {}
        self._watch: Watch | None = None
        if takes_whole_rows:
            self._watch = UnusedInput(builder.roles, chat)
        elif takes_images and draws and data.mask_column is None:
            self._watch = UnusedMask(builder.roles)
        if self._watch:
            for record in sample:
                self._watch.check(record)
        self.names_pictures, self.passed_over = reads_pictures, found.selection.passed_over
        if reads_pictures:
            self._find_pictures(table, sample, takes_images)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cursors": {}}

    def index(self, file: InputFile, previous: FileIndex | None) -> FileIndex:
        with unreadable_as_settings_error(file.name, OSError):
            try:
                kind, table = self._open(file.name, replace(self._options, watch=self._watch))
            except NoRows:
                return FileIndex(file.name, file.stamp, 0, 0, digest_of([]), {"counts": []})
            self._require_same_columns(table)
            size, digest, details = table.scan(previous.details if previous else None)
            details |= {"format": kind, "layout": table.layout}
            details |= self._second_pass(table, details)
        spans = details.get("spans")
        rows = sum(details["counts"] if spans is None else (stop - start for start, stop in spans))
        return FileIndex(file.name, file.stamp, rows, size, digest_of([digest, str(spans)]), details)

    def read(self, index: FileIndex, rows: range, first: int) -> Iterator[Row]:
        if not (rows := range(rows.start, min(rows.stop, index.rows))):
            return
        details, build = index.details, self._builder.build
        spans = links.spans_of(rows, details["spans"]) if "spans" in details else [rows]
        records = chain.from_iterable(map(self._cursor(index, "rows").records, spans))
        for number, record in enumerate(records, first):
            if shared := details.get("shared"):
                column, owners = self._builder.roles.images[0], self._cursor(index, "pictures")
                record = links.with_shared_picture(record, column, shared, owners)
            record.file = record.file or index.name
            yield build(number, record)

    def _open(self, name: str, options: Options, details: Details | None = None) -> tuple[str, Table]:
        file = File(self.located.root, name)
        if names := self.located.selection.listing:
            return "files", Listing(file, options, names)
        kind = details["format"] if details else choose_format(file, options.data)
        table = table_class(kind)(file, options, details["layout"] if details else None)
        table.folder = self.located.repository or table.folder
        return kind, table

    def _cursor(self, index: FileIndex, purpose: str) -> Cursor:
        known, cursor = self._cursors.get(purpose, (None, None))
        if cursor is None or (known is not index and known != index):
            cursor = Cursor(self._open(index.name, self._options, index.details)[1], index.details)
            self._cursors[purpose] = index, cursor
        return cursor

    def _sample(self) -> tuple[Table, list[Record]]:
        """The first file that has rows, and its first well-formed ones, from which columns are chosen."""
        for file in self.files:
            with suppress(NoRows):
                kind, table = self._open(file.name, self._options)
                is_costly = kind in ("files", "webdataset") and not self.located.root.local_path
                if sample := _first_records(table, SAMPLE_FILES if is_costly else SAMPLE_ROWS):
                    return table, sample
                table.scan(None)  # Its only lines may be in doubt.
        raise SettingsError(
            f"{self.files[0].name if len(self.files) == 1 else self.located.root} has no rows."
        )

    def _find_pictures(self, table: Table, sample: list[Record], takes_images: bool) -> None:
        names = table.header or list(dict.fromkeys(key for record in sample for key in record.fields))
        rows = [self._builder.build(0, record) for record in sample]
        pictures = [picture for row in rows for picture in pictures_of(row, 0)]
        if takes_images and not self._builder.roles.images and not set(names) & set(RICH_INPUTS):
            if not any(row.images for row in rows):
                raise SettingsError(
                    f"This modality needs pictures, and {table.name} has no image column. "
                    f"Name one with data.image_column. Its columns are: {listed(names)}."
                )
            where = "(name)" if is_picture_name(sample[0].key or "") else "(in the messages)"
            self.columns = {**self.columns, "image": where}
        if any(isinstance(picture, FilePicture) for picture in pictures) and not isinstance(table, Listing):
            self.passed_over = [name for name in self.passed_over if not is_picture_or_pdf(name)]
        data, are_packed = self._options.data, {type(picture) for picture in pictures} == {TarPicture}
        is_pinned = self.revision is not None and not (data.image_root or data.fetch_urls)
        self.names_pictures = not (are_packed or is_pinned)

    def _require_same_columns(self, table: Table) -> None:
        """A later file must have the prompt's columns, and spell any other with a role as the first does."""
        roles, header = self._builder.roles, table.header or self._header
        needed = self._builder.prompt_columns + [name for name in roles.claimed if match_column(name, header)]
        if lacking := [name for name in needed if name in self._header and name not in header]:
            raise SettingsError(
                f"{table.name} lacks the column {lacking[0]!r}, which the first file has. Rename it, "
                f"or run that file by itself. Its columns are: {listed(header)}."
            )

    def _second_pass(self, table: Table, details: Details) -> Details:
        """Only a file whose header calls for it has its rows parsed."""

        def records() -> Iterator[Record]:
            cursor = Cursor(table, details)
            return cursor.records(range(cursor.rows))

        found: Details = {}
        header, images = table.header or (), self._builder.roles.images
        if self._watch and self._watch.is_among(header):
            for record in records():
                self._watch.check(record)
        if (pictures := self.located.selection.split_pictures) is not None:
            found["spans"] = links.spans_naming(pictures, records())
        if table.is_sheet and links.SHARED_BY in header and len(images) == 1:
            found["shared"] = links.shared_pictures(records(), images[0])
        return found


def _first_records(table: Table, count: int) -> list[Record]:
    sample, first, size = [], None, 0
    hidden = _PICTURE_CHARS if table.options.takes_images and table.header else 0
    for record in islice(table.head(), count):
        first = first or record
        if record.error is None:
            sample.append(record)
        size += len(record.source) + hidden
        if sample and size > SAMPLE_CHARS:
            break
    if first and not sample and table.header is None:
        raise SettingsError(f"{table.name} starts with no readable row. {first.place}: {first.error}")
    return sample or ([first] if first else [])


def _rows_with_named_keys(table: Table, sample: list[Record], named: list[str]) -> Iterator[Record]:
    """A key that the user named may first appear far down the file."""
    keys = list(dict.fromkeys(key for record in sample for key in record.fields))
    for name in named:
        top = name.split(".")[0]
        if not (match_column(name, keys) or top in keys):
            having = (record for record in table.head() if cell(record.fields, name) is not None)
            for record in islice(having, 1):
                yield replace(record, fields={k: v for k, v in record.fields.items() if k in (name, top)})
