"""The Source over any table."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from jobs.reader.builder import RowBuilder
from jobs.reader.columns import match_column, named_columns
from jobs.reader.digest import digest_of
from jobs.reader.formats.locate import open_table
from jobs.reader.formats.samples import Folder
from jobs.reader.formats.table import Chain, Record, SinglePrompt, Table
from jobs.reader.rows import FileIndex, InputChanged, InputFile, Row
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError

SAMPLE_ROWS = 1000
SAMPLE_CHARS = 4_000_000


class TableSource:
    samples = 1
    passed_over = ()
    revision = None

    def __init__(self, data: DataSettings, prompt: str | None, takes_images: bool, draws: bool) -> None:
        self._arguments = data, prompt, takes_images, draws
        if data.path is None:
            table, prompt = SinglePrompt(str(prompt)), None
        else:
            table = open_table(data, prompt is not None, takes_images)
        sample = _sample(table)
        columns = _columns(table, sample, named_columns(data))
        self._builder = RowBuilder(table.name, sample, data, prompt, takes_images, draws, columns)
        self.columns, self.names_pictures = {**self._builder.columns, **table.notes}, takes_images
        if isinstance(table, Chain):
            self._tables = {path.name: table._open(path) for path in table.paths}
        else:
            self._tables = {"." if isinstance(table, Folder) else table.name: table}
        self.files = [InputFile(name, _stamp(table)) for name, table in self._tables.items()]

    def __reduce__(self) -> Any:
        return TableSource, self._arguments

    def index(self, file: InputFile, previous: FileIndex | None) -> FileIndex:
        table = self._tables[file.name]
        if previous and isinstance(table, Folder):
            old = previous.details["names"]
            table._names = [name for name in old if name in table._names] + sorted({*table._names} - {*old})
        sources = [record.source for record in table.records()]
        details = {"hashes": [digest_of([source])[:8] for source in sources], "names": None}
        if isinstance(table, Folder):
            details["names"] = list(table._names)
        return FileIndex(file.name, file.stamp, len(sources), sum(map(len, sources)), table.digest(), details)

    def read(self, index: FileIndex, rows: range, first: int) -> Iterator[Row]:
        table = self._tables[index.name]
        if isinstance(table, Folder):
            table._names = index.details["names"]
        records = [table.parse(entry) for entry in islice(table.entries(), rows.start, rows.stop)]
        hashes = [digest_of([record.source])[:8] for record in records]
        if hashes != index.details["hashes"][rows.start : rows.stop]:
            raise InputChanged(f"{index.name} has changed since the job began.")
        for number, record in enumerate(records, first):
            record.file = record.file or (index.name if table.paths else None)
            yield self._builder.build(number, record)


def _stamp(table: Table) -> str:
    stats = [f"{path} {os.stat(path).st_size} {os.stat(path).st_ctime_ns}" for path in table.paths]
    return digest_of(stats) if stats else table.digest()


def _sample(table: Table) -> list[Record]:
    """The first well-formed records, from which columns are chosen."""
    sample, first, size = [], None, 0
    for record in islice(table.records(), SAMPLE_ROWS):
        first = first or record
        if record.error is None:
            sample.append(record)
        size += len(record.source)
        if sample and (table.header is not None or size > SAMPLE_CHARS):
            break
    if first is None:
        raise SettingsError(f"{table.name} has no rows.")
    if not sample and table.header is None:
        raise SettingsError(f"{table.name} starts with no readable row. {first.place}: {first.error}")
    return sample or [first]


def _columns(table: Table, sample: list[Record], named: list[str]) -> list[str]:
    if table.header is not None:
        return list(table.header)
    columns = list(dict.fromkeys(key for record in sample for key in record.fields))
    # A key that the user named may first appear far down the file.
    unseen = {name for name in named if not (match_column(name, columns) or name.split(".")[0] in columns)}
    for record in table.records() if unseen else ():
        columns += unseen & record.fields.keys()
        unseen -= record.fields.keys()
        if not unseen:
            break
    return columns
