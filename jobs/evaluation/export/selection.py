"""Which of a prompt's samples an export keeps, going by one stored score."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from jobs.evaluation.export.layout import Layout
from jobs.evaluation.export.options import ExportOptions
from jobs.evaluation.records import Record
from jobs.evaluation.scoring.scorer import Metric
from jobs.evaluation.scoring.stored import stored_metrics
from jobs.store import Run
from pipelines.contract import Key
from prompt_utils.errors import SettingsError

_WRITTEN = ("think", "recaption", "text", "tool_calls")
PAIR_COLUMNS = ("prompt", "input_hash", "width", *_WRITTEN)


class Selection:
    """Equal scores go by sample number. A sample with no score is never kept."""

    def __init__(self, run: Run, layout: Layout, options: ExportOptions) -> None:
        self.metric = _named_metric(run, options.score)
        self._options, self._makes_pairs = options, layout.makes_pairs
        self._sign = -1 if self.metric.lower_is_better else 1
        self.unscored = 0
        self._unpaired: Counter[str] = Counter()

    def merit(self, score: float) -> float:
        """Higher is better, whatever the metric."""
        return self._sign * score

    def choose(self, samples: Sequence[Record], scores: Mapping[Key, float | None]) -> list[Record]:
        """From the good samples of one row."""
        scored = [
            sample | {"merit": self.merit(score)}
            for sample in samples
            if (score := scores.get((sample["row"], sample["sample"]))) is not None
        ]
        self.unscored += len(samples) - len(scored)
        ranked = sorted(scored, key=lambda sample: -sample["merit"])
        if self._makes_pairs:
            return self._pair(ranked)
        return list(filter(self._is_good_enough, ranked))[: self._options.best]

    def describe(self, kept: int, wanted: int) -> list[str]:
        name, least, best = self.metric.name, self._options.min, self._options.best
        better, worse = ("lowest", "highest") if self.metric.lower_is_better else ("highest", "lowest")
        bound = (
            "" if least is None else f"{least:.15g} or {'less' if self.metric.lower_is_better else 'more'}"
        )
        if self._makes_pairs:
            rule = f"Each is a prompt's {better} {name}{bound and f', if {bound},'} against its {worse}."
            return [rule, *(f"No pair for {n:,} of the prompts: {why}." for why, n in self._unpaired.items())]
        rule = f"each prompt's {best} with the {better} {name}" if best else f"those whose {name} is {bound}"
        rule += f", if it is {bound}" * bool(best and bound)
        return [f"Kept {kept:,} of {wanted:,}: {rule}."]

    def _is_good_enough(self, sample: Record) -> bool:
        return self._options.min is None or sample["merit"] >= self.merit(self._options.min)

    def _pair(self, ranked: Sequence[Record]) -> list[Record]:
        # A run that continues another may give each sample its own prompt or picture.
        rivals = defaultdict(list)
        for sample in ranked:
            rivals[sample["prompt"], (sample["input_hash"] or "").partition(":")[2]].append(sample)
        extremes = [[each[0], each[-1]] for each in rivals.values() if len(each) > 1]
        unequal = [pair for pair in extremes if not _is_tie(*pair)]
        if pairs := [pair for pair in unequal if self._is_good_enough(pair[0])]:
            return max(pairs, key=lambda pair: pair[0]["merit"] - pair[1]["merit"])
        if unequal:
            self._unpaired["the best sample misses --min"] += 1
        else:
            self._unpaired["the samples tie" if extremes else "fewer than two samples can be compared"] += 1
        return []


def selection_for(run: Run, name: str, layout: Layout, options: ExportOptions) -> Selection | None:
    if not (options.selects or layout.makes_pairs):
        return None
    if layout.is_benchmark:
        raise SettingsError(
            f"--score, --min and --best do not apply to {name}, whose scorer expects every sample."
        )
    if layout.makes_pairs and options.best is not None:
        raise SettingsError(
            f"--best does not apply to {name}, which takes each prompt's best and worst sample."
        )
    if not layout.makes_pairs and options.min is None and options.best is None:
        raise SettingsError("--score needs --min X or --best N, to say which samples to keep.")
    return Selection(run, layout, options)


def _named_metric(run: Run, name: str | None) -> Metric:
    metrics = {metric.name: metric for metric in stored_metrics(run)}
    if name is not None and name in metrics:
        if metrics[name].is_outdated:
            raise SettingsError(
                f"The code of {name} has changed since it scored {run.directory}. Score it again."
            )
        return metrics[name]
    problem = "Name a stored score with --score." if name is None else f"--score names {name!r}."
    held = f"these: {', '.join(metrics)}." if metrics else "none. Score it first, with jobs.score."
    raise SettingsError(f"{problem} {run.directory} has {held}")


def _is_tie(best: Record, worst: Record) -> bool:
    """A judge that samples may give two scores to one reply."""
    is_same_reply = best["width"] is None and all(best[name] == worst[name] for name in _WRITTEN)
    return is_same_reply or bool(best["merit"] == worst["merit"])
