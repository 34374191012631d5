"""What the protocol assumes of a disk and of a bucket."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from jobs.store import open_store
from jobs.store.base import ObjectChanged
from jobs.store.leases import WorkerId
from jobs.store.once import do_once


def race(call, racers=8):
    start = threading.Barrier(racers)

    def run(number):
        start.wait()
        return call(number)

    with ThreadPoolExecutor(racers) as threads:
        return list(threads.map(run, range(racers)))


def test_one_racer_creates_and_at_most_one_replaces(store):
    for turn in range(10):
        key = f"folder/{turn}"
        created = race(lambda number, key=key: store.create(key, b"made by %d" % number))
        (winner,) = (number for number, version in enumerate(created) if version)
        seen = store.stat(key)
        assert (store.get(key), seen.version) == (b"made by %d" % winner, created[winner])
        replaced = race(lambda number, key=key, seen=seen: store.replace(key, b"next by %d" % number, seen))
        winners = [b"next by %d" % number for number, version in enumerate(replaced) if version]
        assert [store.get(key)] == (winners or [b"made by %d" % winner])


def test_listings_hide_what_is_hidden_and_names_stay_as_they_are(store):
    folder = store / "a b#%[x]=é"
    for key in ("x/1", "x/.2", ".y/3", "4"):
        folder.make_folder(os.path.dirname(key))
        folder.put(key, b"abc")
    assert (folder.names(), list(folder.stats()), sorted(folder.walk())) == (["4", "x"], ["4"], ["4", "x/1"])
    assert (folder.get("4", range(1, 99)), folder.get("5"), folder.stat("x")) == (b"bc", None, None)
    folder.delete(["4", "5"])
    folder.delete_tree("x")
    assert folder.names() == []


def test_an_open_file_never_gives_the_bytes_of_its_successor(store):
    store.put("key", b"old" * 100_000)
    file, seen = store.open("key")
    assert file.read(3) == b"old"
    assert store.replace("key", b"new" * 100_000, seen)
    with file:
        try:
            assert set(file.read()) == set(b"old")
        except ObjectChanged:
            assert not store.local_path


def test_a_paused_replace_cannot_undo_a_later_one(tmp_path, monkeypatch):
    store, rename = open_store(tmp_path), os.replace
    store.put("key", b"first")
    seen = store.stat("key")

    def overtaken(*paths):
        monkeypatch.setattr(os, "replace", rename)
        assert store.replace("key", b"newer", seen)
        rename(*paths)

    monkeypatch.setattr(os, "replace", overtaken)
    assert store.replace("key", b"stale", seen) is None
    assert (store.get("key"), os.listdir(tmp_path)) == (b"newer", ["key"])


def test_a_link_whose_answer_nfs_lost_counts_as_made(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: [link(*paths) for _ in range(2)])
    assert open_store(tmp_path).create("key", b"mine")


def test_a_stale_nfs_handle_is_opened_again(tmp_path, monkeypatch):
    (tmp_path / "key").write_bytes(b"there")
    faults = [OSError(errno.ESTALE, "Stale file handle")]

    def stale_once(*arguments):
        if faults:
            raise faults.pop()
        return open(*arguments)

    monkeypatch.setattr("jobs.store.disk.open", stale_once, raising=False)
    assert open_store(tmp_path).get("key") == b"there"


def test_bytes_reach_the_disk_before_they_get_their_name(tmp_path, monkeypatch):
    calls = []
    for name in ("fsync", "link", "replace"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, name=name, real=real: calls.append(name) or real(*args))
    store = open_store(tmp_path)
    store.create("key", b"first")
    store.replace("key", b"second", store.stat("key"))
    assert calls == ["fsync", "link", "fsync", "fsync", "replace", "fsync"]


def test_shared_tasks_are_done_once_and_taken_from_a_dead_holder(store):
    done = []
    tasks = {f"task-{n}": lambda n=n: done.append(n) or n * n for n in range(12)}
    store.put("task-3.lock", f"{WorkerId.new(60)._replace(started=0)} nonce".encode())
    results = race(lambda _: do_once(store, tasks, lease_seconds=60), racers=3)
    assert results == [{f"task-{n}": n * n for n in range(12)}] * 3
    assert sorted(n for n in done if n != 3) == [n for n in range(12) if n != 3]
    store.put("late.lock", b"token-elsewhere-1-1-500 never-renewed")
    assert do_once(store, {"late": lambda: 1}, lease_seconds=0.2) == {"late": 1}
