"""Choosing the size of a new run's chunks: small enough to feed every worker, and bounded in bytes."""

from jobs.reader.layout import Input
from jobs.store.chunks import Tier, plan_tiers
from pipelines.settings import Task

_FILE_BYTES = 480_000_000
_MOST_SAMPLES = 16_384
# Assumed where the settings do not say. Real PNGs take about half of their three bytes a pixel.
_USUAL_SIZE, _USUAL_TOKENS = (1536, 1536), 2048
_TOKEN_BYTES = 8  # A token's text is stored twice: raw, and without its tags.
_LOGPROB_BYTES = 20  # A token's text, id and log-probability.


def plan_chunks(task: Task, input: Input, rows: int, samples: int, workers: int) -> list[Tier]:
    layout = input.layout
    sample_bytes = 2 * sum(index.size for index in layout.files.values()) // layout.rows + 200
    if task.ar:
        own = next(input.read(range(1))).chat_fields  # The lines of a batch file mostly ask alike.
        rivals, tokens = own.get("logprobs", task.ar.logprobs), task.ar.max_tokens or _USUAL_TOKENS
        logprobs = 0 if rivals is None else 1 + rivals
        sample_bytes += (_TOKEN_BYTES + _LOGPROB_BYTES * logprobs) * max(tokens, own.get("max_tokens", 0))
    if task.dit:
        width, height = task.dit.fixed_size or _USUAL_SIZE
        sample_bytes += 3 * width * height
    # A file costs nothing beside a few pictures, but as much as hundreds of short replies.
    chunks, smallest = (1024, 4) if task.preset.draws else (128, 16)
    size = max(rows * samples // chunks, smallest)
    if workers > 1:
        chunks, size = max(chunks, 2 * workers), min(size, max(1, rows * samples // (2 * workers)))
    largest = max(1, min(_MOST_SAMPLES, _FILE_BYTES // sample_bytes))
    return plan_tiers(size, largest, samples, blocks=2 * chunks)
