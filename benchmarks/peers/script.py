"""What every peer script does around its work. It imports nothing of genbatch's."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def read_rows(path: str | Path) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@contextmanager
def warm(out: str, samples: int) -> Iterator[Path]:
    """Times the work that follows loading, and reports it as genbatch does."""
    Path(out).mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    yield Path(out)
    print(f"Generated {samples} at {samples / (time.perf_counter() - start):.4f} samples/s")
