"""From a row to the request for each of its samples."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from PIL.Image import Image

from jobs.reader.hashing import pictures_hash, pictures_of, pictures_stamp, prompt_of
from jobs.reader.rows import ImageRef, InputChanged, Row
from jobs.store import Run
from jobs.store.claims import Claim
from pipelines.contract import Key, Request, Result
from pipelines.hardware import usable_cores
from pipelines.topology import Step, after_thinking
from prompt_utils.errors import RowError

_ROWS_AHEAD = 4
_THOUGHT_COLUMNS = [field.name for field in fields(Result) if field.name not in ("key", "image", "size")]


class Pictures(NamedTuple):
    images: list[Image]
    digest: str
    stamp: str | None


@dataclass(slots=True)
class PendingSample:
    """A claimed sample on its way through a worker."""

    claim: Claim
    row: Row
    key: Key
    seed: int
    runs_alone: bool  # It may have killed a worker.
    pictures: Future[Pictures] | None = None
    thought: Result | None = None  # An AR stage's result from another run.
    input_hash: str | None = None
    input_stamp: str | None = None
    device_seconds: float = 0.0
    failed_in: str | None = None  # The attempt that its failure belongs to, if that is not this one.


def seed_for(job_seed: int, row: Row, sample: int) -> int:
    """Odd strides keep a row's samples, and the same sample of all rows, apart in the low 32 bits."""
    base, index = (job_seed, row.index) if row.seed is None else (row.seed, 0)
    return (base + (index * 0x9E3779B1 + sample * 0x85EBCA6B) % 2**31) % 2**63


def load_pictures(refs: Sequence[ImageRef]) -> Pictures:
    stamp = pictures_stamp(refs)  # Taken first, so that a change during the reading shows as one.
    images = [ref.load() for ref in refs]
    return Pictures(images, pictures_hash(refs), stamp)


def prefetch_pictures(samples: Iterable[PendingSample]) -> Iterator[PendingSample]:
    """Decodes a few rows ahead of the engine, and once for all of a row's samples."""
    ahead: deque[PendingSample] = deque()
    last: tuple[Sequence[ImageRef], Future[Pictures]] | None = None
    with ThreadPoolExecutor(min(_ROWS_AHEAD, len(usable_cores()))) as decoders:
        for sample in samples:
            if not sample.runs_alone:
                refs = pictures_of(sample.row, sample.key[1])
                if last is None or last[0] != refs:
                    last = refs, decoders.submit(load_pictures, refs)
                sample.pictures = last[1]
            ahead.append(sample)
            if len(ahead) > _ROWS_AHEAD:
                yield ahead.popleft()
        while ahead:
            yield ahead.popleft()


def earlier_thought(row: Row, sample: int, steps: Sequence[Step]) -> Result | None:
    """What an earlier run, given as data, passes on to this sample."""
    if not row.earlier:
        return None
    earlier, key = row.earlier[sample % len(row.earlier)], (row.index, sample)
    if earlier.error is not None:
        return Result(key, error=earlier.error)
    if (thought := earlier.thought) is None or steps[0].task.ar:
        return None
    return Result(key, thought.think, thought.recaption, size=thought.size, warnings=earlier.warnings)


class SharedThoughts:
    """Looks up the AR results that a sweep's points share, with one chunk in memory."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._records: dict[Key, dict[str, Any]] = {}

    def of(self, sample: PendingSample) -> Result:
        if sample.key not in self._records:
            columns = ["row", "sample", "width", "height", "input_hash", *_THOUGHT_COLUMNS]
            table = self._run.chunk_table(self._run.grid.chunk_of(*sample.key), columns)
            self._records = {(record["row"], record["sample"]): record for record in table.to_pylist()}
        record = self._records[sample.key]
        if record["error"] is None and record["input_hash"] not in (None, sample.input_hash):
            raise InputChanged(f"{sample.row.place} has changed since its thought was written.")
        size = (record["width"], record["height"]) if record["width"] else None
        return Result(sample.key, size=size, **{name: record[name] for name in _THOUGHT_COLUMNS})


def build_request(
    row: Row, sample: int, seed: int, images: Sequence[Image], thought: Result | None, steps: Sequence[Step]
) -> Request:
    """`images` are those of `pictures_of`, loaded."""
    prompt, inputs = prompt_of(row, sample), len(images) - len(row.conditions)
    request = Request(
        (row.index, sample),
        seed,
        prompt,
        images[:inputs],
        row.messages,
        None,
        row.overrides,
        row.rich_inputs,
        row.chat_fields,
        **dict(zip(row.conditions, images[inputs:], strict=True)),
    )
    if row.chat_fields and (honoured := steps[0].kind.chat_fields) is not None:
        for name in row.chat_fields.keys() - honoured:
            raise RowError(f"unsupported input: the {steps[0].engine} engine would drop {name}")
    if thought:
        return after_thinking(request, thought)
    if row.rich_inputs and (dropped := row.rich_inputs.keys() - steps[0].kind.rich_inputs):
        raise RowError(
            f"unsupported input: the {steps[0].engine} engine would drop {', '.join(sorted(dropped))}"
        )
    return request
