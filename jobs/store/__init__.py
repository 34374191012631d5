"""The run directory: its schema, manifest, journals and Parquet files."""

from jobs.store.manifest import Manifest
from jobs.store.run import Progress, Run, find_runs
from jobs.store.schema import SCHEMA

__all__ = ["SCHEMA", "Manifest", "Progress", "Run", "find_runs"]
