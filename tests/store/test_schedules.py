"""The real claim code under seeded schedules: workers pause, die and lose their leases at any store call."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pytest
from greenlet import getcurrent, greenlet

from jobs.store import Run, Store, progress_of
from jobs.store.base import Stat
from jobs.store.claims import Claim
from jobs.store.parts import decode_part
from jobs.store.schema import keys_of
from tests.store.support import batch, join, new_run

ROWS = 3
NOW = 2.0**40  # By any clock, a lease holds until the schedule takes it away.
PART = "model://run/data/train-000000.parquet"


class World:
    """A bucket's objects. Each call on them is one atomic step, before which any other worker may run."""

    def __init__(self):
        self.objects, self.versions, self.scheduler = {}, itertools.count(), getcurrent()

    def step(self):
        if getcurrent() is not self.scheduler:
            self.scheduler.switch()

    def write(self, path, data):
        self.objects[path] = bytes(data), str(next(self.versions))
        return self.objects[path][1]


class ModelStore(Store):
    world = None

    def _find(self, key):
        self.world.step()
        return self.world.objects.get(f"{self}/{key}")

    def map(self, call, items):
        return [call(item) for item in items]

    def get(self, key, span=None):
        found = self._find(key)
        return found and (found[0][span.start : span.stop] if span else found[0])

    def stat(self, key):
        found = self._find(key)
        return found and Stat(len(found[0]), NOW, found[1], found[1])

    def open(self, key):
        if (found := self._find(key)) is None:
            raise FileNotFoundError(key)
        return pa.BufferReader(found[0]), Stat(len(found[0]), NOW, found[1], found[1])

    def names(self, folder=""):
        self.world.step()
        prefix = f"{self}/{folder}".rstrip("/") + "/"
        below = (path.removeprefix(prefix) for path in self.world.objects if path.startswith(prefix))
        return sorted({path.split("/")[0] for path in below})

    def stats(self, folder=""):
        found = {name: self.stat(f"{folder}/{name}".lstrip("/")) for name in self.names(folder)}
        return {name: stat for name, stat in found.items() if stat}

    def create(self, key, data, durable=True):
        return None if self._find(key) else self.world.write(f"{self}/{key}", data)

    def replace(self, key, data, seen):
        found = self._find(key)
        return self.world.write(f"{self}/{key}", data) if found and found[1] == seen.identity else None

    def put(self, key, data):
        self.world.step()
        self.world.write(f"{self}/{key}", data)

    def delete(self, keys):
        for key in keys:
            self.world.step()
            self.world.objects.pop(f"{self}/{key}", None)

    walk = delete_tree = None


def work(run, worker, chance, saved, fails=0.3):
    """Claim the chunk and do what is missing or failed. Each worker's text is unlike any other's."""
    if (claim := Claim.take(run, run.grid.named("000000"), worker)) is None:
        return
    last = None
    for row, _ in (keys := claim.keys_to_do(retry=True, attempt=worker.token)):
        is_good = chance.random() >= fails
        records = batch(row, text=worker.token) if is_good else batch(row, error="no", failed_in=worker.token)
        if (row, 0) == keys[-1] and chance.random() < 0.5:
            last = records
        elif not claim.save(records):
            break
        elif is_good and has_lease(run, worker):
            saved.add(row)
        if fails and chance.random() < 0.1:
            return claim.release()
    claim.publish(last)


def has_lease(run, worker):
    return f"{run.work}/workers/{worker}" in ModelStore.world.objects


def published(run):
    data, _ = ModelStore.world.objects.get(PART, (None, None))
    batches = decode_part(data, run.manifest.id).batches if data else ()
    pairs = [pair for each in batches for pair in zip(keys_of(each), each["text"].to_pylist(), strict=True)]
    assert len(pairs) == len(dict(pairs))
    return {row: text for (row, _), text in pairs if text}


def play(seed, seen):
    chance, saved = random.Random(seed), set()
    ModelStore.world = world = World()
    run = new_run(ModelStore("model://run"), ROWS)
    workers, final, version = {}, {}, None

    def start():
        worker = join(run)
        asked = Run(run.directory, replace(run.manifest, rows=chance.randint(1, ROWS)))  # As with data.limit.
        workers[worker] = greenlet(lambda: work(asked, worker, chance, saved))

    for _ in range(chance.randint(3, 6)):
        start()
        while workers and chance.random() > 0.25:
            worker = chance.choice(list(workers))
            for _ in range(chance.choice([1, 2, 5, 12, 30])):  # The others are paused meanwhile.
                workers[worker].switch()
                if version != (version := world.objects.get(PART, (None, None))[1]):
                    now = published(run)
                    assert now.items() >= final.items(), "a published row was lost or changed"
                    seen["repairs"] += bool(final)
                    final = now
                if workers[worker].dead:
                    break
            fate = chance.random()
            if workers[worker].dead or fate < 0.4:  # It has ended, or its lease runs out while it is paused.
                run.leases.withdraw(worker)
            if workers[worker].dead or fate < 0.08:  # Or it is killed.
                seen["kills"] += not workers.pop(worker).dead
    for worker in workers:
        run.leases.withdraw(worker)

    good = {record["row"] for record in run.records(["row", "text"]) if record["text"]}
    assert good >= saved, "a row that its holder had saved is hidden"
    assert progress_of(run).done == len(good)
    work(run, join(run), chance, saved, fails=0)
    whole = published(run)
    assert whole.items() >= final.items() and len(whole) == ROWS
    for paused in workers.values():  # Even now, they can change nothing.
        while not paused.dead:
            paused.switch()
            seen["late steps"] += 1
    assert published(run) == whole


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.slow)])
def test_no_schedule_loses_or_changes_a_row(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            play(seed, seen)
        except AssertionError as error:
            raise AssertionError(f"With seed {seed}: {error}") from error
    assert all(seen[event] > len(seeds) / 10 for event in ("repairs", "kills", "late steps")), seen
