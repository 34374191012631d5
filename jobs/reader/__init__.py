"""Turns what `data.path` names into rows. docs/inputs.md gives the rules."""

import os

import webencodings

from jobs.reader.rows import Source
from jobs.reader.settings import DataSettings
from jobs.reader.source import TableSource
from jobs.store import Run
from prompt_utils.errors import SettingsError

__all__ = ["open_source"]


def open_source(data: DataSettings, prompt: str | None, takes_images: bool, draws: bool) -> Source:
    """`prompt` is the only row when there is no `data.path`, and every row's prompt when there is."""
    _check(data, prompt)
    if data.path is None:
        if prompt is None or not prompt.strip():
            raise SettingsError("There is nothing to run. Give some text as prompt=, or set data.path.")
        if takes_images:
            raise SettingsError("This modality needs pictures. Set data.path to one, a folder or a table.")
        return TableSource(data, prompt, takes_images, draws)
    if run := Run.find_as_input(data.path):
        from jobs.reader.earlier import RunSource

        return RunSource(run, data, prompt, takes_images, draws)
    return TableSource(data, prompt, takes_images, draws)


def _check(data: DataSettings, prompt: str | None) -> None:
    shared = prompt if data.path is not None else None
    ways = {"prompt": shared, "data.prompt_column": data.prompt_column, "data.template": data.template}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise SettingsError(f"{' and '.join(given)} each say what the prompt is. Keep one of them.")
    if shared is not None and not shared.strip():
        raise SettingsError("prompt is empty. Give it some text, or leave it out to use the input's own.")
    if (data.width_column is None) != (data.height_column is None):
        raise SettingsError("Set both data.width_column and data.height_column, or neither.")
    if webencodings.lookup(data.encoding) is None:
        raise SettingsError(
            f"data.encoding={data.encoding} is unknown. Try windows-1252, gb18030 or shift_jis."
        )
    if (data.header_line or 0) < 0:
        raise SettingsError("data.header_line counts from 1, and is 0 for a table with no header.")
    if data.image_root is not None and not os.path.isdir(data.image_root):
        raise SettingsError(f"data.image_root={data.image_root} is not a folder.")
