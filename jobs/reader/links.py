"""Rows that are chosen by, or take their picture from, something outside them. Each needs a second pass."""

import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from jobs.reader.cells import cell_text
from jobs.reader.cursor import Cursor
from jobs.reader.formats.table import Record

SHARED_BY = "index"  # In VLMEvalKit's tables, an image cell may hold this column's value in another row.


def spans_naming(pictures: Collection[str], records: Iterable[Record]) -> list[list[int]]:
    """The runs of a metadata file's rows whose `file_name` is one of these, each as its start and stop."""
    spans: list[list[int]] = []
    for row, record in enumerate(records):
        cells = [value for name, value in record.fields.items() if name.endswith(("file_name", "file_names"))]
        names = [name for value in cells or record.fields.values() for name in _listed(value)]
        if record.error or any(posixpath.normpath(name) in pictures for name in names):
            if spans and spans[-1][1] == row:
                spans[-1][1] += 1
            else:
                spans.append([row, row + 1])
    return spans


def _listed(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def spans_of(rows: range, spans: list[list[int]]) -> Iterator[range]:
    """Where in the file these of the chosen rows are."""
    passed = 0
    for start, stop in spans:
        if passed >= rows.stop:
            return
        if wanted := range(start, stop)[max(rows.start - passed, 0) : rows.stop - passed]:
            yield wanted
        passed += stop - start


def shared_pictures(records: Iterable[Record], column: str) -> dict[str, int]:
    """The row that holds the picture, for each index that an image cell names."""
    owners: dict[str, int] = {}
    named = set()
    for row, record in enumerate(records):
        if (value := _reference(record, column)) is not None:
            named.add(value)
        elif index := cell_text(record, SHARED_BY):
            owners.setdefault(index, row)
    return {index: owners[index] for index in sorted(named & owners.keys())}


def with_shared_picture(record: Record, column: str, shared: dict[str, int], owners: Cursor) -> Record:
    if (row := shared.get(_reference(record, column) or "")) is None:
        return record
    return replace(record, fields={**record.fields, column: owners.record(row).fields.get(column)})


def _reference(record: Record, column: str) -> str | None:
    value = record.fields.get(column)
    return value if isinstance(value, str) and value.isdecimal() else None
