"""A cache of every part's footer, in a few objects, so that nobody has to open every file.

Writers may undo each other's changes. That costs only the reading of those footers again.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from jobs.store.base import Store
from jobs.store.parts import Footer
from jobs.store.tally import Tally


class PartSummary(NamedTuple):
    version: str  # Of the file that this describes.
    log_end: int = 0
    read_from: str = ""
    tally: Tally = Tally()
    is_damaged: bool = False

    @classmethod
    def of(cls, version: str, footer: Footer) -> "PartSummary":
        return cls(version, footer.log_end, footer.read_from, footer.tally)


class Catalog:
    def __init__(self, folder: Store) -> None:
        self._folder = folder

    def read(self) -> dict[str, PartSummary]:
        """By chunk."""
        return {
            chunk: PartSummary(version, log_end, read_from, Tally(*tally), is_damaged)
            for page in self._folder.map(self._page, self._folder.names())
            for chunk, (version, log_end, read_from, tally, is_damaged) in page.items()
        }

    def update(self, summaries: Mapping[str, PartSummary]) -> None:
        pages: dict[str, dict[str, PartSummary]] = defaultdict(dict)
        for chunk, summary in summaries.items():
            # Neighbours are on different pages, since they are published at about the same time.
            number = sum(map(int, chunk.split("_")))
            pages[f"{number // 16_384}-{number % 8}.json"][chunk] = summary

        def write(name: str) -> None:
            self._folder.put(name, json.dumps(self._page(name) | pages[name], separators=(",", ":")).encode())

        with suppress(OSError):  # Whoever only reads a run may have no right to write.
            self._folder.map(write, list(pages))

    def _page(self, name: str) -> dict[str, Any]:
        with suppress(ValueError):
            return dict(json.loads(self._folder.get(name) or b""))
        return {}
