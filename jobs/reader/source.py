"""The Source over any table."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from jobs.reader.builder import RowBuilder
from jobs.reader.cells import cell
from jobs.reader.columns import Roles, choose_roles, listed, match_column, named_columns
from jobs.reader.formats.table import Record, Table
from jobs.reader.images import is_picture_name
from jobs.reader.rows import Row
from jobs.reader.settings import DataSettings
from pipelines.contract import RICH_INPUTS
from prompt_utils.errors import SettingsError

SAMPLE_ROWS = 1000
SAMPLE_CHARS = 4_000_000


class TableSource:
    samples = 1
    columns: Mapping[str, str]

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
        self._builder = RowBuilder(roles, data, prompt, takes_images, table.is_sheet)
        self.columns = {**_describe(roles, data, prompt, sample[0]), **table.notes}
        if takes_images and not roles.images and not set(columns) & set(RICH_INPUTS):
            if not any(self._builder.build(0, record).images for record in sample):
                raise SettingsError(
                    f"This modality needs pictures, and {table.name} has no image column. "
                    f"Name one with data.image_column. Its columns are: {listed(columns)}."
                )
            where = "(name)" if is_picture_name(sample[0].key or "") else "(in the messages)"
            self.columns = {**self.columns, "image": where}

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


def _describe(roles: Roles, data: DataSettings, prompt: str | None, first: Record) -> dict[str, str]:
    is_keyed = first.key is not None and not data.id_column
    described = {
        "prompt": roles.prompt or ("(data.template)" if roles.template else "(prompt=)" if prompt else ""),
        "id": "(name)" if is_keyed else ", ".join(roles.id) or "(row number)",
        "image": ", ".join(roles.images),
    }
    return {role: name for role, name in described.items() if name} | roles.values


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
