"""The columns of every result file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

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
    },
    # This is what makes `datasets` show the column as pictures.
    metadata={"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})},
)


class Record(NamedTuple):
    """One row of SCHEMA."""

    id: str
    row: int
    sample: int
    seed: int
    prompt: str
    think: str | None
    recaption: str | None
    text: str | None
    image: dict[str, Any] | None
    width: int | None
    height: int | None
    finish_reason: str | None
    error: str | None
    warnings: Sequence[str]
    source: str
    reply: str | None
    prompt_tokens: int | None
    output_tokens: int | None
    probabilities: Sequence[float] | None
    failed_in: str | None  # The attempt that recorded `error`, which will not retry it.


def to_batch(records: Sequence[Record]) -> pa.RecordBatch:
    return pa.record_batch(list(zip(*records, strict=True)), schema=SCHEMA)


def schema_of(columns: Iterable[str]) -> pa.Schema:
    return pa.schema(map(SCHEMA.field, columns), SCHEMA.metadata)


def keys_of(table: pa.Table | pa.RecordBatch) -> Iterator[tuple[int, int]]:
    return zip(table["row"].to_pylist(), table["sample"].to_pylist(), strict=True)


def cause_of(message: str) -> str:
    """Errors and warnings read `cause: detail`, and are counted by cause."""
    return message.partition(":")[0][:80]
