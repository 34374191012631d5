"""From an engine's results to the columns that are stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from jobs.reader.hashing import prompt_of
from jobs.store.images import encode_image, is_blank
from jobs.store.schema import BLANK_IMAGE, UNSTORABLE, to_batch
from jobs.workers.requests import PendingSample
from pipelines.contract import Result
from prompt_utils.redaction import redact_urls, scrub

_AS_THEY_ARE = (
    "think",
    "recaption",
    "text",
    "reply",
    "prompt_tokens",
    "output_tokens",
    "probabilities",
    "token_logprobs",
    "tool_calls",
)


class Finished(NamedTuple):
    sample: PendingSample
    result: Result
    image: dict[str, Any] | None = None  # As it is stored.


@dataclass
class RecordMaker:
    image_format: str | None
    attempt: str
    code_hash: str
    secrets: Sequence[str] = field(repr=False)
    device_name: str | None = None

    def with_image(self, sample: PendingSample, result: Result) -> Finished:
        """Encoding is the slow part, so it has threads of its own."""
        image, result.image = result.image, None
        try:
            assert image
            stored = {"bytes": encode_image(image, self.image_format or "png"), "path": None}
            result.size = image.size
            result.warnings = [*result.warnings, BLANK_IMAGE] if is_blank(image) else result.warnings
        except Exception as error:  # Each encoder has errors of its own.
            return _unstorable(sample, error)
        return Finished(sample, result, stored)

    def batch(self, finished: Sequence[Finished]) -> pa.RecordBatch:
        """A result that cannot be stored fails its own sample, and no other."""
        try:
            return to_batch(self._columns(finished))
        except (*UNSTORABLE, AttributeError):
            return to_batch(self._columns([self._storable(each) for each in finished]))

    def _storable(self, finished: Finished) -> Finished:
        try:
            to_batch(self._columns([finished]))
        except (*UNSTORABLE, AttributeError) as error:
            return _unstorable(finished.sample, error)
        return finished

    def _columns(self, finished: Sequence[Finished]) -> dict[str, Sequence[Any]]:
        samples, results, images = zip(*finished, strict=True)
        rows = [sample.row for sample in samples]
        errors = [
            r.error if r.error is None else self._error(r.error, row.place)
            for r, row in zip(results, rows, strict=True)
        ]
        sizes = [result.size or (None, None) for result in results]
        return {
            "id": [row.id for row in rows],
            "row": [row.index for row in rows],
            "sample": [sample.key[1] for sample in samples],
            "seed": [sample.seed for sample in samples],
            "prompt": [prompt_of(s.row, s.key[1]) if s.row.earlier else s.row.prompt for s in samples],
            "source": [row.source for row in rows],
            **{name: [getattr(result, name) for result in results] for name in _AS_THEY_ARE},
            "image": images,
            "width": [size[0] for size in sizes],
            "height": [size[1] for size in sizes],
            "finish_reason": [r.finish_reason or "stop" if r.error is None else None for r in results],
            "error": errors,
            "warnings": [list(map(self.without_secrets, r.warnings)) if r.warnings else () for r in results],
            "failed_in": [
                None if error is None else sample.failed_in or self.attempt
                for sample, error in zip(samples, errors, strict=True)
            ],
            "input_file": [row.file for row in rows],
            "input_page": [row.page for row in rows],
            "input_hash": [sample.input_hash for sample in samples],
            "input_stamp": [sample.input_stamp for sample in samples],
            "code_hash": [self.code_hash] * len(rows),
            "device_name": [self.device_name] * len(rows),
            "device_seconds": [sample.device_seconds for sample in samples],
        }

    def without_secrets(self, message: str) -> str:
        return scrub(redact_urls(message), self.secrets)

    def _error(self, error: str, place: str) -> str:
        return self.storable(f"{error} ({place})" if ":" in error else f"{error}: {place}")

    def storable(self, error: str) -> str:
        """It may quote a secret, or a name that is not UTF-8."""
        return self.without_secrets(error).encode(errors="replace").decode()


def _unstorable(sample: PendingSample, error: Exception) -> Finished:
    return Finished(sample, Result(sample.key, error=f"result cannot be stored: {error}"[:500]))
