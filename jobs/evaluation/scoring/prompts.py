"""The text that a scorer is given. By default it holds the benchmark's own prompt, whatever the job drew."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jobs.evaluation.inputs import takes_images
from jobs.evaluation.records import Record
from jobs.evaluation.scoring.columns import require_column
from jobs.plan.job import Job
from jobs.reader.builder import fill_template
from jobs.reader.cells import cell, is_blank
from jobs.reader.columns import PROMPT_NAMES, Template, listed, match_column, normalise, parse_template
from jobs.reader.formats import table
from jobs.reader.settings import check_settings
from jobs.store import Run
from prompt_utils.errors import RowError, SettingsError

_WRITTEN = ("prompt", "think", "recaption", "text")  # A template has them as `run.NAME`.
COLUMNS = ("id", "row", "source", *_WRITTEN)


@dataclass(frozen=True)
class Wording:
    """`{prompt}` in the template stands for `column`, or else for the benchmark's own prompt."""

    template: str
    column: str | None

    @classmethod
    def of(
        cls, job: Job, default: str, column: str | None, runs: Sequence[Run], extras: Sequence[str] = ()
    ) -> "Wording":
        """`extras` are the names that the scorer will fill in itself."""
        data, prompt = job.data, job.config.prompt
        check_settings(data, prompt)
        literal = prompt and prompt.replace("{", "{{").replace("}", "}}")
        wording = cls(
            literal or data.template or (data.prompt_column and f"{{{data.prompt_column}}}") or default,
            column,
        )
        known = {"id", "row", "prompt", *extras, *(f"run.{name}" for name in _WRITTEN)}
        for option, name in [*(("data.template", name) for name in wording.names), ("--prompt", column)]:
            if name is not None and name not in known:
                require_column(runs, option, _spelling(name, _input_columns(runs)))
        if "prompt" in wording.names and column is None:
            _require_like_prompts(runs)
        return wording

    @property
    def names(self) -> list[str]:
        return [name for _, name in parse_template(self.template) if name is not None]

    def notes(self, runs: Sequence[Run]) -> list[str]:
        if self.column or "prompt" not in self.names:
            return []
        columns = dict.fromkeys(own_prompt_column(run, _input_columns([run])) for run in runs)
        return [
            f"The prompt is the input's column {name!r}. --prompt run.prompt takes what the model was given."
            for name in filter(None, columns)
        ]

    @property
    def subject(self) -> str:
        """For a description."""
        prompt = f"the column {self.column}" if self.column else "the benchmark's own prompt"
        return prompt if self.template == "{prompt}" else f"{self.template!r:.200}"


class Filler:
    """Fills a wording in for one run's records."""

    def __init__(self, wording: Wording, run: Run) -> None:
        columns = _input_columns([run])
        self._template: Template = [
            (text, name if name in (None, "prompt") else _spelling(str(name), columns))
            for text, name in parse_template(wording.template)
        ]
        self._needs_prompt = "prompt" in wording.names
        self._column = wording.column and _spelling(wording.column, columns)
        if self._needs_prompt and not self._column:
            self._column = own_prompt_column(run, columns)

    def fill(self, record: Record, extras: Mapping[str, Any] | None = None) -> str:
        fields = json.loads(record["source"]) | {"run": {name: record[name] for name in _WRITTEN}}
        prompt = cell(fields, self._column) if self._column else record["prompt"]
        if self._needs_prompt and is_blank(prompt):
            raise RowError(f"no prompt: the row has nothing in {self._column or 'prompt'!r}")
        fields |= {"id": record["id"], "row": record["row"], "prompt": prompt, **(extras or {})}
        return fill_template(self._template, table.Record(fields, record["source"], ""))


def own_prompt_column(run: Run, columns: Sequence[str]) -> str | None:
    """The input column that a template or an earlier run made the prompt from. None if there is no such."""
    data = run.manifest.data
    template, chosen = data["template"], data["prompt_column"]
    used = list({_spelling(name, columns) for _, name in parse_template(template or "") if name})
    if own := _likeliest_prompt(used):
        return own
    earlier = Run.find_as_input(data["path"])
    replies = {name for name in [*used, chosen or ""] if name.startswith("run.")}
    if replies and (earlier or {"run", *replies}.isdisjoint(columns)):
        return _rewritten_column(run, earlier, columns)
    if template:
        return _likeliest_prompt(columns, PROMPT_NAMES[:1]) or (used[0] if len(used) == 1 else None)
    return own_prompt_column(earlier, columns) if earlier and chosen in (None, "prompt") else None


def _rewritten_column(run: Run, earlier: Run | None, columns: Sequence[str]) -> str | None:
    """A caption is no rewrite of the question that asked for it, and only the earlier run shows which."""
    column = _likeliest_prompt(columns)
    if column and earlier is None:
        raise SettingsError(
            f"{run.directory.name} took its prompts from the run {run.manifest.data['path']}, which is gone. "
            f"Add --prompt {column} if that run rewrote them, or --prompt run.prompt if they are captions."
        )
    return None if earlier and takes_images(earlier) else column


def _likeliest_prompt(names: Sequence[str], patterns: Sequence[str] = PROMPT_NAMES) -> str | None:
    for pattern in patterns:
        found = {name for name in names if re.fullmatch(pattern, normalise(name))} - {"messages"}
        if found:
            return found.pop() if len(found) == 1 else None
    return None


def _require_like_prompts(runs: Sequence[Run]) -> None:
    by_input: dict[str, set[str | None]] = {}
    for run in runs:
        if columns := _input_columns([run]):
            data = run.manifest.data
            origin = own_prompt_column(run, columns) or data["template"] or data["prompt_column"]
            spelled = _spelling(origin, columns) if origin else _likeliest_prompt(columns)
            by_input.setdefault(run.manifest.input_contents, set()).add(spelled)
    for origins in by_input.values():
        if len(names := sorted(filter(None, origins))) > 1:
            raise SettingsError(
                f"These points made their prompts differently: from {listed(names)}. Name one column for all "
                "with --prompt COLUMN, or judge each against its own with --prompt run.prompt."
            )


def _input_columns(runs: Sequence[Run]) -> list[str]:
    firsts = (first for run in runs if (first := next(run.records(["source"]), None)))
    return list(dict.fromkeys(name for first in firsts for name in json.loads(first["source"])))


def _spelling(name: str, columns: Sequence[str]) -> str:
    return match_column(name, columns) or name
