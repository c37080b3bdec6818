"""A model's held-out predictions beside a baseline's, and their scores: overall, or for each segment of the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error, counted
from knnsql.evaluation import scores, summaries
from knnsql.evaluation.coverage import JudgedRanges, judged_ranges
from knnsql.evaluation.rival import Rival
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.summaries import Figure, defined
from knnsql.evaluation.validation import Validation
from knnsql.notices import warn


class Segments(NamedTuple):
    codes: np.ndarray  # for each row of the source, its index in `names`
    names: list[str | None]  # the values as text, in their own order


def members(codes: np.ndarray, count: int) -> list[np.ndarray]:
    """The indices that have each code."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes, minlength=count))[:-1])


@dataclass(frozen=True, eq=False)
class Judgement:
    validation: Validation
    k: int | None
    found: Predictions
    baseline: Predictions  # for the same rows
    ranges: JudgedRanges | None
    rival: str | None = None  # the column that the baseline comes from, unless it is a guess
    own_rows: np.ndarray | None = None  # each prediction's row of the validation, once none stands for duplicates

    @classmethod
    def of(
        cls, validation: Validation, k: int | None, coverage: float | None = None, rival: Rival | None = None
    ) -> Judgement:
        found = scores.predictions(validation, k)
        ranges = None if coverage is None else judged_ranges(validation, found, k, coverage)
        judgement = cls(validation, k, found, summaries.guesses(validation, found), ranges)
        return judgement.by_row._against(rival) if rival else judgement

    def _against(self, rival: Rival) -> Judgement:
        answered = np.flatnonzero(rival.has_answer[self.source_rows])
        if not len(answered):
            raise Error(f"The baseline {rival.name!r} has no value in any judged row. Name a column of predictions.")
        if lacking := len(self.rows) - len(answered):
            warn(
                f"The baseline {rival.name!r} has no value in {lacking:,} of {counted(len(self.rows), 'judged row')}. "
                "They are left out of the model's scores too, so that both are scored on the same rows."
            )
        kept = self.take(answered)
        # A rival gives no probabilities, so it has no Brier score.
        answers, squares = rival.answers[kept.source_rows], np.full(len(answered), np.nan)
        return replace(kept, baseline=kept.baseline._replace(predicted=answers, squares=squares), rival=rival.name)

    @cached_property
    def by_row(self) -> Judgement:
        """With a prediction for each row. Leave-one-out makes one for duplicates, whose other columns may differ."""
        if self.own_rows is not None:
            return self
        rows, named, times = self.validation.represented()
        place = np.full(len(self.validation.outcome), -1)
        place[self.found.rows] = np.arange(len(self.found.rows))
        answered = place[named] >= 0
        spread, times = self.take(place[named[answered]]), times[answered]
        weight = spread.found.weight / spread.found.times * times
        found, baseline = (one._replace(times=times, weight=weight) for one in (spread.found, spread.baseline))
        return replace(spread, found=found, baseline=baseline, own_rows=rows[answered])

    def take(self, at: np.ndarray) -> Judgement:
        return replace(
            self,
            found=self.found.take(at),
            baseline=self.baseline.take(at),
            ranges=self.ranges and JudgedRanges(*(column[at] for column in self.ranges)),
            own_rows=None if self.own_rows is None else self.own_rows[at],
        )

    @property
    def rows(self) -> np.ndarray:
        """The row of the validation that each prediction is for."""
        return self.found.rows if self.own_rows is None else self.own_rows

    @property
    def source_rows(self) -> np.ndarray:
        return self.validation.source_rows(self.rows)

    @property
    def size(self) -> int:
        return round(self.found.times.sum())

    @cached_property
    def earliest(self) -> int:
        """How many examples are in the first of folds in order of time, which only teaches the later ones."""
        validation, method = self.validation, self.validation.method
        if not (method.order_by and method.name == "kfold"):
            return 0
        times = validation.model.times(method.order_by)
        return int((times < times[validation.splits[0].held_out].min()).sum())

    @cached_property
    def baseline_scores(self) -> dict[str, float | None]:
        if not self.validation.has_classes:
            return summaries.of_values(self.baseline)
        auc = 0.5 if np.ptp(self.found.actual) and not self.rival else None
        return summaries.of_classes(self.baseline, self.validation.class_count) | {"auc": auc}

    @cached_property
    def range_scores(self) -> dict[str, float | None]:
        if self.ranges is None:
            return {}
        columns = {"coverage": self.ranges.coverage, "width": self.ranges.width}
        return {name: defined(np.average(column, weights=self.found.weight)) for name, column in columns.items()}

    @cached_property
    def scores(self) -> dict[str, float | None]:
        """Those that are not of one class."""
        validation, found, baseline = self.validation, self.found, self.baseline_scores
        if not validation.has_classes:
            return summaries.of_values(found) | {"baseline_mse": baseline["mse"]} | self.range_scores
        own = summaries.of_classes(found, validation.class_count)
        first = {"error": own["error"], "accuracy": own["accuracy"], "baseline_error": baseline["error"]}
        return first | own | {"auc": defined(scores.auc(validation, found, self.k))} | self.range_scores

    def figures(self, unscored: int | None = None) -> list[Figure]:
        """The rows of knn_evaluate. A segment has its own count of `unscored`."""
        validation = self.validation
        unscored = validation.unscored(self.size) if unscored is None else unscored
        overall = {"rows": self.size, "unscored": unscored, **self.scores}
        figures: list[Figure] = [(metric, None, value) for metric, value in overall.items()]
        return figures + (summaries.by_class(validation.classes, self.found) if validation.has_classes else [])

    def parts(self, segments: Segments) -> Iterator[tuple[str | None, Judgement | None, int]]:
        """Each segment that had rows to judge, with those that were, if any, and the number that were not."""
        validation, whole, count = self.validation, self.by_row, len(segments.names)
        due = segments.codes
        if validation.method.name == "holdout":
            due = np.delete(due, validation.source_rows(validation.splits[0].training(len(validation.outcome))))
        judged, sizes = members(segments.codes[whole.source_rows], count), np.bincount(due, minlength=count).tolist()
        for name, at, size in zip(segments.names, judged, sizes, strict=True):
            if size:
                yield name, whole.take(at) if len(at) else None, size - len(at)

    def table(self, segments: Segments | None) -> Sequence[tuple[object, ...]]:
        """The rows of knn_evaluate, each after its segment if there are any."""
        if segments is None:
            return self.figures()
        rows = list[tuple[object, ...]]()
        for name, part, unscored in self.parts(segments):
            if part:
                rows += [(name, *figure) for figure in part.figures(unscored)]
            else:
                empty = {"rows": 0, "unscored": unscored} | dict.fromkeys(self.scores)
                rows += [(name, metric, None, value) for metric, value in empty.items()]
        return rows


def on_the_same_rows(judgements: Sequence[Judgement]) -> list[Judgement]:
    """Judgements of one source, each cut down to the rows that all of them have."""
    wholes = [judgement.by_row for judgement in judgements]
    shared = reduce(np.intersect1d, [whole.source_rows for whole in wholes])
    if not len(shared):
        raise Error("No row was judged for all of these models. Judge them on the same rows, with --test.")
    if any(whole.size > len(shared) for whole in wholes):
        sizes = ", ".join(f"{whole.size:,} for {whole.validation.model.definition.name!r}" for whole in wholes)
        warn(f"The judged rows differ: {sizes}. Every score is over the {len(shared):,} that they share.")
    return [whole.take(np.flatnonzero(np.isin(whole.source_rows, shared))) for whole in wholes]
