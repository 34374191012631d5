"""What every engine does when memory runs out: it halves its batch, and fails only a row that is alone."""

from pipelines.engines.devices import is_out_of_memory


def too_big(advice: str) -> str:
    return f"out of memory: the row does not fit alone. {advice}"


class BatchLimit:
    """The most rows to run at once."""

    def __init__(self, wanted: int) -> None:
        self.size = self._wanted = wanted

    def halve(self, rows: int) -> None:
        """Memory ran out with this many."""
        self.size = max(1, min(self.size, rows) // 2)

    def restore(self) -> None:
        """A row has failed alone. It was to blame, so the batch need not stay small."""
        self.size = self._wanted


class MemoryWatch:
    """Swallows an out-of-memory error. Recover after the block: the traceback holds the step's tensors."""

    ran_out = False

    def __enter__(self) -> "MemoryWatch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.ran_out = isinstance(error, RuntimeError | MemoryError) and is_out_of_memory(error)
        return self.ran_out
