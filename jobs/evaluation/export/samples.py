"""The samples of one run on their way into an export, and the count of those that are left out."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
from tqdm import tqdm

from jobs.evaluation.export.checks import checked, exported_block
from jobs.evaluation.export.layout import Layout
from jobs.evaluation.export.options import ExportOptions
from jobs.evaluation.export.selection import PAIR_COLUMNS, selection_for
from jobs.evaluation.records import ROW_COLUMNS, Record, by_row, records_in
from jobs.evaluation.scoring.stored import stored_metrics
from jobs.evaluation.tables import Scores, score_field, scores_by_block, with_scores
from jobs.store import Run
from jobs.store.schema import keys_of
from pipelines.contract import Key
from prompt_utils.errors import SettingsError

_ABSENT = "failed or missing"


class Samples:
    """Iterate once, for batches of `ROW_COLUMNS` and the scores. Making one checks the run."""

    def __init__(self, run: Run, name: str, layout: Layout, options: ExportOptions, file_suffix: str) -> None:
        self.name, self.layout, self.options = name, layout, options
        self.file_suffix = file_suffix  # That of the destination, if it could be a file.
        self.run = run = checked(run, name, layout, options.samples, partial=options.partial)
        self.selection = selection_for(run, name, layout, options)
        stored = [] if layout.is_benchmark else stored_metrics(run)
        self._metrics = [metric for metric in stored if not metric.is_outdated]
        self.wanted = run.manifest.rows * run.manifest.samples
        self.kept = self._failed = 0
        self._left_out = Counter({_ABSENT: self.wanted})
        self.device_names: set[str | None] = set()
        self.notes = [  # For the user and the card, so with no path in them.
            f"The score {metric.name} is left out, as its code has changed. Score the run again."
            for metric in stored
            if metric not in self._metrics
        ]

    @property
    def score_fields(self) -> list[pa.Field]:
        return [score_field(metric.name) for metric in self._metrics]

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        with tqdm(total=self.wanted, unit=" samples", leave=False, disable=None, delay=1) as progress:
            for block, scores in scores_by_block(self.run, self._metrics):
                chosen = self._chosen(block, scores) if self.selection or self.layout.flaw else None
                for batch in exported_block(self.run, self.layout, block, ROW_COLUMNS):
                    progress.update(len(batch))
                    if chosen is None:
                        self._left_out[_ABSENT] -= len(batch)
                    else:
                        batch = batch.filter([key in chosen for key in keys_of(batch)])
                    if len(batch):
                        self.kept += len(batch)
                        self._failed += len(batch) - batch["error"].null_count
                        self.device_names.update(batch["device_name"].to_pylist())
                        yield with_scores(batch, scores)

    def leave_out(self, count: int, reason: str, *, failed: bool = False) -> None:
        """Of those that iterating has given."""
        self.kept -= count
        self._failed -= count * failed
        self._left_out[reason] += count

    def lose(self, record: Record, what: str, count: int = 1) -> None:
        """For a sample that is of no use without something of its input."""
        if not self.options.partial:
            raise SettingsError(
                f"{self.name} needs the {what} of row {record['row']} of {self.run.directory}, and the input "
                f"({self.run.manifest.data['path']}) is gone, cannot be read or has changed. "
                "Restore it, or add --partial to leave such rows out."
            )
        self.leave_out(count, f"the input no longer has the {what}")

    def outgrown(self) -> SettingsError:
        """Types are learnt in a first pass, and a run that is going on may break them before the second."""
        return SettingsError(
            f"{self.run.directory} has gained samples of another form meanwhile. Export it again."
        )

    @property
    def amount(self) -> str:
        count, unit = (self.kept // 2, "pair") if self.layout.makes_pairs else (self.kept, "sample")
        return f"{count:,} {unit}{'s' * (count != 1)}"

    def describe(self) -> list[str]:
        """What became of them, once they are written."""
        manifest, lines, left_out = self.run.manifest, [], self._left_out.copy()
        if self.selection:
            lines += self.selection.describe(self.kept, self.wanted)
            left_out[f"not scored by {self.selection.metric.name}"] = self.selection.unscored
        lines += [
            f"{n:,} {'is' if n == 1 else 'are'} left out, as {why}." for why, n in left_out.items() if n
        ]
        if self._failed:
            lines.append(f"{self._failed:,} of them failed, with an error instead of a result.")
        if manifest.rows < manifest.input_rows:
            lines.append(
                f"The run covers only {manifest.rows:,} of its input's {manifest.input_rows:,} rows."
            )
        return lines + self.notes

    def _chosen(self, block: int, scores: Scores) -> set[Key]:
        """Found without the pictures, of which one prompt may have more than fit in memory."""
        columns = {
            "row",
            "sample",
            "error",
            *self.layout.flaw_columns,
            *PAIR_COLUMNS * self.layout.makes_pairs,
        }
        chosen: set[Key] = set()
        for records in by_row(records_in(self.run.block_batches(block, list(columns)))):
            good = [record for record in records if record["error"] is None]
            self._left_out[_ABSENT] -= len(good)
            if flaw_of := self.layout.flaw:
                flaws = [flaw_of(self.run, record) for record in good]
                self._left_out.update(filter(None, flaws))
                good = [record for record, flaw in zip(good, flaws, strict=True) if not flaw]
            if self.selection:
                good = self.selection.choose(good, scores[self.selection.metric.name])
            chosen.update((record["row"], record["sample"]) for record in good)
        return chosen
