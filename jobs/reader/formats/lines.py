"""A row on each line: a prompt, or a JSON value."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TextIO

from jobs.reader.doubts import COMMENTS, Doubts, opens_like_comment
from jobs.reader.formats.json_rows import parse_json
from jobs.reader.formats.table import Details, Record, to_json
from jobs.reader.formats.text import Block, Mark, TextTable, read_whole_lines, split_lines

Entry = tuple[int, str]


class LineTable(TextTable):
    @abstractmethod
    def filled(self, lines: list[str], first: int) -> list[Entry]:
        """The lines that are not empty, by number."""

    def cut(self, text: TextIO, doubts: Doubts) -> Iterator[Block]:
        position, offset, line = text.tell(), 0, 1
        while piece := read_whole_lines(text, self.name):
            lines = split_lines(piece)
            yield Block(Mark(position, 0, offset, line), piece, self._entries(lines, line, doubts))
            position, offset, line = text.tell(), offset + len(piece), line + len(lines)

    def split(self, text: str, mark: Mark) -> list[Entry]:
        return self._entries(split_lines(text), mark.line, Doubts(self.name))

    def _entries(self, lines: list[str], first: int, doubts: Doubts) -> list[Entry]:
        entries = self.filled(lines, first)
        comments = {line: text for line, text in entries if text[0] in "#/ \t" and opens_like_comment(text)}
        if self.data.comments is None:
            for line, text in comments.items():
                doubts.note(COMMENTS, line, text)
        if comments and self.data.comments != "keep":
            return [entry for entry in entries if entry[0] not in comments]
        return entries


class PromptLines(LineTable):
    def find_layout(self) -> Details:
        return {"header": ["prompt"]}

    def filled(self, lines: list[str], first: int) -> list[Entry]:
        return [entry for entry in enumerate(lines, first) if not entry[1].isspace()]

    def parse(self, entry: Entry) -> Record:
        prompt, place = entry[1].rstrip("\r\n"), f"{self.name} line {entry[0]}"
        return Record({"prompt": prompt}, f'{{"prompt": {to_json(prompt)}}}', place, self.folder)


class JsonLines(LineTable):
    def filled(self, lines: list[str], first: int) -> list[Entry]:
        return [entry for entry in enumerate(map(str.strip, lines), first) if entry[1] not in ("", "{}")]

    def inspect(self, block: Block) -> None:
        if (watch := self.options.watch) and watch.is_in(block.text):
            for entry in block.entries:
                if watch.is_in(entry[1]):
                    watch.check(self.parse(entry))

    def parse(self, entry: Entry) -> Record:
        return parse_json(entry[1], f"{self.name} line {entry[0]}", self.folder)
