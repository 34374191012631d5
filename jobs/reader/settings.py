"""The `data.*` settings."""

from dataclasses import dataclass


@dataclass
class DataSettings:
    """Where the rows are and how to read them. All but `path`, `image_root` and `limit` are fingerprinted."""

    path: str | None = None
    split: str | None = None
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
