"""The output file of OpenAI's batch API: a line for each input row, whose samples are its choices."""

import base64
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jobs.evaluation.export.conversations import answer_of
from jobs.evaluation.export.layout import Layout, Written
from jobs.evaluation.export.samples import Samples
from jobs.evaluation.inputs import draws
from jobs.evaluation.records import Record, by_row, records_in
from jobs.reader.cells import storable
from jobs.reader.formats.table import to_json
from jobs.store import Run
from jobs.store.schema import cause_of

# The official client takes no other word but `stop`, and other servers have their own.
_FINISH_REASONS = ("length", "tool_calls", "content_filter")
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold.


def _custom_id(run: Run, record: Record) -> str:
    """A batch line's own, even where another column gave the run its ids."""
    given = json.loads(record["source"]).get("custom_id")
    return storable(given) if given and isinstance(given, str) else str(record["id"])


def _write(samples: Samples, to: Path) -> Written:
    run, hidden = samples.run, 0
    created = int(datetime.fromisoformat(run.manifest.began).replace(tzinfo=UTC).timestamp())
    with (to / "output.jsonl").open("x", encoding="utf-8", newline="\n") as file:
        for records in by_row(records_in(samples)):
            first, good = records[0], [record for record in records if record["error"] is None]
            name = f"{run.manifest.id}-{first['row']}"
            line: dict[str, Any] = {"id": f"batch_req_{name}", "custom_id": _custom_id(run, first)}
            if good:
                body = _images(good) if draws(run) else _completion(run, good, name)
                response = {"status_code": 200, "request_id": name, "body": body | {"created": created}}
                line |= {"response": response, "error": None}
                hidden += len(records) - len(good)
            else:
                line |= {
                    "response": None,
                    "error": {"code": cause_of(first["error"]), "message": first["error"]},
                }
            file.write(to_json(line) + "\n")
    samples.leave_out(hidden, "failed beside a good sample of the same row", failed=True)
    return Written()


def _images(records: list[Record]) -> dict[str, Any]:
    pictures = [
        {
            "b64_json": base64.b64encode(record["image"]["bytes"]).decode(),
            "revised_prompt": record["recaption"],
        }
        for record in records
    ]
    return {"data": pictures}


def _completion(run: Run, records: list[Record], name: str) -> dict[str, Any]:
    settings = run.manifest.settings
    asked, written = records[0]["prompt_tokens"], [record["output_tokens"] for record in records]
    usage = None
    if asked is not None and None not in written:
        usage = {
            "prompt_tokens": asked,
            "completion_tokens": sum(written),
            "total_tokens": asked + sum(written),
        }
    return {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "model": settings.get("ar.model") or settings["ar.engine"],
        "choices": [_choice(run, record) for record in records],
        "usage": usage,
    }


def _choice(run: Run, record: Record) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer_of(run, record), "refusal": None}
    if record["tool_calls"]:
        message |= {"content": message["content"] or None, "tool_calls": json.loads(record["tool_calls"])}
    if record["think"]:
        message["reasoning_content"] = record["think"]
    logprobs = None
    if record["token_logprobs"] is not None:
        tokens = [
            _token(t) | {"top_logprobs": list(map(_token, t["top"] or ()))} for t in record["token_logprobs"]
        ]
        logprobs = {"content": tokens, "refusal": None}
    reason = record["finish_reason"] if record["finish_reason"] in _FINISH_REASONS else "stop"
    return {"index": record["sample"], "message": message, "logprobs": logprobs, "finish_reason": reason}


def _token(token: Mapping[str, Any]) -> dict[str, Any]:
    logprob = token["logprob"] if token["logprob"] > _LEAST_LOGPROB else _LEAST_LOGPROB  # Also for NaN.
    return {"token": token["token"], "logprob": logprob, "bytes": None}


BATCH_OUTPUT = {
    "openai": Layout(
        summary="output.jsonl, as OpenAI's batch API gives it, by custom_id",
        write=_write,
        misfit=None,
        place=_custom_id,
        is_table=True,
    )
}
