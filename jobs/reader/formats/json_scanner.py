"""Steps through the outer brackets of a JSON document, and leaves each value inside to `json`.

A streaming parser would not give a row's text as it was written, which a result's `source` holds.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn, TextIO

from jobs.reader.formats import text as blocks
from jobs.reader.formats.json_rows import TOO_DEEP, decode_value
from jobs.reader.formats.text import Mark
from jobs.reader.limits import MAX_LINE_CHARS
from prompt_utils.errors import SettingsError

_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_TOKEN = 16  # An error this near the end of the text may be a word or an escape cut in two.


class Item(NamedTuple):
    line: int
    value: Any
    text: str
    key: str | None


class Scanner:
    def __init__(self, file: TextIO, name: str, line: int = 1) -> None:
        self._file, self._name = file, name
        self._text, self._offset = "", 0  # What is held, and where in the file it starts.
        self.at, self._line, self._first_line = 0, line, line
        self._positions = [(0, file.tell())]  # The offset and position of each read.

    def release(self) -> tuple[Mark, str]:
        """Give up the text that has been passed, and say where it starts."""
        offset, position = self._positions[0]
        passed = Mark(position, self._offset - offset, self._offset, self._first_line), self._text[: self.at]
        self._text, self._offset = self._text[self.at :], self._offset + self.at
        self.at, self._first_line = 0, self._line
        while self._positions[1:] and self._positions[1][0] <= self._offset:
            del self._positions[0]
        return passed

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self._text) or not self._read_more():
                return self._text[self.at : self.at + 1]

    def take(self, character: str) -> None:
        if (found := self.peek()) != character:
            self.fail(f"Expecting {character!r}" if found else "the file ends too soon")
        self.at += 1

    def key(self) -> str:
        if self.peek() != '"':
            self.fail("Expecting a key in double quotes")
        key = self.item().value
        self.take(":")
        return key

    def item(self, key: str | None = None) -> Item:
        self.peek()
        while True:
            try:
                value, end = decode_value(self._text, self.at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_TOKEN
                if not (is_cut and self._read_more()):
                    self._advance(error.pos)
                    self.fail(error.msg.removesuffix(" at").removesuffix(" starting"))
            except RecursionError:
                self.fail(TOO_DEEP)
            except ValueError:
                self.fail("a number has too many digits")
            else:
                # A number near the end of the text may have been cut in two.
                if len(self._text) - end > 2 or not self._read_more():
                    item = Item(self._line, value, self._text[self.at : end], key)
                    self._advance(end)
                    return item

    def items(self, closing: str) -> Iterator[Item]:
        """Up to a closing bracket or the end, each with its comma. With no bracket, there are no commas."""
        while self.peek() not in (closing, ""):
            item = self.item(self.key() if closing == "}" else None)
            if closing and self.peek() not in (closing, ""):
                self.take(",")
            yield item

    def members(self) -> Iterator[str]:
        """An object's keys. The caller takes each one's value."""
        self.take("{")
        while self.peek() != "}":
            yield self.key()
            if self.peek() != "}":
                self.take(",")
        self.take("}")

    def pass_value(self) -> Iterator[Any]:
        """Yield the items of a list, or the one value that is not a list, without holding their text."""
        if self.peek() != "[":
            yield self.item().value
            return
        self.take("[")
        for item in self.items("]"):
            if self.at > blocks.BLOCK_CHARS:
                self.release()
            yield item.value
        self.take("]")

    def fail(self, reason: str) -> NoReturn:
        raise SettingsError(f"{self._name} line {self._line} is not valid JSON: {reason}.")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """At least double what is held, so that a long value is not parsed over and over."""
        held = len(self._text) - self.at
        if held > MAX_LINE_CHARS:
            self.fail(f"one value has over {MAX_LINE_CHARS:,} characters")
        position = self._file.tell()
        if piece := self._file.read(max(held, blocks.BLOCK_CHARS)):
            self._positions.append((self._offset + len(self._text), position))
            self._text += piece
        return bool(piece)
