"""The input's own columns, taken out of each record's `source` and given types that fit every row."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from jobs.reader.formats.table import to_json

# Rows whose keys are data would otherwise get a column each, and the table would grow as their square.
MAX_COLUMNS = 1000
MAX_FIELDS = 100  # Of one column's objects, at all depths.
_MAX_DEPTH = 16  # Arrow and Parquet refuse deep types.
_OFTEN_REPEATED = ("id", "prompt")
_SCALARS = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)
# What Arrow would round or keep as it is: a long integer, or a number that is not finite.
_ODD_NUMBER = r"[:,\[]\s*-?(\d{16}|[\d.]+[eE]\+?\d{3}|NaN|Infinity)"


class InputColumns:
    """Learns the columns from all the batches that are added, so that a late one is typed like any other."""

    def __init__(self) -> None:
        self._shapes: dict[str, _Shape] = defaultdict(_Shape)
        self._repeated = set(_OFTEN_REPEATED)  # Those that only say what the record's own column says.
        self.has_too_many = False

    def add(self, batch: pa.RecordBatch) -> None:
        """It must have `id`, `prompt` and `source`."""
        # Most batches fit what is known, and teach nothing.
        typed = _read_as(self._types(of_nulls=pa.null()), batch["source"], others="error")
        rows = _parse(batch["source"]) if typed is None else []
        self._learn(rows)
        for key in self._repeated & self._shapes.keys():
            theirs = [row.get(key) for row in rows] if typed is None else typed[key].to_pylist()
            cells = zip(theirs, batch[key].to_pylist(), strict=True)
            if any(cell not in (ours, None) for cell, ours in cells):
                self._repeated.remove(key)

    def fields(self, taken: Collection[str]) -> dict[str, pa.Field]:
        """By the input's own name. One whose name is taken becomes `input.NAME`."""
        taken = {name.lower() for name in taken}  # SQL engines, and our own reader, ignore letter case.
        fields, used = {}, {*taken, *(key.lower() for key in self._shapes)}
        for key, kind in self._types(of_nulls=pa.string()).items():
            if key in self._repeated:
                continue
            name = key.replace("\0", "\\0")  # Arrow hands names on as C strings.
            if key.lower() in taken or name != key:
                while name.lower() in used:
                    name = f"input.{name}"
                used.add(name.lower())
            fields[key] = pa.field(name, kind)
        return fields

    def _types(self, of_nulls: pa.DataType) -> dict[str, pa.DataType]:
        types = {key: shape.arrow_type(of_nulls) for key, shape in self._shapes.items()}
        return {key: pa.json_() if kind is None else kind for key, kind in types.items()}

    def _learn(self, rows: Sequence[dict[str, Any]]) -> None:
        for key in dict.fromkeys(chain.from_iterable(rows)):
            if key in self._shapes or len(self._shapes) < MAX_COLUMNS:
                self._shapes[key].add([row[key] for row in rows if key in row])
            else:
                self.has_too_many = True


def with_input_columns(batch: pa.RecordBatch, fields: dict[str, pa.Field]) -> pa.RecordBatch:
    if not fields:
        return batch
    types = {key: field.type for key, field in fields.items()}
    if (typed := _read_as(types, batch["source"], others="ignore")) is not None:
        arrays = [column.combine_chunks() for column in typed.columns]
    else:
        rows = _parse(batch["source"])
        arrays = [_array([row.get(key) for row in rows], kind) for key, kind in types.items()]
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


def _read_as(types: dict[str, pa.DataType], sources: pa.Array, others: str) -> pa.Table | None:
    """Several times quicker than `_parse`. None unless the rows fit. `others` says what another key does."""
    if pa.json_() in types.values() or pc.any(pc.match_substring_regex(sources, _ODD_NUMBER)).as_py():
        return None
    text = "\n".join(sources.to_pylist()).encode()
    reading = arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    parsing = arrow_json.ParseOptions(pa.schema(types), unexpected_field_behavior=others)
    try:
        table = arrow_json.read_json(pa.BufferReader(text), reading, parsing)
        table.validate(full=True)  # For half a character.
    except pa.ArrowInvalid:
        return None
    return table


def _parse(sources: pa.Array) -> list[dict[str, Any]]:
    """To fit a table, NaN and infinity become null, and a huge integer or half a character text."""
    text = f"[{','.join(sources.to_pylist())}]"
    if "\\ud" in text or "\\uD" in text:
        text = _LONE_SURROGATE.sub(lambda match: match[1] or f"\\{match[0]}", text)
    rows: list[dict[str, Any]] = json.loads(
        text, parse_constant=_finite, parse_float=_finite, parse_int=_integer
    )
    return rows


def _finite(digits: str) -> float | None:
    return number if math.isfinite(number := float(digits)) else None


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

    def arrow_type(self, of_nulls: pa.DataType) -> pa.DataType | None:
        """None if no type holds every value exactly."""
        if self._is_too_large:
            return None
        if not self._types:
            return of_nulls
        if self._types == {int, float}:
            return pa.float64() if max(-self._low, self._high) <= 2**53 else None
        if self._types == {int}:
            return pa.int64() if self._high < 2**63 else None  # Most loaders of `datasets` fail on uint64.
        if self._types == {list} and self._items:
            items = self._items.arrow_type(of_nulls)
            return None if items is None else pa.list_(items)
        if self._types == {dict}:
            fields = {key: shape.arrow_type(of_nulls) for key, shape in self._fields.items()}
            is_typed = fields and None not in fields.values() and "\0" not in "".join(fields)
            return pa.struct(fields) if is_typed else None
        return _SCALARS.get(next(iter(self._types))) if len(self._types) == 1 else None

    def _count_fields(self) -> int:
        below = [*self._fields.values(), *filter(None, [self._items])]
        return len(self._fields) + sum(shape._count_fields() for shape in below)


def _of_type(kind: type, values: Iterable[Any]) -> Iterator[Any]:
    return (value for value in values if type(value) is kind)
