"""Work that one process does for all: indexing a file, hashing a checkpoint, checking an input."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from jobs.store.base import Store, unique_name
from jobs.store.leases import WorkerId

_THREADS = 8
_PENDING = object()


def do_here(tasks: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Each task's result, with no help from other processes."""
    return dict(zip(tasks, _in_threads(lambda name: tasks[name](), list(tasks)), strict=True))


def do_once(folder: Store, tasks: Mapping[str, Callable[[], Any]], lease_seconds: float) -> dict[str, Any]:
    """Each task's result, which is JSON. Processes that ask at the same time share the tasks out.

    A task whose process dies or stalls is done again, so it must be safe to do twice.
    """
    folder.make_folder()
    me = WorkerId.new(lease_seconds)
    results: dict[str, Any] = {}
    watched: dict[str, tuple[bytes, float]] = {}

    def attempt(name: str) -> Any:
        lock = f"{name}.lock"
        if (result := _stored(folder, name)) is not _PENDING:
            return result
        if folder.create(lock, f"{me} {unique_name()}".encode(), durable=False):
            with _holding(folder, lock, me):
                if (result := _stored(folder, name)) is _PENDING:
                    folder.put(name, json.dumps(result := tasks[name]()).encode())
            return result
        holder = folder.get(lock) or b""
        if watched.get(name, (None,))[0] != holder:
            watched[name] = holder, time.monotonic()
        has_exited = holder and WorkerId.parse(holder.split()[0].decode()).has_exited()
        if has_exited or time.monotonic() - watched[name][1] > lease_seconds:
            folder.delete([lock])
        return _PENDING

    pause = 0.02
    while pending := [name for name in tasks if name not in results]:
        found = _in_threads(attempt, pending)
        results |= {
            name: result for name, result in zip(pending, found, strict=True) if result is not _PENDING
        }
        if len(results) < len(tasks):
            time.sleep(pause := min(pause * 1.5, me.renewal_seconds))
    return results


def _in_threads(call: Callable[[str], Any], names: list[str]) -> list[Any]:
    if len(names) < 2:  # One task stays on this thread, where Ctrl-C can end it.
        return [call(name) for name in names]
    threads = ThreadPoolExecutor(_THREADS)
    try:
        return list(threads.map(call, names))
    finally:
        threads.shutdown(cancel_futures=True)


def _stored(folder: Store, name: str) -> Any:
    with suppress(ValueError):
        return json.loads(folder.get(name) or b"")
    return _PENDING


@contextmanager
def _holding(folder: Store, lock: str, me: WorkerId) -> Iterator[None]:
    done = threading.Event()

    def renew() -> None:
        while not done.wait(me.renewal_seconds):
            with suppress(OSError):
                folder.put(lock, f"{me} {unique_name()}".encode())

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        done.set()
        renewing.join()
        folder.delete([lock])
