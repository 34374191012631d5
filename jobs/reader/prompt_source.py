"""The Source over `prompt=` alone."""

from collections.abc import Iterator, Mapping, Sequence

from jobs.reader.builder import RowBuilder
from jobs.reader.digest import digest_of
from jobs.reader.formats.table import Record, to_json
from jobs.reader.rows import FileIndex, InputChanged, InputFile, Row
from jobs.reader.settings import DataSettings


class PromptSource:
    samples = 1
    passed_over: Sequence[str] = ()
    names_pictures = False
    revision: str | None = None

    def __init__(self, prompt: str, data: DataSettings, draws: bool) -> None:
        fields = {"prompt": prompt}
        self._record = Record(fields, to_json(fields), "prompt")
        self._builder = RowBuilder("prompt", [self._record], data, None, False, draws, header=["prompt"])
        self.columns: Mapping[str, str] = self._builder.columns
        self.files: Sequence[InputFile] = [InputFile("prompt", digest_of([prompt]), len(prompt))]

    def index(self, file: InputFile, previous: FileIndex | None) -> FileIndex:
        return FileIndex(file.name, file.stamp, 1, file.size, file.stamp, {})

    def read(self, index: FileIndex, rows: range, first: int) -> Iterator[Row]:
        if index.digest != self.files[0].stamp:
            raise InputChanged("prompt= has changed since it was indexed.")
        if 0 in rows:
            yield self._builder.build(first, self._record)
