"""Where runs are kept. Only this package knows a run's paths. docs/run-directory.md gives the format.

A version or a stamp comes from a file's size and time, and is cheap. A hash or a digest comes from its
contents. A fingerprint is the hash of some settings.
"""

from jobs.store.base import Store
from jobs.store.locations import open_store
from jobs.store.manifest import Manifest
from jobs.store.progress import Progress, progress_of
from jobs.store.run import Run, find_runs
from jobs.store.schema import SCHEMA

__all__ = ["SCHEMA", "Manifest", "Progress", "Run", "Store", "find_runs", "open_store", "progress_of"]
