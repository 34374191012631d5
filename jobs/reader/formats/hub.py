"""A dataset on the Hugging Face Hub, which `datasets` downloads into its cache once."""

from collections.abc import Iterator
from pathlib import Path

import datasets

from jobs.reader.formats.arrow import BATCH_ROWS, ArrowTable, RowGroup, groups_of
from jobs.reader.formats.table import unreadable_as_settings_error
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError


class HubDataset(ArrowTable):
    def __init__(self, data: DataSettings) -> None:
        self.name, self.folder = str(data.path), Path()
        self.path = Path(self.name)
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each load.
        with unreadable_as_settings_error(f"{data.path} as a file, a folder or a hub dataset"):
            loaded = datasets.load_dataset(data.path, data.subset, split=data.split)
        if isinstance(loaded, datasets.DatasetDict):
            if len(loaded) != 1:
                raise SettingsError(f"Choose a split of {data.path} with data.split: {', '.join(loaded)}.")
            (loaded,) = loaded.values()
        self._dataset = loaded.with_format("arrow")
        self.header = loaded.column_names
        self.paths = [Path(file["filename"]) for file in loaded.cache_files]

    def groups(self) -> Iterator[RowGroup]:
        return groups_of(batch for table in self._dataset.iter(BATCH_ROWS) for batch in table.to_batches())
