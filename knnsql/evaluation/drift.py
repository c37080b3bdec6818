"""Whether new rows differ from a model's examples. Rows are only counted in bins, and counts add up over batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from knnsql.evaluation.drift_bins import Bins, Categories, Deciles, Distances, Finding, Times
from knnsql.evaluation.drift_search import Search, copies_of, sample, time_features
from knnsql.model.definition import Definition
from knnsql.model.model import Model
from knnsql.neighbors.arrays import Column
from knnsql.neighbors.encoding import UNSEEN, Encoding
from knnsql.neighbors.index import incomplete_rows
from knnsql.parallel import Workers
lazy from knnsql.neighbors.documents import Documents
lazy from knnsql.neighbors.terms import mixed

PREDICTION, ROWS = "(prediction)", "(rows)"
# The chance that anything is marked in a sample of the examples' own population, were the tests exact.
FALSE_ALARMS = 0.01
# Deciles come from at most this many examples, and from fewer of a wide table.
MOST_EXAMPLES, MOST_VALUES, EXAMPLES_AT_ANY_WIDTH = 50_000, 2_000_000, 2_000
# Where a batch needs a search of its own, that is for about this many rows, but for at least one in so many.
SEARCHED_ROWS, LONGEST_STEP = 2_048, 32
# Held-out examples are each other's neighbours, so their answers are not independent.
HELD_OUT_WORTH = 0.5


@dataclass(frozen=True)
class DriftCounts:
    """Its size does not depend on the number of rows."""

    rows: int = 0
    searched: int = 0  # the rows whose predictions and distances were counted
    bins: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))  # those of all columns, end to end

    def __add__(self, other: DriftCounts) -> DriftCounts:
        return DriftCounts(self.rows + other.rows, self.searched + other.searched, self.bins + other.bins)


def ranges(model: Model) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each input, the least and the greatest of the examples' values in each of its columns."""
    matrix, slices = model.examples.matrix, model.encoding.slices
    return model.cached(
        "ranges", lambda: [(np.fmin.reduce(matrix[:, at]), np.fmax.reduce(matrix[:, at])) for at in slices]
    )


def _population(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The table's rows that new ones should resemble, and whether each is the first of its copies.

    They include those that are no examples only for a gap, as new rows will have such gaps too.
    """
    examples = model.examples.table_rows(np.arange(len(model.examples)))
    belongs, is_original = np.zeros(len(model.rows), bool), np.ones(len(model.rows), bool)
    if (incomplete := incomplete_rows(model.definition.features, model.rows.gaps)) is not None:
        belongs = incomplete & model.rows.has_label(model.definition)
    belongs[examples] = True
    if (copies := copies_of(model)) is not None:
        is_original[np.delete(examples, np.unique(copies, return_index=True)[1])] = False
    return np.flatnonzero(belongs), is_original[belongs]


def _one_term(documents: Documents, codes: np.ndarray) -> np.ndarray:
    """A term of each row, drawn by the row's hash, or NaN for a blank. A row's terms are not independent."""
    present, terms = np.flatnonzero(~np.isnan(codes)), np.full(len(codes), np.nan)
    offsets, keys, _ = documents.of(codes[present])
    sizes = np.diff(offsets).astype(np.uint64)
    hashes, filled = np.diff(np.cumulative_sum(mixed(keys), include_initial=True)[offsets]), sizes > 0
    drawn = offsets[:-1][filled] + (mixed(hashes[filled]) % sizes[filled]).astype(np.int64)
    terms[present[filled]] = documents.places(keys[drawn])
    return terms


def _term_frequency(documents: Documents, codes: np.ndarray) -> np.ndarray:
    """How many of the rows with these codes have each term."""
    (keys, place), sizes = documents.vocabulary, np.diff(documents.examples.offsets)
    rows = np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=len(sizes))
    return np.bincount(place, np.repeat(rows, sizes), len(keys))


class Reference:
    """The examples in bins: for each column of each feature, for the prediction and for the nearest distance."""

    def __init__(self, model: Model, k: int, workers: Workers) -> None:
        self.model, (rows, is_original) = model, _population(model)
        self._original_share = float(is_original.mean())
        self._features = [list(self._bins(j, rows, is_original)) for j in range(len(model.definition.features))]
        self._search = Search(model, k, workers) if Search.is_possible(model) else None
        self._answers: dict[str, Bins | Distances] = {}
        if self._search:
            prediction, distance = self._search.held_out(rows[is_original], workers)
            every = np.ones(len(prediction), bool)
            if model.options.label and model.has_classes:
                self._answers[PREDICTION] = Categories(prediction, every)
            elif model.options.label:
                ends = np.fmin.reduce(prediction), np.fmax.reduce(prediction)
                self._answers[PREDICTION] = Deciles(prediction, every, *ends)
            self._answers[ROWS] = Distances(distance)

    @classmethod
    def of(cls, model: Model, k: int, workers: Workers) -> Reference:
        """It is worked out once for each version of the examples, and is the same in every process."""
        return model.cached(("drift", k), lambda: cls(model, k, workers))

    def _bins(self, j: int, rows: np.ndarray, is_original: np.ndarray) -> Iterator[Bins]:
        model, feature = self.model, self.model.definition.features[j]
        columns = model.rows.matrix[:, model.encoding.slices[j]]
        if feature.kind == "category":
            yield from (Categories(codes, is_original) for codes in self._values(j, columns[rows]))
            return
        most = min(MOST_EXAMPLES, max(MOST_VALUES // model.rows.matrix.shape[1], EXAMPLES_AT_ANY_WIDTH))
        some = model.cached(("drift sample", most), lambda: sample(len(rows), most))
        values = self._values(j, columns[rows[some]])
        if feature.has_terms:
            frequency = _term_frequency(model.encoding.documents[j], columns[rows[is_original], 0])
            yield Categories(values[0], is_original[some], frequency)
            return
        kind = Times if feature.name in time_features(model.definition) else Deciles
        for column, low, high in zip(values, *ranges(model)[j], strict=True):
            yield kind(column, is_original[some], float(low), float(high))

    def _values(self, j: int, block: np.ndarray, given: Column | None = None) -> np.ndarray:
        """What is counted of a feature's part of a matrix, with a row for each of its columns."""
        encoding = self.model.encoding
        if (feature := encoding.features[j]).has_terms:
            return _one_term(encoding.documents[j], block[:, 0])[None]
        if feature.kind != "category":
            return block.T
        if (gap := encoding.vocabularies[j].codes.get(None)) is not None:
            return np.where(block == gap, np.nan, block).T
        if given is None or not (block == UNSEEN).any():
            return block.T
        # No example has a gap, so the matrix cannot tell one from an unseen category.
        only_gaps = Encoding([feature], encoding.marks)
        only_gaps.vocabularies[0].add(None)
        return np.where(only_gaps.transform([given], warns=False) == UNSEEN, block, np.nan).T

    def count(
        self,
        columns: Sequence[Column],
        matrix: np.ndarray,
        workers: Workers,
        predicted: Mapping[str, pa.Array] | None = None,
    ) -> DriftCounts:
        """A batch's inputs, their matrix and, to save a search, what `results.predict` has made of that."""
        if not (searched := len(matrix)):
            return DriftCounts()
        counts, step = list[np.ndarray](), 1
        for j, bins in enumerate(self._features):
            values = self._values(j, matrix[:, self.model.encoding.slices[j]], columns[j])
            counts += [one.count(column) for one, column in zip(bins, values, strict=True)]
        if search := self._search:
            if predicted and search.is_models_own:
                answers = search.answers_in(predicted, matrix)
            else:
                step = min(max(len(matrix) // SEARCHED_ROWS, 1), LONGEST_STEP)
                searched //= step
                answers = search.answers(matrix[sample(len(matrix), searched)], workers)
            found = {PREDICTION: answers.prediction, ROWS: answers.distance}
            counts += [step * bins.count(found[name]) for name, bins in self._answers.items()]
        return DriftCounts(len(matrix), searched, np.concatenate(counts))

    def table(self, counts: DriftCounts) -> list[dict[str, Any]]:
        """The rows of knn_drift, from the counts of at least one row."""
        every = [*(one for bins in self._features for one in bins), *self._answers.values()]
        sizes = [len(one.count(np.empty(0))) for one in every]
        parts = iter(np.split(counts.bins, np.cumsum(sizes)[:-1]))
        # New rows are taken to have as many copies as the examples have.
        level, worth = FALSE_ALARMS / (len(self._features) + len(self._answers)), self._original_share
        features = [
            _worst([one.finding(next(parts), level / len(bins), worth) for one in bins]) for bins in self._features
        ]
        worth *= counts.searched / counts.rows
        answers = {name: one.finding(next(parts), level, worth, HELD_OUT_WORTH) for name, one in self._answers.items()}
        return _table(self.model.definition, features, answers)


def _worst(findings: list[Finding]) -> Finding:
    """Of a list's elements: the largest psi, the shares of all their values, and whether any has drifted."""
    index, missing, unseen, drifted = np.array(findings, float).T
    return Finding(float(index.max()), float(missing.mean()), float(unseen.mean()), bool(drifted.any()))


def _table(definition: Definition, features: list[Finding], answers: Mapping[str, Finding]) -> list[dict[str, Any]]:
    last = [PREDICTION, ROWS] if definition.options.label else [ROWS]
    findings = [*features, *(answers.get(name, Finding()) for name in last)]
    names = [*definition.feature_names, *last]
    return [{"feature": name, **finding._asdict()} for name, finding in zip(names, findings, strict=True)]


def empty_table(definition: Definition) -> list[dict[str, Any]]:
    """The rows of knn_drift for a source that has none."""
    return _table(definition, [Finding()] * len(definition.features), {})
