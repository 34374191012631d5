"""Layouts that trainers read as they are: conversations for fine-tuning, and preference pairs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from jobs.evaluation.export.conversations import (
    FLAW_COLUMNS,
    Conversations,
    is_plain,
    reply_flaw,
    request_flaw,
    writes_answers,
)
from jobs.evaluation.export.input_pictures import picture_fields, with_input_pictures
from jobs.evaluation.export.layout import PICTURE, Layout, Written
from jobs.evaluation.export.samples import Samples
from jobs.evaluation.export.shards import shards_of, write_table
from jobs.evaluation.inputs import draws, takes_images
from jobs.evaluation.records import Record, by_row, records_in
from jobs.evaluation.tables import score_field
from jobs.reader.formats.table import to_json
from jobs.reader.hashing import COMPARED_COLUMNS
from jobs.store import Run
from jobs.store.schema import schema_of
from prompt_utils.conversation import Conversation
from prompt_utils.errors import SettingsError

Example = dict[str, Any]
# The columns of a pair's prompt and two sides, and what fills them from the chosen and the rejected sample.
Sides = tuple[dict[str, pa.DataType], Callable[[Record, Record], Example | None]]

_TEXTS_AT_ONCE = 256
_PLAIN_TURN = pa.struct({"role": pa.string(), "content": pa.string()})
# diffusers' Diffusion-DPO script reads Pick-a-Pic's columns, and has no option for others.
_PICK_A_PIC_FIELDS = {
    "caption": pa.string(),
    "jpg_0": pa.binary(),
    "jpg_1": pa.binary(),
    "label_0": pa.float64(),
}
_PAIR_FIELDS = {
    **dict.fromkeys(("score_chosen", "score_rejected"), pa.float64()),
    "id": pa.string(),
    **dict.fromkeys(("row", "sample_chosen", "sample_rejected"), pa.int64()),
}


class _Chats:
    """The columns of a run's conversations. Turns are typed if all are plain, and JSON if not.

    A typed turn would have a null for each key that another turn has, and templates test whether keys exist.
    """

    def __init__(self, samples: Samples) -> None:
        self._samples, self._conversations = samples, Conversations(samples.run)
        self._takes_images = takes_images(samples.run)
        self._are_plain = not self._takes_images and _are_plain(samples.run)

    def fields(self, *names: str) -> dict[str, pa.DataType]:
        if self._are_plain:
            return dict.fromkeys(names, pa.list_(_PLAIN_TURN))
        fields = dict.fromkeys(names, pa.list_(pa.json_()))
        fields |= {"tools": pa.string(), "chat_template_kwargs": pa.json_()}
        return fields | ({"images": pa.list_(PICTURE)} if self._takes_images else {})

    def complete(self, records: Sequence[Record]) -> tuple[list[list[Any]], Example] | None:
        """For samples of one request: each one's turns, and the columns that they share. None if left out."""
        first = records[0]
        row, images = self._conversations.row(first), first.get("input_images", [])
        if row is None or images is None:
            self._samples.lose(first, "pictures" if images is None else "conversation", len(records))
            return None
        if flaw := request_flaw(self._samples.run, row):
            self._samples.leave_out(len(records), flaw)
            return None
        asked = self._conversations.asked(first, row, len(images))
        answered = [self._conversations.answered(record, asked) for record in records]
        if not self._are_plain:
            return [list(map(to_json, turns)) for turns in answered], _beside(asked) | {"images": images}
        if not all(is_plain(replace(asked, messages=turns)) for turns in answered):
            raise self._samples.outgrown()
        return answered, {}


def _are_plain(run: Run) -> bool:
    conversations = Conversations(run)
    for record in run.records([*COMPARED_COLUMNS, "think", "tool_calls"]):
        if record["think"] or record["tool_calls"]:
            return False
        row = conversations.row(record)
        if row and row.messages and not is_plain(conversations.asked(record, row)):
            return False
    return True


def _beside(asked: Conversation) -> Example:
    # TRL parses `tools` if it is text, and unpacks `chat_template_kwargs`, which therefore is never null.
    return {
        "tools": to_json(asked.tools) if asked.tools else None,
        "chat_template_kwargs": to_json(asked.variables),
    }


def _records(samples: Samples) -> Iterator[Record]:
    return records_in(with_input_pictures(samples.run, iter(samples)))


def _write(samples: Samples, examples: Iterable[Example], schema: pa.Schema, to: Path) -> Written:
    if samples.file_suffix == ".jsonl":
        raise SettingsError(
            f"{samples.name} writes Parquet. Give --to a folder, or a name that ends in .parquet."
        )
    run, is_lone_file = samples.run, samples.file_suffix == ".parquet"
    examples, count = iter(examples), 1 if draws(run) or takes_images(run) else _TEXTS_AT_ONCE
    batches = (_batch(some, schema) for some in iter(lambda: list(islice(examples, count)), []))
    folder = to if is_lone_file else to / "data"
    for path, shard in shards_of(batches, folder, "parquet", is_one=is_lone_file):
        write_table(path, shard, schema)
    return Written() if is_lone_file else Written(data_files="data/train-*.parquet")


def _batch(examples: Sequence[Example], schema: pa.Schema) -> pa.RecordBatch:
    # Arrow builds no list of JSON from Python's values, but casts one of text.
    built = {pa.list_(pa.json_()): pa.list_(pa.string())}
    arrays = (pa.array([each[f.name] for each in examples], built.get(f.type, f.type)) for f in schema)
    return pa.record_batch([array.cast(f.type) for array, f in zip(arrays, schema, strict=True)], schema)


def _write_sft(samples: Samples, to: Path) -> Written:
    chats = _Chats(samples)

    def examples() -> Iterator[Example]:
        for record in _records(samples):
            if found := chats.complete([record]):
                (messages,), shared = found
                yield record | shared | {"messages": messages}

    # There is no `prompt` column, which would make TRL look for a `completion`.
    fields = [*chats.fields("messages").items(), *schema_of(["id", "row", "sample"]), *samples.score_fields]
    return _write(samples, examples(), pa.schema(fields), to)


def _write_pairs(samples: Samples, to: Path) -> Written:
    fields, sides_of = _picture_sides(samples) if draws(samples.run) else _text_sides(samples)
    selection = samples.selection
    assert selection
    score = score_field(selection.metric.name).name

    def examples() -> Iterator[Example]:
        for pair in by_row(_records(samples)):
            rejected, chosen = sorted(pair, key=lambda record: selection.merit(record[score]))
            if sides := sides_of(chosen, rejected):
                yield sides | {
                    "score_chosen": chosen[score],
                    "score_rejected": rejected[score],
                    "id": chosen["id"],
                    "row": chosen["row"],
                    "sample_chosen": chosen["sample"],
                    "sample_rejected": rejected["sample"],
                }

    return _write(samples, examples(), pa.schema(fields | _PAIR_FIELDS), to)


def _text_sides(samples: Samples) -> Sides:
    chats = _Chats(samples)

    def sides(chosen: Record, rejected: Record) -> Example | None:
        if (found := chats.complete([chosen, rejected])) is None:
            return None
        (better, worse), shared = found
        return shared | {"prompt": better[:-1], "chosen": better[-1:], "rejected": worse[-1:]}

    return chats.fields("prompt", "chosen", "rejected"), sides


def _picture_sides(samples: Samples) -> Sides:
    given = {field.name: field.type for field in picture_fields(samples.run)}

    def sides(chosen: Record, rejected: Record) -> Example | None:
        if any(chosen[name] is None for name in given):
            samples.lose(chosen, "pictures", 2)
            return None
        ours = {"prompt": chosen["prompt"], "chosen": chosen["image"], "rejected": rejected["image"]}
        pick_a_pic = {"jpg_0": chosen["image"]["bytes"], "jpg_1": rejected["image"]["bytes"], "label_0": 1.0}
        return ours | pick_a_pic | {"caption": chosen["prompt"]} | {name: chosen[name] for name in given}

    return {"prompt": pa.string(), "chosen": PICTURE, "rejected": PICTURE} | given | _PICK_A_PIC_FIELDS, sides


def _needs_answers(run: Run) -> str | None:
    if writes_answers(run):
        return None
    return f"holds a model's answers or rewrites, and {run.directory} wrote none. Choose another layout."


TRAINING = {
    "sft": Layout(
        summary="TRL: conversations in `messages`, with any thoughts, tools and pictures",
        write=_write_sft,
        misfit=_needs_answers,
        flaw=reply_flaw,
        flaw_columns=FLAW_COLUMNS,
    ),
    "pairs": Layout(
        summary="TRL and Diffusion-DPO: each prompt's best and worst sample by --score",
        write=_write_pairs,
        misfit=lambda run: None if draws(run) else _needs_answers(run),
        flaw=lambda run, record: None if draws(run) else reply_flaw(run, record),
        flaw_columns=FLAW_COLUMNS,
        makes_pairs=True,
    ),
}
