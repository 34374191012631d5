"""Reading scores that were computed elsewhere: GenEval's and DPG-Bench's result files, or any table."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from jobs.evaluation.points import as_text
from jobs.reader.cells import is_blank
from jobs.reader.chat_fields import ChatRules
from jobs.reader.columns import listed, normalise
from jobs.reader.indexing import Indexer
from jobs.reader.layout import Input
from jobs.reader.settings import DataSettings
from jobs.store import SCHEMA
from pipelines.scorers import MAIN
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset

# A picture's path, its tiles' scores, and their mean. Python prints each with a point or an exponent.
_DPG_LINE = re.compile(r"(?P<path>.+?\.\w+)(?P<scores>(?:, \d[\d.e-]*){2,5})")
_DPG_DETAIL = re.compile(r".+\.\w+, \(\d+, \d+, \d+, \d+\), .*")
_GENEVAL_COLUMNS = {"filename", "tag", "prompt", "correct", "metadata"}
_GENEVAL_PATH = re.compile(r"(?:.*[/\\])?(\d+)[/\\]samples[/\\](\d+)\.png")
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NO_SCORE = ("nan", "na", "n/a", "#n/a", "none", "null", "-")
_NUMBER_LIKE = re.compile(r"[-+]?[\d., ]*\d(e[-+]?\d+)? ?%?")
_DATE = re.compile(r"\d+\.\d+\.\d+")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_KEYS = ("id", "row", "sample", "point")
# A table that began as `to_pandas()` also says how each sample was made, after an index with no name.
_SETTING = re.compile(r"(ar|dit|data|job)\..+|samples|0|unnamed:_0|")


class Entry(NamedTuple):
    """One sample's numbers."""

    place: str  # In the file.
    key: str | int  # Its id, or its row's number.
    sample: int | None  # None if the file does not say.
    numbers: dict[str, float]
    point: Sequence[str] = ()  # Names among which its point's may be: its picture's folders, or its label.
    prompt: str | None = None  # Which its input row must have.
    id: str | None = None  # The same, where `key` is a row's number.


@dataclass(frozen=True)
class ResultFile:
    name: str
    description: str
    entries: list[Entry]
    mean_over: str | None = None  # As the benchmark's own summary does.
    unused: Sequence[str] = ()  # Columns that are taken for no scores.


def read_result_file(path: str, data: DataSettings) -> ResultFile:
    """`data` answers the reader's questions about a table."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise SettingsError(f"--from {path} is not a file.")
    if file.suffix.lower() == ".txt" and (entries := list(_dpg_entries(file))):
        return ResultFile("dpg", "DPG-Bench's own score, from 0 to 1", entries)
    input = _open_table(replace(data, path=os.path.abspath(file)))
    rows = []
    for row in input.read(range(input.layout.rows)):
        if row.error:
            raise SettingsError(f"--from {row.place} cannot be read: {row.error}")
        rows.append((row.place, _cells(json.loads(row.source), row.place)))
    if rows[0][1].keys() >= _GENEVAL_COLUMNS:
        entries = [_geneval_entry(*row) for row in rows]
        return ResultFile("geneval", "the share of images that GenEval finds correct", entries, "tag")
    return _table(file, rows)


def _open_table(data: DataSettings) -> Input:
    """The reader finds a header by the names that it knows. `id` is one, and `row` has to be told."""
    preset = find_preset("text2img", "auto")
    try:
        return Indexer(data, "-", preset, ChatRules()).input()
    except SettingsError as error:
        with suppress(SettingsError):
            return Indexer(replace(data, prompt_column="row"), None, preset, ChatRules()).input()
        raise SettingsError(f"--from needs a table with an `id` or a `row` column. {error}") from None


def _cells(source: Mapping[str, Any], place: str, prefix: str = "") -> dict[str, Any]:
    """By their names as we spell them. An object's fields are columns with dotted names."""
    cells: dict[str, Any] = {}
    for given, value in source.items():
        if (name := prefix + normalise(given)) in cells:
            raise SettingsError(f"--from {place} has two columns named like {name!r}. Rename one.")
        cells |= _cells(value, place, f"{name}.") if isinstance(value, dict) else {name: value}
    return cells


def _dpg_entries(file: Path) -> Iterator[Entry]:
    lines = file.read_text("utf-8-sig", "replace").splitlines()
    if lines and _DPG_DETAIL.fullmatch(lines[0]):
        raise SettingsError(f"--from {file} has DPG-Bench's single answers. Name the file without _detail.")
    has_entries = False
    for number, line in enumerate(lines, 1):
        place = f"{file.name} line {number}"
        if found := _DPG_LINE.fullmatch(line.strip()):
            path, has_entries = PureWindowsPath(found["path"]), True  # It takes either slash.
            *tiles, mean = (_number(each, place, "score") or 0.0 for each in found["scores"].split(", ")[1:])
            if not math.isclose(sum(tiles) / len(tiles), mean, abs_tol=1e-6):
                raise SettingsError(f"--from {place} is cut short: its last number is not the mean.")
            for sample, score in enumerate(tiles):
                yield Entry(place, path.name.partition(".")[0], sample, {MAIN: score}, path.parts[:-1])
        elif line.startswith("Model: ") or (line.strip() and not has_entries):
            return  # The summary follows, or it is not DPG-Bench's file.
        elif line.strip():
            raise SettingsError(f"--from {place} is not a picture's path and its scores: {line!r:.80}")


def _geneval_entry(place: str, fields: Mapping[str, Any]) -> Entry:
    if not (found := _GENEVAL_PATH.fullmatch(str(fields.get("filename")))):
        raise SettingsError(f"--from {place} has a filename unlike GenEval's 00000/samples/0000.png.")
    correct = _number(fields.get("correct"), place, "correct")
    folders = PureWindowsPath(fields["filename"]).parts[:-3]
    numbers = {} if correct is None else {MAIN: correct}
    return Entry(place, int(found[1]), int(found[2]), numbers, folders, fields.get("prompt"))


def _table(file: Path, rows: list[tuple[str, dict[str, Any]]]) -> ResultFile:
    columns = list(dict.fromkeys(name for _, fields in rows for name in fields))
    if not {"id", "row"} & {*columns}:
        raise SettingsError(
            f"--from {file} needs an `id` or a `row` column. Its columns are: {listed(columns)}."
        )
    cells = {name: [fields.get(name) for _, fields in rows] for name in columns if name not in _KEYS}
    scores = [name for name in cells if not _is_a_runs_column(name) and _holds_numbers(cells[name])]
    if not scores:
        raise SettingsError(f"--from {file} has no column of scores. Its columns are: {listed(columns)}.")
    names = {scores[0]: MAIN} if len(scores) == 1 else {name: name for name in scores}
    with_commas = {name for name in scores if any(map(_shows_decimal_comma, cells[name]))}

    def entry(place: str, fields: Mapping[str, Any]) -> Entry:
        numbers = {
            name: number
            for column, name in names.items()
            if (number := _number(fields.get(column), place, column, column in with_commas)) is not None
        }
        id = None if is_blank(fields.get("id")) else as_text(fields["id"]).strip()
        key = _whole(fields, "row", place) if "row" in columns else id or ""
        sample = _whole(fields, "sample", place) if "sample" in columns else None
        return Entry(place, key, sample, numbers, [str(fields["point"])] if "point" in fields else (), id=id)

    description = f"the column {scores[0]} of an imported table" if len(scores) == 1 else "an imported table"
    unused = [name for name in cells if name not in scores]
    return ResultFile(file.stem, description, [entry(*row) for row in rows], unused=unused)


def _is_a_runs_column(name: str) -> bool:
    return name in SCHEMA.names or bool(_SETTING.fullmatch(name))


def _holds_numbers(values: Sequence[Any]) -> bool:
    """Whether at least half do. A stray word among them is then an error, and drops no column."""
    given = (str(value).strip().lower() for value in values if not is_blank(value))
    votes = Counter(
        text in _WORDS or bool(_NUMBER_LIKE.fullmatch(text) and not _DATE.fullmatch(text))
        for text in given
        if text not in _NO_SCORE
    )
    return votes[True] >= max(1, votes[False])


def _shows_decimal_comma(value: Any) -> bool:
    text = str(value).strip()
    return bool(_DECIMAL_COMMA.fullmatch(text) and not _THOUSANDS.fullmatch(text))


def _number(value: Any, place: str, column: str, has_decimal_commas: bool = False) -> float | None:
    text = str(value).strip().lower()
    if is_blank(value) or text in _NO_SCORE:
        return None
    if has_decimal_commas:
        text = text.replace(",", ".")
    elif _THOUSANDS.fullmatch(text):
        raise SettingsError(
            f"--from {place}: {value} may have a decimal comma or thousands. Write it with a point."
        )
    try:
        number = float(_WORDS.get(text, text))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise SettingsError(f"--from {place}: {column} is {value!r:.40}, which is no finite number.")
    return number


def _whole(fields: Mapping[str, Any], column: str, place: str) -> int:
    number = _number(fields.get(column), place, column)
    if number is None or not number.is_integer():
        raise SettingsError(f"--from {place}: {column} must be a whole number, counted from 0.")
    return int(number)
