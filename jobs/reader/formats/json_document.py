"""One JSON document: a list of rows, rows keyed by id, or an object around a list."""

import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TextIO

from jobs.reader.columns import is_known, may_be_prompt, named_columns, normalise
from jobs.reader.doubts import METADATA, Doubts
from jobs.reader.formats import text as blocks
from jobs.reader.formats.json_rows import json_record
from jobs.reader.formats.json_scanner import Item, Scanner
from jobs.reader.formats.table import Details, Record, unreadable_as_settings_error
from jobs.reader.formats.text import Block, Mark, TextTable
from prompt_utils.errors import SettingsError

SURVEYED_KEYS = 100
METADATA_KEY = re.compile(
    r"[$_]*(data(set)?_|schema_|format_|model_)?(version|name|title|description|author|licen[cs]e|comment"
    r"|notes?|schema|source|url|date|dataset|model|language|(created|updated|generated)(_at|_by|_on)?)"
)
ROW_KEYS = {("prompt", '"'), ("messages", "["), ("body", "{")}  # And how they open.

# The bracket that closes the rows. Rows with none follow each other, as in JSONL, however they are indented.
LIST, KEYED, SEQUENCE = "]", "}", ""


class JsonDocument(TextTable):
    def find_layout(self) -> Details:
        with unreadable_as_settings_error(self.file.location), self.open() as text:
            scanner = Scanner(text, self.name)
            if scanner.peek() == "{":
                return self._survey(scanner)
            if self.data.split is not None:
                raise SettingsError(f"{self.name} is one list, so data.split has nothing to choose.")
            return {"closing": LIST if scanner.peek() == "[" else SEQUENCE}

    def cut(self, text: TextIO, doubts: Doubts) -> Iterator[Block]:
        scanner = Scanner(text, self.name)
        if "list" not in self.layout:
            yield from self._cut_rows(scanner, doubts)
        else:
            for key in scanner.members():
                if key == self.layout["list"]:
                    yield from self._cut_rows(scanner, doubts)
                else:
                    deque(scanner.pass_value(), 0)
        if scanner.peek():
            scanner.fail("more follows the end of the document")

    def _cut_rows(self, scanner: Scanner, doubts: Doubts) -> Iterator[Block]:
        if closing := self.layout["closing"]:
            scanner.take("[" if closing == LIST else "{")
        scanner.release()
        items, notes, has_objects = [], [], False
        for item in scanner.items(closing):
            items.append(item)
            has_objects = has_objects or (isinstance(item.value, dict) and item.value != {})
            if self.data.comments is None and _is_note(item):
                notes.append(item)
            if scanner.at > blocks.BLOCK_CHARS:
                yield Block(*scanner.release(), self._rows(items))
                items = []
        yield Block(*scanner.release(), self._rows(items))
        if closing:
            scanner.take(closing)
        for item in notes if has_objects else ():
            doubts.note(METADATA, item.line, f'"{item.key}": {item.text}')

    def split(self, text: str, mark: Mark) -> list[Item]:
        return self._rows(Scanner(io.StringIO(text, ""), self.name, mark.line).items(self.layout["closing"]))

    def _rows(self, items: Iterable[Item]) -> list[Item]:
        skips = self.data.comments == "skip"
        return [item for item in items if item.value != {} and not (skips and _is_note(item))]

    def inspect(self, block: Block) -> None:
        if (watch := self.options.watch) and watch.is_in(block.text):
            for item in block.entries:
                watch.check(self.parse(item))

    def parse(self, entry: Item) -> Record:
        line, value, text, key = entry
        if "\n" in text:  # Only between tokens: a string cannot hold a raw one.
            text = re.sub(r"[\r\n][ \t\r\n]*", "", text)
        return json_record(value, text, f"{self.name} line {line}", self.folder, key)

    def _survey(self, scanner: Scanner) -> Details:
        """Tell what an object is from its first keys."""
        named, split = named_columns(self.data), self.data.split
        kinds, plain_lengths = {}, {}  # How each value opens, and the length of each list with no objects.
        columns: Counter[str] = Counter()  # How many objects have each name that a prompt could be under.
        for key in islice(scanner.members(), SURVEYED_KEYS):
            kinds[key] = scanner.peek()
            if kinds[key] == "{":
                columns.update(name for name in scanner.item().value if name in named or may_be_prompt(name))
            elif key == split and kinds[key] == "[":
                return {"closing": LIST, "list": key}
            elif dict not in (types := Counter(map(type, scanner.pass_value()))):
                plain_lengths[key] = types.total()
        lists = [key for key, kind in kinds.items() if kind == "["]
        is_row = any(key in named or (normalise(key), kind) in ROW_KEYS for key, kind in kinds.items())
        if split is None and (is_row or scanner.peek() == "{"):
            return {"closing": SEQUENCE}
        if not (lists or named) and (key := next(filter(is_known, kinds), "")):
            raise SettingsError(
                f"In {self.name}, the key {key!r} could be a column or an id. If the file is one row, put it "
                "in a list. If each key is an id, set data.prompt_column (to prompt, for plain strings)."
            )
        if split is not None or len(lists) > 1:
            raise SettingsError(
                f"Choose a list in {self.name} with data.split: {', '.join(lists) or 'none'}."
            )
        if not lists:
            return {"closing": KEYED}
        key, objects = lists[0], max(columns.values(), default=0)
        if objects > max(plain_lengths.get(key, objects), 1) and not may_be_prompt(key):
            raise SettingsError(
                f"In {self.name}, the rows could be the list {key!r} or the objects beside it. Set "
                f"data.split={key} for the list. If it is metadata, remove it."
            )
        return {"closing": LIST, "list": key, "notes": {"list": key}}


def _is_note(item: Item) -> bool:
    return bool(item.key and isinstance(item.value, str) and METADATA_KEY.fullmatch(normalise(item.key)))
