"""The `data.*` settings."""

from dataclasses import dataclass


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
