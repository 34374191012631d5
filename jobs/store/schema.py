"""The columns of every result file."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa

_TOKEN = {"token": pa.string(), "id": pa.int32(), "logprob": pa.float32()}

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "row": pa.int64(),
        "sample": pa.int64(),
        "seed": pa.int64(),
        "prompt": pa.string(),
        "think": pa.string(),
        "recaption": pa.string(),
        "text": pa.string(),
        "image": pa.struct({"bytes": pa.binary(), "path": pa.string()}),
        "width": pa.int32(),
        "height": pa.int32(),
        "finish_reason": pa.string(),
        "error": pa.string(),
        "warnings": pa.list_(pa.string()),
        "source": pa.string(),
        "reply": pa.string(),
        "prompt_tokens": pa.int32(),
        "output_tokens": pa.int32(),
        "probabilities": pa.list_(pa.float64()),
        "failed_in": pa.string(),
        "token_logprobs": pa.list_(pa.struct(_TOKEN | {"top": pa.list_(pa.struct(_TOKEN))})),
        "tool_calls": pa.string(),
        "metrics": pa.list_(pa.struct({"name": pa.string(), "value": pa.float64()})),
        "input_file": pa.string(),
        "input_page": pa.int32(),
        "input_hash": pa.string(),
        "input_stamp": pa.string(),
        "code_hash": pa.string(),
        "device_name": pa.string(),
        "device_seconds": pa.float64(),
    },
    # This is what makes `datasets` show the column as pictures.
    metadata={"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})},
)
BLANK_IMAGE = "blank image"  # The warning on a picture of one colour. Tables count it.
UNSTORABLE = (pa.ArrowException, TypeError, ValueError, OverflowError)


def to_batch(columns: Mapping[str, Sequence[Any]]) -> pa.RecordBatch:
    """Columns that are not given are null. Raises one of UNSTORABLE for a value that does not fit."""
    length = len(columns["row"])
    arrays = [
        pa.array(columns[field.name], field.type) if field.name in columns else pa.nulls(length, field.type)
        for field in SCHEMA
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=SCHEMA)


def metrics_column(numbers: Sequence[Mapping[str, float]]) -> pa.Array:
    """Built from flat lists, which is several times quicker than from an object for each number."""
    kind = SCHEMA.field("metrics").type
    names = pa.array(list(chain.from_iterable(numbers)), pa.string())
    values = pa.array([value for each in numbers for value in each.values()], pa.float64())
    pairs = pa.StructArray.from_arrays([names, values], fields=list(kind.value_type))
    return pa.ListArray.from_arrays(pa.array([0, *accumulate(map(len, numbers))], pa.int32()), pairs, kind)


def schema_of(columns: Iterable[str]) -> pa.Schema:
    return pa.schema(map(SCHEMA.field, columns), SCHEMA.metadata)


def keys_of(table: pa.Table | pa.RecordBatch) -> Iterator[tuple[int, int]]:
    return zip(table["row"].to_pylist(), table["sample"].to_pylist(), strict=True)


def cause_of(message: str) -> str:
    """Errors and warnings read `cause: detail`, and are counted by cause."""
    return message.partition(":")[0][:80]
