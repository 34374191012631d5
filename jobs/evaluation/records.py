"""Stored records, in the shapes that scorers, exports and people want them."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa
from PIL import Image

from jobs.evaluation.inputs import Inputs, by_purpose
from jobs.store import SCHEMA, Run
from prompt_utils.errors import RowError

Record = dict[str, Any]

PUBLIC_COLUMNS = [name for name in SCHEMA.names if name not in ("failed_in", "input_hash", "input_stamp")]
ROW_COLUMNS = [name for name in SCHEMA.names if name != "failed_in"]  # What `as_row` needs.
_MOSTLY_NULL = ("token_logprobs", "tool_calls", "metrics")  # A null here hides no column of the input.
LIGHT_COLUMNS = [name for name in PUBLIC_COLUMNS if name != "image"]


def open_image(record: Record) -> Image.Image:
    return Image.open(io.BytesIO(record["image"]["bytes"]))


def image_suffix(run: Run) -> str:
    return str(run.manifest.settings["output.image_format"]).replace("jpeg", "jpg")


def records_in(batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
    return chain.from_iterable(batch.to_pylist() for batch in batches)


def by_row(records: Iterable[Record]) -> Iterator[list[Record]]:
    return (list(samples) for _, samples in groupby(records, itemgetter("row")))


def every_row(run: Run, columns: Sequence[str]) -> Iterator[tuple[int, list[Record]]]:
    """Each wanted row with its records so far, which may be none."""
    upcoming = 0
    for samples in by_row(run.records(columns)):
        index = samples[0]["row"]
        yield from ((skipped, []) for skipped in range(upcoming, index))
        yield index, samples
        upcoming = index + 1
    yield from ((skipped, []) for skipped in range(upcoming, run.manifest.rows))


def as_row(record: Record, inputs: Inputs) -> dict[str, Any]:
    """The input's columns under the result's, with pictures decoded and `source` parsed."""
    source = json.loads(record["source"])
    row = {**source, **record, "source": source, "image": record["image"] and open_image(record)}
    row |= {name: source[name] for name in _MOSTLY_NULL if name in source and row[name] is None}
    del row["input_hash"], row["input_stamp"]
    if refs := inputs.images(record):
        with suppress(RowError):
            row |= by_purpose(inputs.run, [ref.load() for ref in refs])
    return row
