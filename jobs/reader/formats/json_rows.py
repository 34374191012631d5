"""A JSON value as a row."""

import json
from typing import Any

from jobs.reader.formats.table import Record, bad_record
from jobs.reader.limits import MAX_JSON_DEPTH

TOO_DEEP = f"nested too deeply: the limit is {MAX_JSON_DEPTH} levels of JSON"

decode_value = json.JSONDecoder().raw_decode


def parse_json(text: str, place: str, folder: str) -> Record:
    try:
        value, end = decode_value(text)
    except RecursionError:
        error = TOO_DEEP
    except json.JSONDecodeError as fault:
        error = f"malformed line: not JSON ({fault.msg.removesuffix(' at')} at column {fault.colno})"
    except ValueError:
        error = "malformed line: a number has too many digits"
    else:
        if end == len(text):
            return json_record(value, text, place, folder)
        error = f"malformed line: more follows the JSON at column {end + 1}"
    return bad_record(text, place, error)


def json_record(value: Any, text: str, place: str, folder: str, key: str | None = None) -> Record:
    """The record of `value`, which was written as `text`. What is not an object is the prompt itself."""
    if len(text) > 2 * MAX_JSON_DEPTH and _too_deep(value, text):
        return Record({}, "{}", place, folder, key, TOO_DEEP)
    if isinstance(value, dict):
        return Record(value, text, place, folder, key)
    source = f'{{"prompt": {text}}}'
    if isinstance(value, str | list):
        return Record({"prompt": value}, source, place, folder, key)
    return Record({}, source, place, folder, key, f"malformed row: {text[:40]} is not an object or a string")


def _too_deep(value: Any, text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return False
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    return bool(level)
