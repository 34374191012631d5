"""Chooses the table for what `data.path` names."""

from pathlib import Path

from jobs.reader.formats.json_lines import JsonLines
from jobs.reader.formats.table import Table
from jobs.reader.formats.text import TextLines
from jobs.reader.settings import DataSettings


def open_table(data: DataSettings, has_prompt: bool) -> Table:
    path = Path(str(data.path))
    return (TextLines if path.suffix == ".txt" else JsonLines)(path, data.encoding)
