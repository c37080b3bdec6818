"""The Euclidean and cosine distances of rows that have text, sets or sparse vectors among their features.

Those features together make one sparse vector, in which half the squared distance is Σ significance · δ². A text or a
set has length 1 there, so that its δ² is 1 − cos. A blank has that length in a term of its own, which nothing shares.
"""

from typing import NamedTuple

import numpy as np

from knnsql.neighbors import terms
from knnsql.neighbors.arrays import starts_of
from knnsql.neighbors.documents import Documents
from knnsql.neighbors.encoding import Encoding
from knnsql.neighbors.metrics import Distance, Metric
from knnsql.parallel import Workers
from knnsql.search.inverted import Geometry, SparseDistance, Vectors
from knnsql.search.space import FAR


class _Part(NamedTuple):
    """One feature's part of some rows' vectors, with an item of the first three for each term that an example has."""

    row: np.ndarray
    place: np.ndarray  # in the feature's vocabulary
    weight: np.ndarray
    private: np.ndarray
    square: np.ndarray


class _Weighting:
    """What the terms of one feature weigh, given the examples."""

    def __init__(self, documents: Documents, column: int, factor: float, matrix: np.ndarray) -> None:
        self.documents, self.column, self.factor = documents, column, factor
        self.has_unit_length = documents.feature.kind != "sparse"
        (keys, place), sizes = documents.vocabulary, np.diff(documents.examples.offsets)
        copies = np.bincount(matrix[:, column].astype(np.intp), minlength=len(sizes))
        self.examples_with = np.bincount(place, np.repeat(copies, sizes), len(keys))
        # The last weight is that of a term which no example has.
        counts = np.append(self.examples_with, 0).astype(np.int64)
        self.weights = terms.rarity(counts, len(matrix)) if documents.feature.kind == "text" else np.ones(len(counts))
        largest = np.full(len(keys), 1e-100)
        np.maximum.at(largest, place, np.abs(documents.examples.values))
        self.base = largest * self.weights[:-1]  # each term's, for the bounds of the inverted index

    def part(self, points: np.ndarray) -> _Part:
        found, count = self.documents.of(points[:, self.column]), len(points)
        row, place = np.repeat(np.arange(count), np.diff(found.offsets)), self.documents.places(found.keys)
        weight, private = found.values * self.weights[place], np.zeros(count)
        square = np.bincount(row, weight * weight, count) * 1.0
        if self.has_unit_length:
            weight *= self.factor / np.sqrt(square)[row]
            private[square == 0], square = self.factor**2, np.full(count, self.factor**2)
        else:
            weight, square = weight * self.factor, square * self.factor**2
        if not (is_known := place < len(self.examples_with)).all():
            private += np.bincount(row[~is_known], np.square(weight[~is_known]), count)
            row, place, weight = row[is_known], place[is_known], weight[is_known]
        return _Part(row, place, weight, private, square)


class SparseMetric(Metric, SparseDistance):
    """A point is a row with its gaps filled, which still has its documents' codes."""

    def __init__(self, distance: Distance, matrix: np.ndarray, workers: Workers) -> None:
        super().__init__(distance, matrix, workers)
        is_cosine, weights = distance.options.metric == "cosine", self.scaler.weights
        self.weightings: list[_Weighting] = []
        is_dense = weights > 0
        for j, documents in distance.encoding.documents.items():
            is_dense[column := distance.slices[j].start] = False
            # Half the squared distance is measured, but a sparse vector's whole one counts under euclidean.
            factor = weights[column] * (2**0.5 if documents.feature.kind == "sparse" and not is_cosine else 1)
            if factor:
                self.weightings.append(_Weighting(documents, column, float(factor), matrix))
        self.dense = np.flatnonzero(is_dense)

        # Terms are numbered from the rarest, through all the features.
        counts = [one.examples_with for one in self.weightings]
        order = np.argsort(np.concatenate([[], *counts]), stable=True)
        rank, base = np.argsort(order), np.concatenate([[], *(one.base for one in self.weightings)])[order]
        self.ranks = np.split(rank, starts_of(np.array([*map(len, counts)]))[1:])[:-1]
        scales = np.full(len(self.dense), 0.5**0.5) if is_cosine else weights[self.dense]
        self.geometry = Geometry(scales, np.where(self.scaler.categories[self.dense], scales, FAR), base, is_cosine)

        have_unit_length = [one.has_unit_length for one in self.weightings]
        self.may_be_undefined = is_cosine and not any(have_unit_length)
        if self.weightings and all(have_unit_length) and not len(self.dense):
            self.unrelated = 1.0 if is_cosine else sum(one.factor**2 for one in self.weightings) ** 0.5

    def _only_weights_follow(self, encoding: Encoding) -> bool:
        return False

    @property
    def measure(self) -> SparseDistance:
        return self

    def points(self, matrix: np.ndarray) -> np.ndarray:
        return np.where(self.scaler.weights > 0, self.scaler.fill(matrix), 0.0).astype(np.float64, copy=False)

    def undefined(self, points: np.ndarray) -> np.ndarray | None:
        if not self.may_be_undefined:
            return None
        dense, parts = self._scaled(points)
        is_zero = ~dense.any(axis=1) & (sum(part.square for part in parts) == 0)
        return is_zero if is_zero.any() else None

    def _scaled(self, points: np.ndarray) -> tuple[np.ndarray, list[_Part]]:
        """The dense coordinates, and each feature's part of the sparse vectors. Under cosine, of length 1 in all."""
        dense, parts = points.take(self.dense, axis=1), [one.part(points) for one in self.weightings]
        if not self.geometry.is_cosine:
            return dense, parts
        with np.errstate(over="ignore"):
            dense = np.clip((dense - self.scaler.origin[self.dense]) * self.scaler.weights[self.dense], -FAR, FAR)
        square = np.vecdot(dense, dense) + sum(part.square for part in parts)
        length = np.sqrt(square := np.where(square > 0, square, 1.0))
        parts = [_Part(*p[:2], p.weight / length[p.row], p.private / square, p.square / square) for p in parts]
        return dense / length[:, None], parts

    def vectors(self, points: np.ndarray) -> Vectors:
        dense, parts = self._scaled(points)
        keys = (part.row << 32 | rank[part.place] for part, rank in zip(parts, self.ranks, strict=True))
        pairs, zeros = np.concatenate([np.empty(0, np.int64), *keys]), np.zeros(len(points))
        pairs = pairs[order := np.argsort(pairs)]
        return Vectors(
            dense,
            np.searchsorted(pairs, np.arange(len(points) + 1) << 32),
            pairs.astype(np.int32),
            np.concatenate([[], *(part.weight for part in parts)])[order],
            sum((part.private for part in parts), zeros),
            sum((part.square for part in parts), zeros),
        )

    def differences(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        (dense_x, parts_x), (dense_a, parts_a) = (self._scaled(self.points(rows)) for rows in (x, a))
        differences = np.zeros((len(self.scaler.weights), len(x)))
        with np.errstate(over="ignore"):
            differences[self.dense] = np.minimum(
                np.abs(dense_x - dense_a) * self.geometry.weights, self.geometry.caps
            ).T
        for weighting, own, other in zip(self.weightings, parts_x, parts_a, strict=True):
            keys = np.r_[own.row << 32 | own.place, other.row << 32 | other.place]
            pairs, pair_of = np.unique(keys, return_inverse=True)
            deltas = np.bincount(pair_of, np.r_[own.weight, -other.weight])
            squares = np.bincount(pairs >> 32, deltas * deltas, len(x)) + own.private + other.private
            differences[weighting.column] = np.sqrt(squares / 2)
        return differences
