"""Claims save work; commits keep it right.

A claim is the one folder inside `.work/claims/CHUNK/`, named after its holder. Taking it over is a
rename, which only one contender can win and which inherits the journals. It also fences the old holder,
whose paths all lead through the old name, so that it can publish nothing more.
"""

import errno
import shutil
import struct
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from jobs.store import Run
from jobs.store.files import names_in, publish, unique_name
from jobs.store.journal import SUFFIX, Journal, read_journal
from jobs.store.parts import read_part, write_part
from jobs.store.presence import Presence, last_seen
from pipelines.contract import Key

_KEY = struct.Struct("<qq")
_NOBODY = "released"


class Claim:
    def __init__(self, run: Run, chunk: int, folder: Path) -> None:
        self.run, self.chunk, self._folder = run, chunk, folder
        stem = f"{len(run.journals(chunk)):06d}-{unique_name()}"
        self._journal = Journal(folder / f"{stem}{SUFFIX}")
        self._started = (folder / f"{stem}.started").open("xb", buffering=0)

    @property
    def is_held(self) -> bool:
        return self._folder.exists()

    def note_start(self, key: Key) -> None:
        """Leaves evidence against the sample, should the process die while an engine has it."""
        self._started.write(_KEY.pack(*key))

    def starts(self) -> Counter[Key]:
        """How many holders died after starting each sample."""
        logs = (path.read_bytes() for path in self._folder.glob("*.started"))
        return Counter(
            key for log in logs for key in _KEY.iter_unpack(log[: len(log) - len(log) % _KEY.size])
        )

    def append(self, batch: pa.RecordBatch) -> None:
        self._journal.append(batch)

    def commit(self) -> None:
        """Publish the chunk's file, keeping every good row of the one that it replaces, and end the claim."""
        part, staged = self.run.part(self.chunk), self._folder / f"{unique_name()}.parquet"
        self._close()
        batches = [batch for path in self.run.journals(self.chunk) for batch in read_journal(path)]
        if batches:
            is_repair = part.exists()
            try:
                write_part(staged, (self._mapped(part) if is_repair else []) + batches)
                publish(staged, part, replace=is_repair)
            finally:
                staged.unlink(missing_ok=True)
        del batches  # NFS cannot remove a folder while its files are mapped.
        shutil.rmtree(self._folder.rename(self.run.claims / f".{unique_name()}"), ignore_errors=True)
        with suppress(OSError):
            self._folder.parent.rmdir()

    def release(self, *, blameless: bool) -> None:
        """Let anyone continue at once."""
        with suppress(OSError):
            self._started.close()
            if blameless:
                Path(self._started.name).unlink()
            self._folder.rename(self._folder.with_name(f"{_NOBODY}.{unique_name()}"))

    def _close(self) -> None:
        self._journal.close()
        self._started.close()

    def _mapped(self, part: Path) -> list[pa.RecordBatch]:
        """Through a scratch journal, so that a large part never has to fit in memory."""
        path = self._folder / f"{unique_name()}.scratch"
        scratch = Journal(path)
        try:
            for batch in read_part(part):
                scratch.append(batch)
            return list(read_journal(path, verify=False))
        finally:
            path.unlink()
            scratch.close()


def try_claim(run: Run, chunk: int, me: Presence) -> Claim | None:
    home = run.claims / str(chunk)
    mine = home / f"{me.worker}.{unique_name()}"
    try:
        if holders := names_in(home):
            if not _may_take_over(run, holders[0].partition(".")[0], me):
                return None
            (home / holders[0]).rename(mine)
        else:
            _create(home, mine.name)
        return Claim(run, chunk, mine)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ESTALE):
            return None  # Another contender won.
        raise


def _create(home: Path, name: str) -> None:
    staged = home.with_name(f".{unique_name()}")
    (staged / name).mkdir(parents=True)
    try:
        staged.rename(home)  # Fails if `home` holds a claim.
    except OSError:
        shutil.rmtree(staged)
        raise


def _may_take_over(run: Run, holder: str, me: Presence) -> bool:
    # A worker's name outlives its process, so its own claims are those of a predecessor that crashed.
    if holder == me.worker or (seen := last_seen(run.directory, holder)) is None:
        return True
    presence, renewed = seen
    return _now(run) - renewed > presence.lease_seconds


def _now(run: Run) -> float:
    """By the clock that stamps the leases, which is the file system's and no node's."""
    clock = run.work / "clock"
    clock.touch()
    with clock.open("rb"):
        return clock.stat().st_mtime
