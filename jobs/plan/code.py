"""The code that computes a run's results: its engines' libraries, our wording and a user's own class."""

import functools
import importlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata

import xxhash

from jobs.plan.own_code import own_code
from jobs.store import Run
from jobs.store.manifest import fingerprint_of, minor_release
from pipelines.engines import is_users_class
from pipelines.settings import Task
from pipelines.topology import steps_of
from prompt_utils.errors import SettingsError

Code = dict[str, str]
_OUR_PACKAGES = ("genbatch", "jobs", "pipelines", "prompt_utils")


def code_of(task: Task) -> Code:
    code: Code = {}
    for step in steps_of(task):
        code |= {name: minor_release(each) for name, each in versions_of(step.kind.computes_with).items()}
        if wording := step.kind.wording(step.task):
            code["the built-in instruction"] = fingerprint_of(wording)[:8]
        if is_users_class(step.engine):
            code[f"the code of {step.engine}"] = _source_hash(step.engine)
    return code


def versions_of(distributions: Iterable[str]) -> dict[str, str]:
    return {name: version for name in distributions if (version := _version(name))}


@functools.cache
def _version(distribution: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


@functools.cache
def _source_hash(engine: str) -> str:
    module = engine.partition(":")[0] if ":" in engine else engine.rpartition(".")[0]
    hashes = sorted(xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in own_code(module, _OUR_PACKAGES))
    return fingerprint_of(hashes)[:8]


def forget_code() -> None:
    """Files may change between two jobs of one notebook."""
    importlib.invalidate_caches()
    _version.cache_clear()
    _source_hash.cache_clear()


def code_changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    shared = sorted(before.keys() & now.keys())
    return [
        f"  {name}: {before[name]} in the run, {now[name]} now"
        for name in shared
        if before[name] != now[name]
    ]


def require_same_code(run: Run, code: Code) -> None:
    if changes := code_changes(list(run.manifest.code.values())[-1], code):
        advice = (
            "Restore it, or add accept_new_code=true to go on. Each sample records the code that made it."
        )
        raise SettingsError("\n".join([f"{run.directory} was generated with other code:", *changes, advice]))
