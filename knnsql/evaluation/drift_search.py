"""The predictions and nearest distances that drift compares: those of new rows, and those of held-out examples."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.evaluation.copies import copy_groups
from knnsql.model import results
from knnsql.model.definition import Definition
from knnsql.model.model import Model
from knnsql.model.predictors import Batch
from knnsql.neighbors.arrays import flags, view
from knnsql.neighbors.entries import Groups
from knnsql.neighbors.index import incomplete_rows
from knnsql.parallel import Workers

# The examples that are held out, and those that a model without its times keeps.
MOST_HELD_OUT, MOST_TIMELESS = 2_000, 20_000
# With order_by, the examples are held out in this many blocks of time, if they have at least the fewest.
BLOCKS, FEWEST_BLOCKS = 16, 4
# Later than any time, so that `before` lets every example in.
END_OF_TIME = 1e30


class Answers(NamedTuple):
    prediction: np.ndarray  # a class code or a value, or NaN
    distance: np.ndarray  # to the nearest example; infinite with none, and NaN for a row with a gap


def sample(size: int, most: int) -> np.ndarray:
    """Up to `most` of so many rows, in order, and the same ones every time."""
    return np.arange(size) if size <= most else np.sort(np.random.default_rng(0).choice(size, most, replace=False))


def time_features(definition: Definition) -> list[str]:
    """The dates, and a number that the model is told is its time."""
    named = definition.options.order_by, definition.options.before
    return [f.name for f in definition.features if f.kind == "date" or (f.kind == "number" and f.name in named)]


def copies_of(model: Model) -> np.ndarray | None:
    """Only a label tells copies from rows that are equal by chance."""
    return copy_groups(model) if model.options.label else None


def _floats(column: pa.Array) -> np.ndarray:
    values = view(column)
    return np.where(flags(column.is_valid()), values, np.nan) if column.null_count else values


class Search:
    """A model with time taken out. Next month's rows are far from every example in time, and near only the latest."""

    def __init__(self, model: Model, k: int, workers: Workers) -> None:
        options, times = model.options, time_features(model.definition)
        self.is_models_own = not (times or options.before or options.order_by)
        self._original, self._copies = model, copies_of(model)
        if not self.is_models_own:
            significance = options.significance if isinstance(options.significance, dict) else {}
            definition = model.definition.with_options(significance=significance | dict.fromkeys(times, 0.0))
            examples = model.examples.take(sample(len(model.examples), MOST_TIMELESS), model.has_classes)
            model = Model.of(definition, model.rows, model.function, workers, examples, model.has_classes)
        self.model, self.k = model, k if options.label else 1

    @staticmethod
    def is_possible(model: Model) -> bool:
        return len(model.examples) > 1 and len(time_features(model.definition)) < len(model.definition.features)

    def answers(self, matrix: np.ndarray, workers: Workers) -> Answers:
        return self._ask(Batch(matrix, self._ks(len(self.model.examples))), workers)

    def held_out(self, rows: np.ndarray, workers: Workers) -> Answers:
        """For a sample of these rows of the examples' table, each without itself and its group."""
        model, groups = self.model, self._groups()
        rows = rows[sample(len(rows), MOST_HELD_OUT)]
        # A row that the smaller model left out may still have a copy in it, or share a block of time.
        group = self._original.example_at(rows)
        if groups is None:
            group, largest = model.example_at(rows), 1
        else:
            kept = self._original.example_at(model.examples.table_rows(np.arange(len(model.examples))))
            present, groups_kept = np.unique(groups[kept], return_inverse=True)
            wanted = np.where(group >= 0, groups[group], -1)
            group = np.where(np.isin(wanted, present), np.searchsorted(present, wanted), -1)
            groups, largest = groups_kept, int(np.bincount(groups_kept).max())
        matrix = model.rows.matrix[rows]
        found = self._ask(Batch(matrix, self._ks(len(model.examples) - largest), group, Groups(groups)), workers)
        # Where examples are equal by chance, so are new rows, and those all get one prediction. Held out, each
        # example there would get a slightly different one.
        if len(shared := np.flatnonzero(found.distance == 0)):
            found.prediction[shared] = self.answers(matrix[shared], workers).prediction
        return found

    def _groups(self) -> np.ndarray | None:
        """Copies, or blocks of time: an example has neighbours from the days around it, which a new row has not."""
        model, copies = self._original, self._copies
        if not model.options.order_by:
            return copies
        times = model.times(model.options.order_by)
        ordered = np.sort(times[sample(len(times), MOST_TIMELESS)])
        starts = np.unique(ordered[np.arange(BLOCKS) * len(ordered) // BLOCKS])
        if len(starts) < FEWEST_BLOCKS:
            return copies
        blocks = np.searchsorted(starts, times, "right")
        return blocks if copies is None else blocks[np.unique(copies, return_index=True)[1]][copies]

    def _ks(self, examples: int) -> np.ndarray:
        return np.array([self.k if self.model.definition.has_conditions else max(1, min(self.k, examples))])

    def _ask(self, batch: Batch, workers: Workers) -> Answers:
        model, matrix = self.model, batch.matrix  # The codes of texts hold only while this matrix lives.
        if model.options.before:
            batch = batch._replace(matrix=matrix.copy())
            batch.matrix[:, -2:] = 0, END_OF_TIME
        if model.options.label:
            return self.answers_in(results.predict(model, batch, workers), matrix)
        found, distance = results.neighbors(model, batch, workers), np.full(len(matrix), np.nan)
        distance[flags(found.is_valid())] = view(found.flatten().field("distance"))
        return self._answers(np.full(len(matrix), np.nan), distance, matrix)

    def answers_in(self, predicted: Mapping[str, pa.Array], matrix: np.ndarray) -> Answers:
        """From the columns of `results.predict`."""
        return self._answers(_floats(predicted["prediction"]), _floats(predicted["nearest_distance"]), matrix)

    def _answers(self, prediction: np.ndarray, distance: np.ndarray, matrix: np.ndarray) -> Answers:
        prediction, distance = _rounded(prediction), _rounded(distance)
        if len(alone := np.flatnonzero(np.isnan(distance))):
            has_gap = incomplete_rows(self.model.definition.features, self.model.encoding.gaps(matrix[alone]))
            distance[alone if has_gap is None else alone[~has_gap]] = np.inf
        return Answers(prediction, distance)


def _rounded(values: np.ndarray) -> np.ndarray:
    """To 36 bits, so that values which differ only by the order of a sum fall in one bin."""
    bits = values.astype(np.float64).view(np.uint64)
    bits += np.uint64(1 << 15)
    bits &= ~np.uint64(0xFFFF)
    return bits.view(np.float64)
