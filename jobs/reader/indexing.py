"""Indexing an input's files, each once, and opening the input of a stored run."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs.reader import open_source
from jobs.reader.chat_fields import ChatRules
from jobs.reader.digest import digest_of
from jobs.reader.layout import Input, Layout, arrange
from jobs.reader.rows import FileIndex, InputFile, Source
from jobs.reader.settings import NO_COLUMN, DataSettings
from jobs.store import Run
from jobs.store.manifest import fingerprint_of
from jobs.store.once import do_here
from prompt_utils.errors import SettingsError
from prompt_utils.presets import Preset, find_preset

Tasks = Mapping[str, Callable[[], Any]]
# Less than this is indexed sooner than workers could agree on who does it.
_SHARED_BYTES, _SHARED_FILES = 32 << 20, 16


class Indexer:
    """An opened input. A sweep's points share one, so that it indexes each file once for all."""

    def __init__(self, data: DataSettings, prompt: str | None, preset: Preset, chat: ChatRules) -> None:
        self.source: Source = open_source(data, prompt, preset.takes_images, preset.draws, chat)
        settings = asdict(data) | {"path": None, "limit": None, "fetch_urls": None, "revision": None}
        settings["mask_column"] = data.condition_columns.get("mask")
        self._reading = fingerprint_of([settings, prompt, preset.takes_images, asdict(chat), _reader_code()])
        self._place = fingerprint_of([data.path, data.image_root])
        self._indexes: dict[str, FileIndex] = {}

    @property
    def has_ids(self) -> bool:
        return self.source.columns.get("id") != "(row number)"

    def input(
        self, earlier: Layout | None = None, attempt: str = "", share: Callable[[Tasks], Any] = do_here
    ) -> Input:
        """The files as they are today, numbered so that the rows of an earlier layout keep their places."""
        before = earlier.files if earlier else {}
        keys, to_index = {}, {}
        for file in self.source.files:
            old = before.get(file.name)
            keys[file.name] = key = fingerprint_of([self._reading, file.name, file.stamp, old and old.digest])
            if earlier and old and (old.stamp, earlier.reading) == (file.stamp, self._reading):
                self._indexes[key] = old
            elif key not in self._indexes:
                to_index[f"index-{key}"] = file
        tasks = {name: functools.partial(self._index, f, before.get(f.name)) for name, f in to_index.items()}
        is_large = len(tasks) > _SHARED_FILES or sum(file.size for file in to_index.values()) > _SHARED_BYTES
        for name, fields in (share if is_large else do_here)(tasks).items():
            self._indexes[name.removeprefix("index-")] = FileIndex(**fields)
        files = {name: self._indexes[key] for name, key in keys.items()}
        segments = arrange(list(files.values()), earlier.segments if earlier else ())
        if not segments:
            raise SettingsError("data.path holds no rows.")
        return Input(self.source, Layout(self._reading, self._place, attempt, files, segments))

    def _index(self, file: InputFile, previous: FileIndex | None) -> dict[str, Any]:
        return vars(self.source.index(file, previous))


@functools.cache
def _reader_code() -> str:
    """Another release may read a file otherwise, so it trusts no index and compares the rows again."""
    return digest_of(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))


def stored_layout(run: Run) -> Layout | None:
    data = run.work.get(run.LAYOUT)
    return Layout.decode(data) if data else None


def reopen_input(run: Run, **changes: Any) -> Input:
    """As it is today, which for a given record `hashing.difference` tells from what it was."""
    settings = run.manifest.settings
    data = DataSettings(**run.manifest.data | changes)
    data.mask_column = data.mask_column or NO_COLUMN  # The run has shown what it does without one.
    preset = find_preset(settings["modality"], "auto")
    chat = ChatRules(overridden=tuple(run.manifest.overridden_fields))
    return Indexer(data, settings.get("prompt"), preset, chat).input(stored_layout(run))
