"""Each gap of a table, filled from the k nearest rows that have that column: their mean, or their vote.

Only values that were there are used, so one filled gap never feeds another. Rows are first put in an order that depends
on their values alone, so that the table's order changes no bit of a sum.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from knnsql.neighbors.arrays import distinct_rows, stable_order, starts_of
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.features import Feature
from knnsql.neighbors.scaling import robust_scale
from knnsql.parallel import Workers
from knnsql.search.helpers import helper
from knnsql.search.kernels import Kernel
from knnsql.search.neighbors import TIE
from knnsql.unsupervised.donor_tree import TIED, GapTree, Measure, Scratch, build, nearest

# A neighbour's weight is its squared distance to minus this power.
POWERS = {"uniform": 0.0, "distance": 0.5, "inverse_square": 1.0}
# The values that one call may compare if the tree prunes nothing, so that Ctrl-C is noticed soon.
_MOST_COMPARED = 1 << 28


class _Gaps(NamedTuple):
    """Rows that lack one column. `values` takes the answers."""

    queries: np.ndarray
    groups: np.ndarray
    values: np.ndarray


@helper
def _weigh(scratch: Scratch, count: int, power: float, votes: np.ndarray) -> int:
    """Keep only the voters, each with its vote. The tie group at the k-th place shares the places that are left."""
    best, places, first, nearer = scratch.best, min(len(scratch.best), count), scratch.best[0], 0
    for i in range(places):
        if best[i] > first * TIED:
            first, nearer = best[i], i
    voters = 0
    for i in range(count):
        if scratch.squares[i] <= first * TIED:
            scratch.found[voters], scratch.squares[voters] = scratch.found[i], min(scratch.squares[i], first)
            voters += 1
    for i in range(voters):
        square = scratch.squares[i]
        votes[i] = 1.0 if square < first else (places - nearer) / (voters - nearer)
        if power and square > 0:
            votes[i] *= (best[0] / square) ** power
    return voters


@helper
def _mean(values: np.ndarray, found: np.ndarray, votes: np.ndarray) -> float:
    """Taken about one of the values, so that equal ones give exactly that."""
    origin, total, weight = values[found[0]], 0.0, 0.0
    for i in range(len(found)):
        total, weight = total + votes[i] * (values[found[i]] - origin), weight + votes[i]
    return origin + total / weight


@helper
def _winner(codes: np.ndarray, found: np.ndarray, squares: np.ndarray, votes: np.ndarray, totals: np.ndarray) -> float:
    """A draw goes to the category with the nearest voter, and then to the lowest code. `totals` stays all zeros."""
    most, least, winner = 0.0, np.inf, np.inf
    for i in range(len(found)):
        totals[int(codes[found[i]])] += votes[i]
        most = max(most, totals[int(codes[found[i]])])
    for i in range(len(found)):
        if totals[int(codes[found[i]])] * (1 + TIE) >= most:
            least = min(least, squares[i])
    for i in range(len(found)):
        if totals[int(codes[found[i]])] * (1 + TIE) >= most and squares[i] <= least * TIED:
            winner = min(winner, codes[found[i]])
    for i in range(len(found)):
        totals[int(codes[found[i]])] = 0.0
    return winner


@Kernel
def _fill(
    tree: GapTree,
    measure: Measure,
    gaps: _Gaps,
    column: int,
    power: float,
    scratch: Scratch,
    votes: np.ndarray,
    totals: np.ndarray,
) -> None:
    """`totals` has an item for each category, and none if the column holds numbers."""
    for i in range(len(gaps.values)):
        count = nearest(tree, measure, gaps.queries[i], column, gaps.groups[i], scratch)
        found = scratch.found[: _weigh(scratch, count, power, votes)]
        if not count:
            gaps.values[i] = np.nan
        elif len(totals):
            gaps.values[i] = _winner(tree.columns[column], found, scratch.squares, votes, totals)
        else:
            gaps.values[i] = _mean(tree.columns[column], found, votes)


def _scale(feature: Feature, column: np.ndarray, robust_ratio: float) -> float:
    """Of the values that are there. It is infinite for a column that tells no rows apart."""
    values = column[~np.isnan(column)]
    if not len(values) or not (span := float(np.ptp(values))):
        return np.inf
    if feature.kind == "category" or feature.scale == "none":
        return DAY if feature.kind == "date" else 1.0
    if feature.scale == "minmax":
        return span
    deviation, robust = float(((values - values[0]) / span).std()) * span, robust_scale(values)[1]
    return robust if robust and (feature.scale == "robust" or deviation > robust_ratio * robust) else deviation


def _canonical_order(columns: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """By group, and then by a hash of the row."""
    hashes = np.zeros(len(groups), np.uint64)
    for column in columns:
        hashes = (hashes ^ column.view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    order = np.argsort(hashes)
    return order[stable_order(groups[order])]


class Imputer:
    def __init__(
        self,
        columns: np.ndarray,
        features: Sequence[Feature],
        significance: Mapping[str, float],
        groups: np.ndarray,
        robust_ratio: float,
        workers: Workers,
    ) -> None:
        """`columns` is columns × rows, with a feature for each, and holds a category as codes in its sort order.

        Only the features in `significance` are compared. `groups` counts from 0 and skips no number. A z-score gives
        way to the robust scale where the deviation is over `robust_ratio` times that.
        """
        self.features, self.workers, order = features, workers, _canonical_order(columns, groups)
        columns, self.groups = np.ascontiguousarray(columns.take(order, axis=1)), groups[order].astype(np.int64)
        scales = np.array([_scale(f, column, robust_ratio) for f, column in zip(features, columns, strict=True)])
        masses = np.array([float(significance.get(feature.name, 0)) for feature in features]) * np.isfinite(scales)
        caps = np.where([feature.kind == "category" for feature in features], masses, np.inf)
        with np.errstate(over="ignore"):
            self.measure = Measure(np.minimum(np.sqrt(masses) / scales, 1e300), caps, masses)
        self.tree, moved, self.depth = build(columns, self.measure, starts_of(np.bincount(groups)), workers)
        self.rows = order[moved]

    def values(self, column: int, is_gap: np.ndarray, k: int, weights: str) -> np.ndarray:
        """For each row, what fills its gap in a column. It is NaN where there is no gap, or no row to fill it from."""
        tree, at = self.tree, np.flatnonzero(is_gap[self.rows])
        queries = np.where(self.measure.masses > 0, tree.columns[:, at].T, np.nan)
        # Rows that are alike get one search, for they may each have very many neighbours.
        distinct, index = distinct_rows(np.column_stack([queries, self.groups[at]]))
        gaps = _Gaps(distinct[:, :-1].copy(), distinct[:, -1].astype(np.int64), np.empty(len(distinct)))
        categories = int(np.nanmax(tree.columns[column])) + 1 if self.features[column].kind == "category" else 0
        steps = min(len(self.rows), 2000) * len(self.features)

        def piece(some: slice) -> None:
            part, scratch = _Gaps(*(array[some] for array in gaps)), Scratch.of(tree, k, self.depth)
            votes, totals = np.empty(len(self.rows)), np.zeros(categories)
            _fill(steps * len(part.values), tree, self.measure, part, column, POWERS[weights], scratch, votes, totals)

        most = min(1024, max(1, _MOST_COMPARED // tree.columns.size))
        self.workers.map(piece, self.workers.spans(len(distinct), steps * 1e-9, most))
        filled = np.full(len(self.rows), np.nan)
        filled[self.rows[at]] = gaps.values[index]
        return filled
