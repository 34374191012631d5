"""A run's records, as the page shows them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jobs.evaluation.inputs import Inputs, condition_roles, takes_images
from jobs.evaluation.records import Record, image_suffix
from jobs.evaluation.redo import RedoCommands
from jobs.evaluation.report.pictures import Addresses, Pictures
from jobs.evaluation.report.questions import describe_calls
from jobs.evaluation.scoring.stored import Marks
from jobs.reader.hashing import pictures_of
from jobs.store import Run, Store

_AS_THEY_ARE = ("think", "recaption", "text", "error", "warnings", "width", "height", "probabilities")


@dataclass
class Shared:
    """What the samples of all points have in common, which is kept once, and what was seen of them."""

    pictures: Pictures
    inputs: dict[tuple[str, ...], list[Addresses]] = field(default_factory=dict)
    commands: dict[str, int] = field(default_factory=dict)  # Parts of them, numbered from 0.
    lost_inputs: int = 0  # How many samples were made from pictures that are gone or have changed.
    devices: set[str] = field(default_factory=set)
    untimed: set[Store] = field(default_factory=set)  # Runs with samples from format version 1.


def is_given_pictures(run: Run) -> bool:
    return takes_images(run) or bool(condition_roles(run))


class Samples:
    def __init__(self, run: Run, inputs: Inputs, marks: Sequence[Marks], shared: Shared) -> None:
        self._run, self._inputs, self._marks, self._shared = run, inputs, marks, shared
        self._commands, self._is_given_pictures = RedoCommands(run), is_given_pictures(run)

    def describe(self, record: Record, row_prompt: str) -> dict[str, Any]:
        if record["device_seconds"] is None:
            self._shared.untimed.add(self._run.directory)
        if record["device_name"]:
            self._shared.devices.add(record["device_name"])
        image, size = record["image"], (record["width"], record["height"])
        marks = [each.get((record["row"], record["sample"])) for each in self._marks]
        fields = {name: record[name] for name in _AS_THEY_ARE} | {
            "prompt": record["prompt"] if record["prompt"] != row_prompt else None,
            "seed": str(record["seed"]),  # JavaScript would round a large one.
            "cut": record["finish_reason"] == "length" or None,
            "tool_calls": record["tool_calls"] and describe_calls(json.loads(record["tool_calls"])),
            "seconds": float(f"{record['device_seconds'] or 0:.3g}") or None,
            "image": image and self._shared.pictures.add(image["bytes"], image_suffix(self._run), size),
            "inputs": self._input_pictures(record) if self._is_given_pictures else None,
            "scores": [mark and (mark.score if mark.error is None else mark.error) for mark in marks],
            "redo": self._redo(record),
        }
        return {name: value for name, value in fields.items() if value is not None and value != []}

    def _redo(self, record: Record) -> list[int | str]:
        *common, own = self._commands.parts(record)
        numbers = self._shared.commands
        return [*(numbers.setdefault(part, len(numbers)) for part in common), own]

    def _input_pictures(self, record: Record) -> list[Addresses]:
        """Those that the record was made from, and never others that have taken their place."""
        if (row := self._inputs.row_of(record)) is None:
            if record["error"] is not None:
                return []
            self._shared.lost_inputs += 1
            return [{"role": "input", "lost": self._why_lost(record)}]
        refs = pictures_of(row, record["sample"])
        count = len(refs) - len(row.conditions)
        roles = [*(f"input {n + 1}" if count > 1 else "input" for n in range(count)), *row.conditions]
        # Only a good record's pictures have been checked against its hash, and version 1 has none.
        digest = record["error"] is None and (record["input_hash"] or "").partition(":")[2]
        place = f"{self._run.directory} {row.index} {record['sample'] % (len(row.earlier) or 1)}"
        if (key := (digest or place, *roles)) not in self._shared.inputs:
            self._shared.inputs[key] = list(map(self._shared.pictures.add_input, refs, roles))
        return self._shared.inputs[key]

    def _why_lost(self, record: Record) -> str:
        if (row := self._inputs.row(record["row"])) is None:
            return "The input file is gone or has changed"
        is_gone = row.error or any(picture.problem() for picture in pictures_of(row, record["sample"]))
        return "Gone since the run" if is_gone else "Changed since the run"
