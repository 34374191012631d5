"""One JSON document, read a value at a time: a list of rows, rows keyed by id, or an object around a list."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from jobs.reader.columns import is_known, may_be_prompt, named_columns, normalise
from jobs.reader.formats.json_lines import TOO_DEEP, decode_value, json_record
from jobs.reader.formats.table import FileTable, Record
from jobs.reader.formats.text import read_text
from jobs.reader.limits import MAX_LINE_CHARS
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError

SURVEYED_KEYS = 100
METADATA_KEY = re.compile(
    r"[$_]*(data(set)?_|schema_|format_|model_)?(version|name|title|description|author|licen[cs]e|comment|notes?|schema|source|url|date"
    r"|dataset|model|language|(created|updated|generated)(_at|_by|_on)?)"
)
METADATA = 'metadata: this string lies among rows that are objects. Remove it, or write it as {"prompt": ...}'
ROW_KEYS = {("prompt", '"'), ("messages", "["), ("body", "{")}  # With the first character of the value.

Entry = tuple[int, Any, str, str | None]  # The line, the value, its text and its key.

_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*+(?=[^\]}])")
_PLAIN_KEY = re.compile(r'"([^"\\\0-\x1f]*)"[ \t]*:[ \t]*')
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


class JsonDocument(FileTable):
    def __init__(self, path: Path, data: DataSettings) -> None:
        super().__init__(path)
        self.encoding = data.encoding
        self._list_key: str | None = None
        self._keyed = self._has_object_rows = False
        scanner = self._scanner()
        if scanner.peek() == "{":
            self._survey(scanner, data)
        elif data.split is not None:
            raise SettingsError(f"{self.name} is one list, so data.split has nothing to choose.")

    def entries(self) -> Iterator[Entry]:
        return (entry for entry in self._walk(self._scanner()) if entry[1] != {})

    def parse(self, entry: Entry) -> Record:
        line, value, text, key = entry
        if "\n" in text:  # Only between tokens: a string cannot hold a raw one.
            text = re.sub(r"[\r\n][ \t\r\n]*", "", text)
        record = json_record(value, text, f"{self.name} line {line}", self.folder, key)
        if self._has_object_rows and isinstance(value, str) and METADATA_KEY.fullmatch(normalise(key or "")):
            record.fields, record.error = {}, METADATA
        return record

    def _scanner(self) -> "_Scanner":
        return _Scanner(read_text(self.path, self.encoding), self.name)

    def _walk(self, scanner: "_Scanner") -> Iterator[Entry]:
        if self._keyed:
            yield from scanner.keyed_items()
        elif self._list_key is not None:
            for key in scanner.members():
                if key == self._list_key:
                    yield from scanner.items()
                else:
                    scanner.skip()
        elif scanner.peek() == "[":
            yield from scanner.items()
        else:  # One row, or several in a run, however they are indented.
            while scanner.peek():
                yield *scanner.value(), None
        if scanner.peek():
            scanner.fail("more follows the end of the document")

    def _survey(self, scanner: "_Scanner", data: DataSettings) -> None:
        """Tell what an object is from its first keys."""
        named = named_columns(data)
        kinds = {}
        columns: Counter[str] = Counter()  # How many objects have each name that a prompt could be under.
        for key in islice(scanner.members(), SURVEYED_KEYS):
            kinds[key] = scanner.peek()
            if key == data.split and kinds[key] == "[":
                self._list_key = key
                return
            if kinds[key] == "{":
                columns.update(name for name in scanner.value()[1] if name in named or may_be_prompt(name))
            else:
                scanner.skip()
        lists = [key for key, kind in kinds.items() if kind == "["]
        is_row = any(key in named or (normalise(key), kind) in ROW_KEYS for key, kind in kinds.items())
        if data.split is None and (is_row or scanner.peek() == "{"):
            return
        if not (lists or named) and (key := next(filter(is_known, kinds), "")):
            raise SettingsError(
                f"In {self.name}, the key {key!r} could be a column or an id. If the file is one row, put it "
                "in a list. If each key is an id, set data.prompt_column (to prompt, for plain strings)."
            )
        if data.split is not None or len(lists) > 1:
            raise SettingsError(
                f"Choose a list in {self.name} with data.split: {', '.join(lists) or 'none'}."
            )
        if lists and self._is_dwarfed(lists[0], max(columns.values(), default=0)):
            raise SettingsError(
                f"In {self.name}, the rows could be the list {lists[0]!r} or the objects beside it. Set "
                f"data.split={lists[0]} for the list. If it is metadata, remove it."
            )
        if lists:
            self._list_key = lists[0]
            self.notes = {"list": lists[0]}
        else:
            self._keyed = True
            self._has_object_rows = bool(columns)

    def _is_dwarfed(self, list_key: str, objects: int) -> bool:
        """Whether so many objects that look like rows lie beside a list that does not."""
        if objects < 2 or may_be_prompt(list_key):
            return False
        scanner = self._scanner()
        for key in scanner.members():
            if key == list_key:
                break
            scanner.skip()
        items = [value for _, value, _, _ in islice(scanner.items(), objects)]
        return len(items) < objects and not any(isinstance(item, dict) for item in items)


class _Scanner:
    """Walks the outer brackets, and leaves each value inside to `json`, which keeps its text at hand."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._refill():
                return ""
        if match.start() > self._at:
            self._advance(match.start())
        return match[0]

    def value(self) -> tuple[int, Any, str]:
        self.peek()
        while True:
            try:
                value, end = decode_value(self._text, self._at)
            except json.JSONDecodeError as error:
                at = self._at
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (cut_short and self._refill()):
                    self._line += error.doc.count("\n", at, error.pos)
                    self.fail(error.msg.removesuffix(" at").removesuffix(" starting"))
            except RecursionError:
                self.fail(TOO_DEEP)
            except ValueError:
                self.fail("a number has too many digits")
            else:
                # A number near the end of the text may have been cut in two.
                if len(self._text) - end > 2 or not self._refill():
                    entry = self._line, value, self._text[self._at : end]
                    self._advance(end)
                    return entry

    def items(self) -> Iterator[Entry]:
        for _ in self._between("[", "]"):
            yield from self._items_at_hand()
            yield *self.value(), None

    def keyed_items(self) -> Iterator[Entry]:
        for _ in self._between("{", "}"):
            yield from self._items_at_hand(keyed=True)
            key = self._key()
            yield *self.value(), key

    def _items_at_hand(self, keyed: bool = False) -> Iterator[Entry]:
        """The quick way through items that lie whole in the text, and have another after them."""
        text, key = self._text, None
        with suppress(ValueError, RecursionError):  # `value` meets it again, and knows what to do.
            while True:
                start = self._at
                if keyed:
                    if not (named := _PLAIN_KEY.match(text, start)):
                        return
                    key, start = named[1], named.end()
                value, end = decode_value(text, start)
                if not (comma := _COMMA.match(text, end)):
                    return
                yield self._line, value, text[start:end], key
                self._at = comma.end()
                self._line += text.count("\n", start, self._at)

    def members(self) -> Iterator[str]:
        """The caller takes or skips each key's value."""
        return (self._key() for _ in self._between("{", "}"))

    def _key(self) -> str:
        if self.peek() != '"':
            self.fail("Expecting a key in double quotes")
        key = self.value()[1]
        self._take(":")
        return key

    def skip(self) -> None:
        if self.peek() != "[":
            self.value()
            return
        for _ in self.items():
            pass

    def fail(self, reason: str) -> NoReturn:
        raise SettingsError(f"{self._name} line {self._line} is not valid JSON: {reason}.")

    def _between(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, character: str) -> None:
        if (found := self.peek()) != character:
            self.fail(f"Expecting {character!r}" if found else "the file ends too soon")
        self._at += 1

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> bool:
        """At least double what is held, so that a long value is not parsed over and over."""
        held = len(self._text) - self._at
        if held > MAX_LINE_CHARS:
            self.fail(f"one value has over {MAX_LINE_CHARS:,} characters")
        fresh, size = [], 0
        for piece in self._pieces:
            fresh.append(piece)
            size += len(piece)
            if size > held:
                break
        if size:
            self._text, self._at = "".join([self._text[self._at :], *fresh]), 0
        return size > 0
