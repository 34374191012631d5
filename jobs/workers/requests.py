"""From a row to the request for each of its samples."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields

from PIL.Image import Image

from jobs.reader.rows import ImageRef, Row
from jobs.store import Run
from pipelines.contract import Key, Request, Result
from pipelines.hardware import usable_cores
from pipelines.topology import Step, after_thinking
from prompt_utils.errors import RowError

_ROWS_AHEAD = 4
_THOUGHT_COLUMNS = [field.name for field in fields(Result) if field.name not in ("key", "image", "size")]


def seed_for(job_seed: int, row: Row, sample: int) -> int:
    """Odd strides keep a row's samples, and the same sample of all rows, apart in the low 32 bits."""
    base, index = (job_seed, row.index) if row.seed is None else (row.seed, 0)
    return (base + (index * 0x9E3779B1 + sample * 0x85EBCA6B) % 2**31) % 2**63


def image_refs(row: Row, sample: int) -> Sequence[ImageRef]:
    return (row.earlier and row.earlier[sample % len(row.earlier)].images) or row.images


def load_images(refs: Sequence[ImageRef]) -> list[Image]:
    return [ref.load() for ref in refs]


def with_images(samples: Iterable[tuple[Row, int]]) -> Iterator[tuple[Row, int, Future[list[Image]]]]:
    """Decodes a few rows ahead of the engine, and once for all of a row's samples."""
    ahead: deque[tuple[Row, int, Future[list[Image]]]] = deque()
    last: tuple[Sequence[ImageRef], Future[list[Image]]] | None = None
    with ThreadPoolExecutor(min(_ROWS_AHEAD, len(usable_cores()))) as decoders:
        for row, sample in samples:
            refs = image_refs(row, sample)
            if last is None or last[0] != refs:
                last = refs, decoders.submit(load_images, refs)
            ahead.append((row, sample, last[1]))
            if len(ahead) > _ROWS_AHEAD:
                yield ahead.popleft()
        yield from ahead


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
        self._results: dict[Key, Result] = {}

    def __getitem__(self, key: Key) -> Result:
        if key not in self._results:
            columns = ["row", "sample", "width", "height", *_THOUGHT_COLUMNS]
            self._results = {}
            for record in self._run.chunk_table(key[0] // self._run.manifest.chunk_size, columns).to_pylist():
                found, size = (
                    (record.pop("row"), record.pop("sample")),
                    (record.pop("width"), record.pop("height")),
                )
                self._results[found] = Result(found, size=size if size[0] else None, **record)
        return self._results[key]


def build_request(
    row: Row, sample: int, seed: int, images: Sequence[Image], thought: Result | None, steps: Sequence[Step]
) -> Request:
    request = Request(
        (row.index, sample), seed, row.prompt, images, row.messages, None, row.overrides, row.rich_inputs
    )
    if thought:
        return after_thinking(request, thought)
    if row.rich_inputs and (dropped := row.rich_inputs.keys() - steps[0].kind.rich_inputs):
        raise RowError(
            f"unsupported input: the {steps[0].engine} engine would drop {', '.join(sorted(dropped))}"
        )
    return request
