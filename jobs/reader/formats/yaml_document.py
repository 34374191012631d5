"""YAML, read as the JSON that it stands for."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TextIO

import yaml

from jobs.reader.formats.json_document import JsonDocument
from jobs.reader.formats.table import to_json
from jobs.reader.formats.text import open_text
from jobs.reader.limits import MAX_YAML_CHARS
from prompt_utils.errors import SettingsError

_JSON_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class YamlDocument(JsonDocument):
    @contextmanager
    def open(self) -> Iterator[TextIO]:
        yield io.StringIO(self._json)

    @cached_property
    def _json(self) -> str:
        with open_text(self.file, self.data.encoding) as file:
            text = file.read(MAX_YAML_CHARS + 1)
        if len(text) > MAX_YAML_CHARS:
            raise SettingsError(
                f"{self.name} is over YAML's limit of {MAX_YAML_CHARS:,} characters. Use JSON."
            )
        out, line = io.StringIO(), 0
        try:
            for document in yaml.compose_all(text, yaml.SafeLoader):
                for at, token in _tokens(document):  # Each stays on its line, which errors name.
                    out.write("\n" * (at - line) + token)
                    line = max(line, at)
                    if out.tell() > MAX_YAML_CHARS * 4:
                        raise SettingsError(f"{self.name} is too large once its aliases are written out.")
        except (yaml.YAMLError, RecursionError) as error:
            raise SettingsError(f"{self.name} is not valid YAML: {error}") from error
        return out.getvalue()


def _tokens(node: yaml.Node) -> Iterator[tuple[int, str]]:
    line = node.start_mark.line
    if isinstance(node, yaml.ScalarNode):
        # YAML's own types would turn `no` into false, `007` into 7 and `12:30` into 750.
        is_literal = node.style is None and _JSON_LITERAL.fullmatch(node.value)
        yield (
            line,
            "null" if node.tag.endswith(":null") else node.value if is_literal else to_json(node.value),
        )
    elif isinstance(node, yaml.SequenceNode):
        yield line, "["
        for position, item in enumerate(node.value):
            yield line, ", " * (position > 0)
            yield from _tokens(item)
        yield line, "]"
    elif isinstance(node, yaml.MappingNode):
        yaml.constructor.SafeConstructor().flatten_mapping(node)  # Merges `<<`.
        yield line, "{"
        for position, (key, value) in enumerate(node.value):
            yield line, ", " * (position > 0)
            yield key.start_mark.line, f"{to_json(key.value)}: "
            yield from _tokens(value)
        yield line, "}"
