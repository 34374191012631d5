"""A cell's value as the text or number that its role needs."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import islice
from typing import Any

from jobs.reader.formats.table import Record, plain, to_json
from jobs.reader.limits import MAX_LIST_TOKENS
from prompt_utils.errors import RowError

ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding, as in data.encoding=windows-1252"

_LIST_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|[^\s'"]""", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
# What a spreadsheet shows for a formula that failed: in English, then in German, French and Spanish.
_SHEET_ERROR = re.compile(
    r"#(N/A|NAME\?|GETTING_DATA|(VALUE|REF|DIV/0|NUM|NULL|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|ERROR)!"
    r"|NV|(WERT|BEZUG|ZAHL)!|NOM\?|(VALEUR|NOMBRE)!|N/D|¿NOMBRE\?|¡(VALOR|REF|DIV/0|NUM)!)"
)


def cell(fields: Mapping[str, Any], column: str) -> Any:
    """None where the row lacks it. A name that is no key is a dotted path, such as `turns.0`."""
    if column in fields:
        return fields[column]
    value: Any = fields
    for step in column.split("."):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, Mapping):
            value = value.get(step)
        else:
            return None
    return value


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def cell_text(record: Record, column: str) -> str | None:
    """The cell as it was written."""
    value = cell(record.fields, column)
    if value is None or isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, float):  # Parsing has turned 1.10 into 1.1, but the source still has it.
        written = cell(json.loads(record.source, parse_float=str), column)
        value = written if isinstance(written, str) else value
    elif isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    value = plain(value)
    return value if value is None or isinstance(value, str) else to_json(value)


def cell_json(value: Any, column: str) -> Any:
    """A list or object, which a spreadsheet holds as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        if isinstance(listed := list_in(value.strip()), list):
            return plain(listed)
        raise RowError(f"malformed {column}: the cell is text, but not JSON") from error


def list_in(text: str) -> Any:
    """A spreadsheet holds a list as the text that JSON or Python gives it. Other text stays as it is."""
    if text.startswith("[") and text.endswith("]"):
        if next(islice(_LIST_TOKEN.finditer(text), MAX_LIST_TOKENS, None), None):
            raise RowError(f"list too long: the limit is {MAX_LIST_TOKENS:,} strings and signs in a cell")
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(text)
    return text


def number(value: Any, role: str, low: int, high: int, *, whole: bool = True) -> Decimal:
    text = str(value).strip()
    if re.fullmatch(r"\d+,\d\d?", text):  # A decimal comma. With three digits it might group thousands.
        text = text.replace(",", ".")
    with suppress(InvalidOperation):
        parsed = Decimal(text)
        # Some write 1.000 for a thousand.
        if low <= parsed <= high and not (whole and (parsed % 1 or re.fullmatch(r"[1-9]\d{,2}\.000", text))):
            return parsed
    kind = "a whole number" if whole else "a number"
    raise RowError(f"bad {role}: {text[:40]!r} is not {kind} from {low} to {high}, in plain digits")


def require_no_sheet_error(record: Record, column: str) -> None:
    if (value := record.fields.get(column)) and value[0] == "#" and _SHEET_ERROR.fullmatch(value):
        raise RowError(f"spreadsheet error: {column!r} holds {value}, so its formula failed")


def require_unicode(text: str) -> None:
    if not text.isascii() and (match := _SURROGATE.search(text)):
        code = ord(match[0])
        if 0xDC80 <= code <= 0xDCFF:
            raise RowError(f"wrong encoding: the byte 0x{code - 0xDC00:X} is not text. {ENCODING_ADVICE}")
        raise RowError(f"invalid text: \\u{code:x} is half of a character")


def storable(text: str) -> str:
    """Escape what UTF-8 cannot hold. JSON stays JSON."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
