"""Opens an input as a Source."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from jobs.reader.builder import RowBuilder
from jobs.reader.cells import cell
from jobs.reader.columns import choose_roles, match_column, named_columns
from jobs.reader.formats.locate import open_table
from jobs.reader.formats.table import Record, SinglePrompt, Table
from jobs.reader.images import is_picture_name
from jobs.reader.rows import Row, Source
from jobs.reader.settings import DataSettings
from pipelines.contract import RICH_INPUTS
from prompt_utils.errors import SettingsError

SAMPLE_ROWS = 1000
SAMPLE_CHARS = 4_000_000


def open_source(data: DataSettings, prompt: str | None, takes_images: bool) -> Source:
    """`prompt` is the only row when there is no `data.path`, and every row's prompt when there is."""
    _check(data, prompt)
    if data.path is None:
        if prompt is None or not prompt.strip():
            raise SettingsError("There is nothing to run. Give some text as prompt=, or set data.path.")
        if takes_images:
            raise SettingsError("This modality needs pictures. Set data.path to one, a folder or a table.")
        return TableSource(SinglePrompt(prompt), data, None, takes_images)
    return TableSource(open_table(data, prompt is not None), data, prompt, takes_images)


def _check(data: DataSettings, prompt: str | None) -> None:
    shared = prompt if data.path is not None else None
    ways = {"prompt": shared, "data.prompt_column": data.prompt_column, "data.template": data.template}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise SettingsError(f"{' and '.join(given)} each say what the prompt is. Keep one of them.")
    if shared is not None and not shared.strip():
        raise SettingsError("prompt is empty. Give it some text, or leave it out to use the input's own.")
    if (data.width_column is None) != (data.height_column is None):
        raise SettingsError("Set both data.width_column and data.height_column, or neither.")
    if data.image_root is not None and not Path(data.image_root).is_dir():
        raise SettingsError(f"data.image_root={data.image_root} is not a folder.")


class TableSource:
    samples = 1

    def __init__(self, table: Table, data: DataSettings, prompt: str | None, takes_images: bool) -> None:
        self._table = table
        self._count: int | None = None
        sample = _sample(table)
        columns = _columns(table, sample, named_columns(data))
        roles = choose_roles(
            table.name,
            columns,
            data,
            has_prompt=prompt is not None,
            takes_images=takes_images,
            is_nested=lambda path: any(cell(record.fields, path) is not None for record in sample),
        )
        self._builder = RowBuilder(roles, data, prompt, takes_images)
        keyed = sample[0].key is not None
        described = {
            "prompt": roles.prompt or ("data.template" if roles.template else "prompt=" if prompt else ""),
            "id": "(name)" if keyed and not data.id_column else ", ".join(roles.id) or "(row number)",
            "image": ", ".join(roles.images),
        }
        self.columns = (
            {role: name for role, name in described.items() if name} | roles.values | {**table.notes}
        )

        if takes_images and not roles.images and not set(columns) & set(RICH_INPUTS):
            if any(is_picture_name(record.key or "") for record in sample):
                self.columns["image"] = "(name)"
            elif not any(self._builder.build(0, record).images for record in sample):
                raise SettingsError(
                    f"This modality needs pictures, and {table.name} has no image column. "
                    f"Name one with data.image_column. Its columns are: {', '.join(map(repr, columns))}."
                )

    def digest(self) -> str:
        return self._table.digest()

    def count(self) -> int:
        if self._count is None:
            self._count = self._table.count()
        return self._count

    def read(self, spans: Iterable[range]) -> Iterator[Row]:
        entries, position = self._table.entries(), 0
        parse, build = self._table.parse, self._builder.build
        for span in filter(None, spans):
            if span.start < position:
                entries, position = self._table.entries(), 0
            wanted = islice(entries, span.start - position, span.stop - position)
            for index, entry in enumerate(wanted, span.start):
                yield build(index, parse(entry))
            position = span.stop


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
