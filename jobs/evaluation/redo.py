"""Generate one sample of a run again, from the same input row, thought, seed and model revision."""

import argparse
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date

from jobs.cli import program, run_command
from jobs.evaluation.inputs import condition_roles, takes_images
from jobs.evaluation.points import typed_settings
from jobs.evaluation.records import Record, image_suffix
from jobs.generate import parse_arguments
from jobs.plan.drafts import draft_all
from jobs.plan.naming import OUTPUTS
from jobs.plan.overrides import KEY_TYPES
from jobs.plan.resume import examine
from jobs.reader.chat_fields import CHAT_COLUMNS
from jobs.reader.columns import VALUE_ROLES
from jobs.reader.hashing import pictures_of
from jobs.store import Run
from jobs.store.images import encode_image
from jobs.store.locations import resolved
from jobs.workers.requests import build_request, earlier_thought, load_pictures, seed_for
from pipelines.contract import RICH_INPUTS, Result
from pipelines.engines.pins import LORA_PINS, adapter_weights, pinned_loras
from pipelines.topology import Engines, steps_of, with_thought
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.redaction import HIDDEN

_LONGEST_ARGUMENT = 4000
_OF_THE_WHOLE_RUN = (
    "data.",
    "slurm.",
    "ray.",
    "output.dir=",
    "prompt=",
    "seed=",
    "samples=",
    "workers=",
    "launcher=",
    "reuse=",
)
_RULE_OUT_THE_DEMO = ("data.path", "prompt", "model", "ar.model", "dit.model", "ar.engine", "dit.engine")
_NOT_PLAIN_TEXT = frozenset((*RICH_INPUTS, *CHAT_COLUMNS, "messages", "body"))


class RedoCommands:
    """The shell command for each sample: `jobs.generate` where a prompt and a seed say it all."""

    def __init__(self, run: Run) -> None:
        self._run = run
        manifest = run.manifest
        settings, typed = manifest.settings, typed_settings(run)
        start = f"cd {shlex.quote(manifest.working_directory)} && "
        kept = [each for each in manifest.arguments if not each.lstrip("+").startswith(_OF_THE_WHOLE_RUN)]
        if typed.keys().isdisjoint(_RULE_OUT_THE_DEMO):
            kept.append("model=demo")  # It stood in unasked, which it will not do for a prompt.
        kept += [f"++{key}={value}" for key, value in _pinned(run)]
        self._generate = f"{start}{program('generate')} {shlex.join(kept)}"
        self._redo = f"{start}{program('redo')} {shlex.quote(str(run.directory))}"
        row_values = (f"data.{role}_column" for role in VALUE_ROLES if role != "seed")
        # A user's own config group may set `data.*` or `output.dir` where no argument shows it.
        has_own_group = any(key not in KEY_TYPES and ".options." not in key for key in typed)
        self._may_be_plain = not (
            takes_images(run)
            or condition_roles(run)
            or has_own_group
            or any(key in settings for key in row_values)
        )

    def parts(self, record: Record) -> tuple[str, str, str]:
        """What the run's samples share, what the row's share, and the rest. Spaces go between them."""
        if self._is_plain(record):
            return self._generate, shlex.quote(f"prompt={record['prompt']}"), f"seed={record['seed']}"
        return self._redo, f"--row {record['row']}", f"--sample {record['sample']}"

    def _is_plain(self, record: Record) -> bool:
        settings, prompt, source = self._run.manifest.settings, record["prompt"], json.loads(record["source"])
        borrows_thoughts = "ar.engine" not in settings and (
            record["think"] or record["recaption"] or settings["bot_task"] not in ("auto", "vanilla")
        )
        # A conversation's prompt is its last turn, which no column holds whole.
        is_text = "prompt" in settings or "data.template" in settings or prompt in source.values()
        survives_a_paste = 0 < len(prompt) <= _LONGEST_ARGUMENT and prompt.replace("\n", "").isprintable()
        is_rich = not _NOT_PLAIN_TEXT.isdisjoint(map(str.lower, source))
        return self._may_be_plain and is_text and survives_a_paste and not (is_rich or borrows_thoughts)


def _pinned(run: Run) -> Iterator[tuple[str, str]]:
    """The engines and hub commits that the run settled on, which its arguments might not give today."""
    settings, asked = run.manifest.settings, run.manifest.asked
    for key, value in settings.items():
        if key.endswith((".engine", ".revision")) and asked.get(key) != value:
            yield key, value
    pins = settings.get(LORA_PINS, {})
    if "ar.lora" in settings and (adapter := pins.get(adapter_weights(settings["ar.lora"]))):
        yield "ar.lora", adapter
    if pins and "dit.lora" in settings:
        yield "dit.lora", json.dumps(pinned_loras(settings["dit.lora"], pins), ensure_ascii=False)
    for key in ("dit.weights", "dit.controlnet"):
        if settings.get(key) in pins:
            yield key, pins[settings[key]]


def redo(run: Run, index: int, sample: int) -> Result:
    manifest = run.manifest
    if not (0 <= index < manifest.rows and 0 <= sample < manifest.samples):
        raise SettingsError(
            f"The run has rows 0 to {manifest.rows - 1}, and samples 0 to {manifest.samples - 1}."
        )
    quoted = str(run.directory).replace("'", "\\'")
    arguments = [each for each in manifest.arguments if not each.endswith(f"={HIDDEN}")]
    if "mask" not in condition_roles(run):
        arguments.insert(0, "data.mask_column=none")  # A run from 0.2.0 was never asked about such a column.
    (draft,) = draft_all(parse_arguments([*arguments, f"output.dir='{quoted}'"])[0])
    verdict = examine(replace(draft, only_reads=True))
    steps = steps_of(replace(verdict.task, began=date.fromisoformat(manifest.began)))
    (row,) = verdict.input.read(range(index, index + 1))
    stored = run.chunk_table(run.grid.chunk_of(index, sample), ["row", "sample", "seed"]).to_pylist()
    # A reused sample keeps the seed that it had in its first run.
    seeds = (record["seed"] for record in stored if (record["row"], record["sample"]) == (index, sample))
    seed = next(seeds, seed_for(manifest.settings["seed"], row, sample))
    thought = earlier_thought(row, sample, steps)
    if error := row.error or (thought and thought.error):
        raise RowError(error)
    request = build_request(row, sample, seed, load_pictures(pictures_of(row, sample)).images, thought, steps)
    with closing(Engines()) as engines:
        engines.load(steps)
        (result,) = engines.stream(steps, [request])
    if result.error is not None:
        raise RowError(result.error)
    return with_thought(result, thought) if thought else result


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog=program("redo"), description=__doc__)
    parser.add_argument("directory", metavar="RUN")
    parser.add_argument("--row", type=int, required=True)
    parser.add_argument("--sample", type=int, default=0)
    options = parser.parse_args(arguments)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # As in a worker.

    run = Run.open(resolved(options.directory))
    try:
        result = redo(run, options.row, options.sample)
    except RowError as error:
        print(f"The sample failed: {error}")
        return 3
    for name in ("think", "recaption", "text", "tool_calls"):
        if (text := getattr(result, name)) is not None:
            print(f"{name}: {text}")
    if result.image:
        path = (
            OUTPUTS
            / f"redo-{run.manifest.fingerprint[:8]}-{options.row}-{options.sample}.{image_suffix(run)}"
        )
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(encode_image(result.image, run.manifest.settings["output.image_format"]))
        print(f"image: {path}")
    return 0


if __name__ == "__main__":
    run_command(main)
