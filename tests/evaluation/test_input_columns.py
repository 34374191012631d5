import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.evaluation.input_columns import MAX_COLUMNS, InputColumns, python_values, with_input_columns


def batch_of(*rows):
    sources = [row if isinstance(row, str) else json.dumps(row) for row in rows]
    return pa.record_batch({"id": ["7"] * len(rows), "prompt": ["p"] * len(rows), "source": sources})


def table_of(rows, taken=("id", "prompt", "source")):
    """A batch for each row, so that no type is seen twice, and through a Parquet file."""
    batches, found = list(map(batch_of, rows)), InputColumns()
    for batch in batches:
        found.add(batch)
    fields = found.fields(taken)
    pq.write_table(
        pa.Table.from_batches(with_input_columns(b, fields) for b in batches), file := io.BytesIO()
    )
    return pq.ParquetFile(file).read(use_threads=False).drop_columns(["id", "prompt", "source"])


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([None, 2**62 + 1], pa.int64()),
        ([1, 2**64 - 1], pa.json_()),
        ([1, 0.5], pa.float64()),
        (["007", "2024-01-01", "😀 \\ud83d"], pa.string()),
        ([None, None], pa.string()),
        ([[], [True]], pa.list_(pa.bool_())),
        ([{"a": 1, "b": None}, {"a": None, "b": "x"}], pa.struct({"a": pa.int64(), "b": pa.string()})),
        ([5, "5", None, "", 0], pa.json_()),
        ([0.5, True], pa.json_()),
        ([0.5, 2**53 + 1], pa.json_()),
        ([["ab"], "ab"], pa.json_()),
        ([{}], pa.json_()),
        ([{str(number): 1} for number in range(101)], pa.json_()),
        ([nested(99)], pa.json_()),
        ([{"a\0": 1}], pa.json_()),
        ([None, "a", 1], pa.json_()),
        ([[], ["a"], [1]], pa.json_()),
        ([1, 1.0], pa.float64()),
    ],
)
def test_a_column_has_the_type_that_holds_all_its_values(values, kind):
    column = table_of([{"c": value} for value in values])["c"]
    assert column.type == kind and python_values(column) == values


def test_what_no_table_can_hold_becomes_null_or_text():
    rows = [{"a": float("nan"), "b": 10**30, "\ud83d": "x\udc00"}, {"a": "text"}]
    assert table_of(rows).to_pydict() == {
        "a": [None, "text"],
        "b": [str(10**30), None],
        "\\ud83d": ["x\\udc00", None],
    }


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999", "1.5E+999"])
def test_a_number_that_is_not_finite_is_null_in_a_column_of_floats(number):
    assert table_of([{"a": 0.5}, f'{{"a": {number}}}'])["a"].to_pylist() == [0.5, None]


def test_half_a_character_is_text_in_a_column_of_texts():
    assert table_of([{"a": "x"}, {"a": "\udc00"}])["a"].to_pylist() == ["x", "\\udc00"]


def test_a_taken_name_gets_a_prefix_unless_it_only_repeats_ours():
    row = {"id": 7, "prompt": "p", "source": "web", "input.source": "theirs"}
    assert table_of([row]).to_pylist() == [
        {"input.id": 7, "input.input.source": "web", "input.source": "theirs"}
    ]
    assert table_of([{"prompt": "p"}, {"prompt": "q"}]).to_pydict() == {"input.prompt": ["p", "q"]}
    assert table_of([{"Prompt": "p", "Tag": 1}]).column_names == ["input.Prompt", "Tag"]
    assert table_of([{"prompt": "p", "a\0": 1}, {"prompt": None}]).column_names == ["a\\0"]


def test_keys_that_are_data_do_not_make_a_column_each():
    (found := InputColumns()).add(batch_of(*({f"k{number}": 1} for number in range(MAX_COLUMNS + 1))))
    assert len(found.fields(())) == MAX_COLUMNS and found.has_too_many


def comparable(value):
    """An absent key and a null are the same in a table, but true and 1 are not."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if item is not None}
    return list(map(comparable, value)) if isinstance(value, list) else (value, isinstance(value, bool))


SCALARS = st.sampled_from([None, True, False, 0, 1, -1, 2**53 + 1, 2**63, 0.1, "", "1", "猫"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=3))
def test_any_values_come_back(values):
    assert comparable(python_values(table_of([{"c": value} for value in values])["c"])) == comparable(values)
