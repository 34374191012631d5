"""The `data.*` settings."""

from dataclasses import dataclass, replace
from pathlib import Path

from prompt_utils.errors import SettingsError

# Settings that answer a question about how a file is read. Rows are compared one by one on resuming.
READING = ("comments", "header_line", "format", "ragged_rows", "footer_rows", "later_headers")


@dataclass
class DataSettings:
    """Where the rows are and how to read them. All but `path`, `image_root` and `limit` are fingerprinted."""

    path: str | None = None
    split: str | None = None  # Also a workbook's sheet, or the key of a list in a JSON object.
    subset: str | None = None  # A hub dataset's configuration.
    format: str | None = None  # For a file whose name does not tell.
    encoding: str = "utf-8"  # Of text without a byte-order mark.
    header_line: int | None = None  # 0 for a table with no header.
    prompt_column: str | None = None
    id_column: list[str] | None = None
    image_column: list[str] | None = None
    image_root: str | None = None
    template: str | None = None
    limit: int | None = None
    seed_column: str | None = None
    width_column: str | None = None
    height_column: str | None = None
    steps_column: str | None = None
    guidance_column: str | None = None
    negative_prompt_column: str | None = None
    fetch_urls: bool = False
    revision: str | None = None  # Of a hub dataset.
    comments: bool | None = None
    system_column: str | None = None
    template_file: str | None = None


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
