"""Starting a job from the overrides that its command line would take."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from genbatch.results import Run, StrPath, Sweep, as_location, open_run, open_sweep
from jobs.launchers.launch import launch
from jobs.plan.points import Invocation, expand
from jobs.reader.python_rows import save_rows
from prompt_utils.errors import SettingsError


class JobFailed(RuntimeError):
    """A job ended early. Its finished rows are in `directory`, and the same call resumes it."""

    def __init__(self, message: str, directory: Path | str) -> None:
        super().__init__(message)
        self.directory = directory


def generate(*overrides: str, data: Iterable[Any] | None = None, config_dirs: Sequence[StrPath] = ()) -> Run:
    """Run or resume a job, and wait for it. Failed rows raise nothing: see `Run.progress`.

    `data` stands in for `data.path`: a list of prompts or dicts, a DataFrame or a `datasets.Dataset`.
    """
    return open_run(_launch(overrides, data, config_dirs, is_sweep=False))


def sweep(*overrides: str, data: Iterable[Any] | None = None, config_dirs: Sequence[StrPath] = ()) -> Sweep:
    """The same with `-m`: one run for each combination of comma-separated values."""
    return open_sweep(_launch(overrides, data, config_dirs, is_sweep=True))


def _with_rows(overrides: Sequence[str], rows: Iterable[Any]) -> list[str]:
    if any(override.lstrip("+").startswith("data.path=") for override in overrides):
        raise SettingsError("data= and data.path each give the rows. Keep one of them.")
    # The saved file lies elsewhere, and the rows' relative paths start here. A later override wins.
    places = {"data.path": save_rows(rows), "data.image_root": Path.cwd()}
    quoted = (
        f"++{key}={QuotedString(str(path), Quote.single).with_quotes()}" for key, path in places.items()
    )
    return [*quoted, *overrides]


def _launch(
    overrides: Sequence[str], rows: Iterable[Any] | None, config_dirs: Sequence[StrPath], *, is_sweep: bool
) -> Path | str:
    if not all(isinstance(override, str) for override in overrides):
        raise TypeError(
            'Pass each override as its own string, as in generate("modality=text2img", "samples=4").'
        )
    arguments = list(overrides) if rows is None else _with_rows(overrides, rows)
    invocation = Invocation(arguments, is_sweep, [Path(folder).resolve() for folder in config_dirs])
    config = expand(invocation)[0].config
    if config.dry_run or config.launcher == "slurm":
        raise SettingsError("dry_run and launcher=slurm leave no results to return. Use `genbatch generate`.")
    launched = launch(invocation)
    message = "\n".join(launched.errors) or "The job did not finish."
    if launched.exit_code > 128:
        raise KeyboardInterrupt
    if launched.exit_code == 2:
        raise SettingsError(message)
    if launched.exit_code == 1:
        raise JobFailed(message, as_location(launched.directory))
    return as_location(launched.directory)
