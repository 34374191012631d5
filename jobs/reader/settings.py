"""The `data.*` settings."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import webencodings

from pipelines.contract import CONDITIONS
from prompt_utils.errors import SettingsError

NO_COLUMN = "none"
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}
_CHOICES = {
    "comments": ("skip", "keep"),
    "later_headers": ("skip", "keep"),
    "ragged": ("keep", "rest"),
    "quotes": ("literal", "csv"),
    "delimiter": tuple(DELIMITERS),
}
# The answers to the reader's questions. They may change on resuming, since rows are compared one by one.
READING = (*_CHOICES, "footer_rows", "header_line", "format")


@dataclass
class DataSettings:
    """Where the rows are and how to read them."""

    path: str | None = None
    split: str | None = None  # Also a workbook's sheet, or the key of a list in a JSON object.
    subset: str | None = None  # A hub dataset's configuration.
    revision: str | None = None  # A hub dataset's branch, tag or commit.
    format: str | None = None  # For a file whose name does not tell.
    encoding: str = "utf-8"  # Of text without a byte-order mark.
    header_line: int | None = None  # 0 for a table with no header.
    footer_rows: int | None = None
    comments: str | None = None
    later_headers: str | None = None
    ragged: str | None = None
    quotes: str | None = None
    delimiter: str | None = None
    prompt_column: str | None = None
    system_column: str | None = None  # `none` leaves a `system` column unused.
    id_column: list[str] | None = None
    image_column: list[str] | None = None
    mask_column: str | None = None  # `none` leaves a `mask` column unused.
    control_column: str | None = None
    image_root: str | None = None
    template: str | None = None
    template_file: str | None = None
    limit: int | None = None
    seed_column: str | None = None
    width_column: str | None = None
    height_column: str | None = None
    steps_column: str | None = None
    guidance_column: str | None = None
    negative_prompt_column: str | None = None
    fetch_urls: bool = False

    @property
    def condition_columns(self) -> dict[str, str]:
        """By role, in the order of CONDITIONS."""
        named = {role: getattr(self, f"{role}_column") for role in CONDITIONS}
        return {role: name for role, name in named.items() if name not in (None, NO_COLUMN)}


def with_template_file(data: DataSettings) -> DataSettings:
    """The same settings, with the file's text as `template`."""
    if data.template_file is None:
        return data
    if data.template is not None:
        raise SettingsError("data.template and data.template_file each give the template. Keep one of them.")
    try:
        text = Path(data.template_file).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot read data.template_file={data.template_file}: {error}") from error
    return replace(data, template=text.removesuffix("\n"), template_file=None)


def check_settings(data: DataSettings, prompt: str | None) -> None:
    shared = prompt if data.path is not None else None
    ways = {"prompt": shared, "data.prompt_column": data.prompt_column, "data.template": data.template}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise SettingsError(f"{' and '.join(given)} each say what the prompt is. Keep one of them.")
    if shared is not None and not shared.strip():
        raise SettingsError("prompt is empty. Give it some text, or leave it out to use the input's own.")
    if data.template and os.path.isfile(os.path.expanduser(data.template)):
        raise SettingsError(
            f"data.template={data.template} would give every row that name as its prompt. "
            f"To use the file's text, set data.template_file={data.template}."
        )
    if (data.width_column is None) != (data.height_column is None):
        raise SettingsError("Set both data.width_column and data.height_column, or neither.")
    if webencodings.lookup(data.encoding) is None:
        raise SettingsError(
            f"data.encoding={data.encoding} is unknown. Try windows-1252, gb18030 or shift_jis."
        )
    if (data.header_line or 0) < 0:
        raise SettingsError("data.header_line counts from 1, and is 0 for a table with no header.")
    if (data.footer_rows or 0) < 0:
        raise SettingsError("data.footer_rows counts the rows below a table, and is 0 if it has none.")
    for name, choices in _CHOICES.items():
        if (value := getattr(data, name)) not in (None, *choices):
            raise SettingsError(f"data.{name}={value} is not one of {', '.join(choices)}.")
