"""The input's own columns, taken out of each record's `source` and given types that fit every row."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from jobs.reader.formats.table import to_json

# Rows whose keys are data would otherwise get a column each, and the table would grow as their square.
MAX_COLUMNS = 1000
MAX_FIELDS = 100  # Of one column's objects, at all depths.
_MAX_DEPTH = 16  # Arrow and Parquet refuse deep types.
_OFTEN_REPEATED = ("id", "prompt")
_SCALARS = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


class InputColumns:
    """Learns the columns from all the batches that are added, so that a late one is typed like any other."""

    def __init__(self) -> None:
        self._shapes: dict[str, _Shape] = defaultdict(_Shape)
        self._repeated = set(_OFTEN_REPEATED)  # Those that only say what the record's own column says.
        self.has_too_many = False

    def add(self, batch: pa.RecordBatch) -> None:
        """It must have `id`, `prompt` and `source`."""
        rows = _parse(batch["source"])
        for key in dict.fromkeys(chain.from_iterable(rows)):
            if key in self._shapes or len(self._shapes) < MAX_COLUMNS:
                self._shapes[key].add([row[key] for row in rows if key in row])
            else:
                self.has_too_many = True
        for key in self._repeated & self._shapes.keys():
            if any(
                row.get(key, ours) != ours for row, ours in zip(rows, batch[key].to_pylist(), strict=True)
            ):
                self._repeated.remove(key)

    def fields(self, taken: Collection[str]) -> dict[str, pa.Field]:
        """By the input's own name. One whose name is taken becomes `input.NAME`."""
        taken = {name.lower() for name in taken}  # SQL engines, and our own reader, ignore letter case.
        fields, used = {}, {*taken, *(key.lower() for key in self._shapes)}
        for key, shape in self._shapes.items():
            name = key
            if key in self._repeated:
                continue
            if key.lower() in taken:
                while name.lower() in used:
                    name = f"input.{name}"
                used.add(name.lower())
            fields[key] = pa.field(name, pa.json_() if (kind := shape.arrow_type()) is None else kind)
        return fields


def with_input_columns(batch: pa.RecordBatch, fields: dict[str, pa.Field]) -> pa.RecordBatch:
    rows = _parse(batch["source"]) if fields else []
    arrays = [_array([row.get(key) for row in rows], field.type) for key, field in fields.items()]
    schema = pa.schema([*batch.schema, *fields.values()], batch.schema.metadata)
    return pa.record_batch([*batch.columns, *arrays], schema)


def python_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """With JSON text parsed."""
    values: list[Any] = column.to_pylist()
    return [value and json.loads(value) for value in values] if column.type == pa.json_() else values


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.json_():
        values = [None if value is None else to_json(value) for value in values]
    return pa.array(values, kind)


def _parse(sources: pa.Array) -> list[dict[str, Any]]:
    """What no table can hold is mended: NaN is null, and a huge integer or half a character is text."""
    text = f"[{','.join(sources.to_pylist())}]"
    if "\\ud" in text or "\\uD" in text:
        text = _LONE_SURROGATE.sub(lambda match: match[1] or f"\\{match[0]}", text)
    rows: list[dict[str, Any]] = json.loads(text, parse_constant=lambda _: None, parse_int=_integer)
    return rows


def _integer(digits: str) -> int | str:
    return number if len(digits) <= 20 and -(2**63) <= (number := int(digits)) < 2**64 else digits


class _Shape:
    """What the values at one place in the rows have been. Arrow's own inference makes `true` into 1.0."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._types: set[type] = set()
        self._low = self._high = 0  # Of its integers.
        self._items: _Shape | None = None
        self._fields: dict[str, _Shape] = {}
        self._is_too_large = depth > _MAX_DEPTH

    def add(self, values: Sequence[Any]) -> None:
        types = set(map(type, values)) - {type(None)}
        self._types |= types
        if self._is_too_large:
            return
        if int in types:
            integers = [self._low, self._high, *_of_type(int, values)]
            self._low, self._high = min(integers), max(integers)
        if list in types:
            self._items = self._items or _Shape(self._depth + 1)
            self._items.add(list(chain.from_iterable(_of_type(list, values))))
        if dict in types:
            by_key = defaultdict(list)
            for key, value in chain.from_iterable(map(dict.items, _of_type(dict, values))):
                by_key[key].append(value)
            for key, some in by_key.items():
                self._fields.setdefault(key, _Shape(self._depth + 1)).add(some)
            if self._count_fields() > MAX_FIELDS:
                self._is_too_large, self._fields = True, {}

    def arrow_type(self) -> pa.DataType | None:
        """None if no type holds every value exactly."""
        if self._is_too_large:
            return None
        if self._types == {int, float}:
            return pa.float64() if max(-self._low, self._high) <= 2**53 else None
        if self._types == {int}:
            return pa.int64() if self._high < 2**63 else None  # Most loaders of `datasets` fail on uint64.
        if self._types == {list} and self._items:
            items = self._items.arrow_type()
            return None if items is None else pa.list_(items)
        if self._types == {dict}:
            fields = {key: shape.arrow_type() for key, shape in self._fields.items()}
            return pa.struct(fields) if fields and None not in fields.values() else None
        return _SCALARS.get(next(iter(self._types), str)) if len(self._types) <= 1 else None

    def _count_fields(self) -> int:
        below = [*self._fields.values(), *filter(None, [self._items])]
        return len(self._fields) + sum(shape._count_fields() for shape in below)


def _of_type(kind: type, values: Iterable[Any]) -> Iterator[Any]:
    return (value for value in values if type(value) is kind)
