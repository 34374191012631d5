"""A run's records, joined with its stored scores and with its input's own columns."""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from jobs.evaluation.input_columns import InputColumns, python_values, with_input_columns
from jobs.evaluation.inputs import Inputs
from jobs.evaluation.records import LIGHT_COLUMNS, PUBLIC_COLUMNS, ROW_COLUMNS, as_row
from jobs.evaluation.scoring.scorer import Metric
from jobs.evaluation.scoring.stored import read_marks, stored_metrics
from jobs.store import Run
from jobs.store.schema import keys_of, schema_of
from pipelines.contract import Key

if TYPE_CHECKING:
    import pandas

Scores = dict[str, dict[Key, float | None]]  # Of one block, by the metric's name.

# Names that an input's column never has in a table, whether or not this run fills them.
OWN_COLUMNS = (*PUBLIC_COLUMNS, "input_images", "mask_image", "control_image")


def current_metrics(run: Run) -> list[Metric]:
    """Those whose stored scores still hold."""
    return [metric for metric in stored_metrics(run) if not metric.is_outdated]


def score_field(name: str) -> pa.Field:
    return pa.field(f"score.{name}", pa.float64())


def scores_by_block(run: Run, metrics: Sequence[Metric]) -> Iterator[tuple[int, Scores]]:
    marks = {metric.name: read_marks(run, metric.identity) for metric in metrics}
    for block in run.grid.blocks:
        yield block, {name: {k: mark.score for k, mark in next(each).items()} for name, each in marks.items()}


def with_scores(batch: pa.RecordBatch, scores: Scores) -> pa.RecordBatch:
    for name, by_key in scores.items():
        column = pa.array(list(map(by_key.get, keys_of(batch))), pa.float64())
        batch = batch.append_column(score_field(name), column)
    return batch


def scored_rows(run: Run) -> Iterator[dict[str, Any]]:
    """As `as_row` gives them, each with its `scores`."""
    inputs = Inputs(run)
    for block, scores in scores_by_block(run, current_metrics(run)):
        for batch in run.block_batches(block, ROW_COLUMNS):
            for key, record in zip(keys_of(batch), batch.to_pylist(), strict=True):
                yield as_row(record, inputs) | {
                    "scores": {name: each.get(key) for name, each in scores.items()}
                }


def joined_tables(runs: Sequence[Run], columns: Sequence[str], taken: Collection[str] = ()) -> list[pa.Table]:
    """Each run in memory. An input's column has one name and type in all, and no name that is `taken`."""
    tables, found = [_scored_table(run, columns) for run in runs], InputColumns()
    for table in tables:
        for batch in table.to_batches():
            found.add(batch)
    fields = found.fields({*OWN_COLUMNS, *taken, *(name for table in tables for name in table.column_names)})
    return [
        pa.Table.from_batches(
            (with_input_columns(batch, fields) for batch in table.to_batches()),
            pa.schema([*table.schema, *fields.values()], table.schema.metadata),
        )
        for table in tables
    ]


def data_frames(runs: Sequence[Run], taken: Collection[str] = ()) -> list["pandas.DataFrame"]:
    """The `joined_tables` without their pictures."""
    import pandas

    frames = []
    for table in joined_tables(runs, LIGHT_COLUMNS, taken):
        others = {name: _series(table[name]) for name in table.column_names if name not in LIGHT_COLUMNS}
        frames.append(
            pandas.concat([table.select(LIGHT_COLUMNS).to_pandas(), pandas.DataFrame(others)], axis=1)
        )
    return frames


def _scored_table(run: Run, columns: Sequence[str]) -> pa.Table:
    metrics, schema = current_metrics(run), schema_of(columns)
    batches = (
        with_scores(batch, scores)
        for block, scores in scores_by_block(run, metrics)
        for batch in run.block_batches(block, columns)
    )
    fields = [*schema, *(score_field(metric.name) for metric in metrics)]
    return pa.Table.from_batches(batches, pa.schema(fields, schema.metadata))


def _series(column: pa.ChunkedArray) -> "pandas.Series":
    """Arrow's own conversion rounds the integers of a column that has a null, at any depth."""
    import pandas

    if column.type == pa.json_() or pa.types.is_nested(column.type):
        return pandas.Series(python_values(column), dtype=object)
    nullable = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
    series: pandas.Series = column.to_pandas(types_mapper=nullable.get if column.null_count else None)
    return series
