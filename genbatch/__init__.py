"""Run generation jobs and read their results from Python. docs/python-api.md has examples."""

from genbatch.launching import JobFailed, generate, sweep
from genbatch.results import Run, Sweep, open_run, open_sweep
from prompt_utils.errors import SettingsError

__all__ = ["JobFailed", "Run", "SettingsError", "Sweep", "generate", "open_run", "open_sweep", "sweep"]
