"""A model whose table has only gained rows at its end. A few queries cost the size of those rows, and not the table's.

New rows change the scaling a little, so the old index measures every distance within a known factor of the truth.
That finds a few old examples that must hold each query's neighbours. They and the new rows make a small model, with
the exact scaling of all, and it answers. Once that has cost as much as a new index would, one is built.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from knnsql.model.examples import Examples, Rows
from knnsql.model.labels import Labels, balanced
from knnsql.model.model import K, Model
from knnsql.model.predictors import Batch
from knnsql.neighbors.arrays import Column, from_numpy, starts_of
from knnsql.neighbors.index import Block, Query
from knnsql.neighbors.scaling import MOST_GROWTH
from knnsql.parallel import Workers
from knnsql.search.neighbors import TIE

# A table with fewer rows than this is read again in little time, and so is one that has grown by over MOST_GROWTH.
FEWEST_ROWS = 30_000
# The most by which the weights of two features may have moved apart.
MOST_STRETCH = 1.5
# Making a small model costs about as much as indexing this many rows, besides its own.
SETUP_ROWS = 10_000
# The old index is first asked for twice k and this many more.
SPARE = 16
# DuckDB's batches have this many rows when more are to come.
FULL_BATCH = 2048


def is_worth_appending(base: Model, size: int) -> bool:
    """Whether to keep this model's index for a table that may have grown to this size."""
    is_large = len(base.examples) >= FEWEST_ROWS and bool(base.options.label)
    return is_large and 0 < size - len(base.rows) <= MOST_GROWTH * len(base.rows)


class Appended:
    """A base model and the rows appended since. It answers as a `Model` of the whole table would."""

    def __init__(self, base: Model, tail: Rows, workers: Workers) -> None:
        """The tail's encoding extends the base's, and its fingerprint is that of the whole table."""
        self.base, self.rows, self.definition, self.function = base, tail, base.definition, base.function
        self.new, self.size = tail.usable(self.definition), len(base.examples) + len(tail)
        features = tail.matrix[:, : base.metric.distance.width]
        metric = (
            base.metric.extended(tail.encoding, len(base.usable), features, workers)
            if len(self.new) == len(tail)
            else None
        )
        is_defined = metric and not (metric.may_be_undefined and metric.undefined(metric.points(features)) is not None)
        self.stretch = metric.scaler.stretch_from(base.metric.scaler) if metric and is_defined else np.inf
        self.metric = metric or base.metric
        self.built: Model | None = None
        self._spent = 0  # the work done so far, as a number of rows that could have been indexed instead
        self._lock = threading.Lock()

    @property
    def is_useful(self) -> bool:
        """Not if a new row is left out, or if the distance has changed by more than a small factor."""
        return self.stretch <= MOST_STRETCH

    def ks(self, k: K) -> np.ndarray:
        """As `Model.ks`. FEWEST_ROWS exceeds the largest k, so the base alone can check it."""
        return self.base.ks(k)

    def whole(self, workers: Workers) -> Model:
        """The model of all the rows, built once."""
        with self._lock:
            if not self.built:
                self.built = Model.of(self.definition, self.base.rows.followed_by(self.rows), self.function, workers)
            return self.built

    def asked(
        self, columns: Sequence[Column], k: K, workers: Workers, for_classes: bool = False
    ) -> tuple[Model, Batch]:
        """As `Model.asked`. The model that it returns serves only this batch."""
        base, ks = self.base, self.ks(k)
        self._spent += SETUP_ROWS + len(self.new) + len(columns[0]) * (2 * int(ks.max()) + SPARE)
        is_large = self._spent > len(base.rows) or len(columns[0]) >= FULL_BATCH
        if self.built or is_large or (for_classes and not base.has_classes):
            return self.whole(workers).asked(columns, k, workers)
        batch = Batch(replace(base, rows=self.rows).encode(columns), ks)
        candidates = self._candidates(batch, workers)
        self._spent += len(candidates)
        return self._model_of(candidates), batch

    def _candidates(self, batch: Batch, workers: Workers) -> np.ndarray:
        """Old examples among which are each row's k nearest old ones under the new scaling, and the next tie group."""
        base, k, stretch = self.base, int(batch.ks.max()) or 1, self.stretch * (1 + 2 * TIE)
        found = [base.cached("one of each class", lambda: _one_of_each_class(base))]
        index, rows, wanted = base.index(workers), np.arange(len(batch.matrix)), 2 * k + SPARE

        def unsure(block: Block) -> np.ndarray:
            """The rows whose list may end before the distance that it must reach."""
            offsets, distance, example, _ = block.listing
            found.append(example)
            padded, last = np.append(distance, 0.0), offsets[1:] - 1
            kth = padded[np.minimum(offsets[:-1] + k - 1, last)]
            # The first example that cannot tie with the k-th is no nearer than the next tie group.
            nearer = np.diff(starts_of(distance <= block.listing.per_entry(kth * stretch))[offsets])
            beyond = padded[np.minimum(offsets[:-1] + nearer, last)]
            return block.rows[(np.diff(offsets) >= wanted) & (padded[last] <= beyond * stretch)]

        while len(rows):
            again = index.map(unsure, Query(batch.matrix[rows], wanted), index.examples, workers)
            rows, wanted = rows[np.concatenate([rows[:0], *again])], 4 * wanted
        return np.unique(np.concatenate(found))

    def _model_of(self, candidates: np.ndarray) -> Model:
        base, new, old, options = self.base, self.new, self.base.examples.take(candidates), self.definition.options
        assert old.labels and new.labels
        labels = Labels(pa.concat_arrays([old.labels.array, new.labels.array]), old.labels.name, old.labels.trims)
        weights = None if old.weights is None or new.weights is None else np.concatenate([old.weights, new.weights])
        examples = Examples(np.concatenate([old.matrix, new.matrix]), labels, weights)
        model = Model(self.definition, self.rows, examples, self.metric, examples)
        new_ids = self.rows.columns[options.id] if options.id else from_numpy(np.arange(len(new)) + len(base.rows) + 1)
        model.cached("example ids", lambda: pa.concat_arrays([base.example_ids.take(from_numpy(candidates)), new_ids]))
        if options.class_weights == "balanced":
            code_of = np.empty(len(base.labels.classes), np.intp)
            code_of[base.labels.codes[candidates]] = labels.codes[: len(old)]
            sizes = np.bincount(labels.codes[len(old) :], minlength=len(labels.classes))
            sizes[code_of] += base.cached("class sizes", lambda: np.bincount(base.labels.codes))
            model.cached("class weights", lambda: balanced(sizes))
        return model


def _one_of_each_class(model: Model) -> np.ndarray:
    """An example with each spelling of a label, so that a small model has every class."""
    if not model.has_classes:
        return np.zeros(1, np.intp)
    codes = Labels(model.labels.array, "", trims=False).codes
    examples = np.empty(codes.max() + 1, np.intp)
    examples[codes] = np.arange(len(codes))
    return examples
