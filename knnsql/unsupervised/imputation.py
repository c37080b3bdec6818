"""Each gap of a table, filled from the k nearest rows that have that column: their mean, or their vote.

Only values that were there are used, so one filled gap never feeds another. Rows are first put in an order that depends
on their values alone, so that the table's order changes no bit of a sum.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from knnsql.model import vote
from knnsql.neighbors.arrays import distinct_rows, stable_order, starts_of
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.encoding import content_order
from knnsql.neighbors.entries import NO_COUNTS
from knnsql.neighbors.features import Feature
from knnsql.neighbors.scaling import robust_scale
from knnsql.options import KERNELS, WEIGHTS, Options
from knnsql.parallel import Workers
from knnsql.search.neighbors import Neighbors, Queries, cut_at_kth
from knnsql.unsupervised.donor_tree import Measure, Scratch, build, find_donors

# The others need the tie group after the k-th place, which the search for donors does not find.
WEIGHTINGS = tuple(weights for weights in WEIGHTS if weights not in KERNELS)
# The values that one call may compare if the tree prunes nothing, so that Ctrl-C is noticed soon.
_MOST_COMPARED = 1 << 28
# The most donors held at once, besides those of the last query.
_MOST_HELD = 1 << 16


def _vote(donors: Neighbors, values: np.ndarray, categories: int, options: Options) -> np.ndarray:
    """Each query's winning code or, with no categories, its mean. It is NaN with no donor."""
    voters = vote.Voters(donors.offsets, donors.distance, values[donors.point], NO_COUNTS, np.empty(0), np.empty(0))
    ks, rules = np.array([options.k], np.int64), vote.Rules.of(options)
    if categories:
        tally = vote.classify(voters._replace(outcome=voters.outcome.astype(np.int32)), ks, rules, np.ones(categories))
        return np.where(tally.prediction < 0, np.nan, tally.prediction)
    # The mean is taken about the nearest donor's value, so that a timestamp keeps its last digits.
    origin = np.append(voters.outcome, np.nan)[voters.offsets[:-1]]
    return (
        origin + vote.regress(voters._replace(outcome=voters.outcome - voters.per_entry(origin)), ks, rules).prediction
    )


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
        self.features, self.workers = features, workers
        order = content_order(columns.T, [None] * len(columns))
        order = order[stable_order(groups[order])]
        columns, self.groups = np.ascontiguousarray(columns.take(order, axis=1)), groups[order].astype(np.int64)
        scales = np.array([_scale(f, column, robust_ratio) for f, column in zip(features, columns, strict=True)])
        masses = np.array([float(significance.get(feature.name, 0)) for feature in features]) * np.isfinite(scales)
        caps = np.where([feature.kind == "category" for feature in features], masses, np.inf)
        with np.errstate(over="ignore"):
            self.measure = Measure(np.minimum(np.sqrt(masses) / scales, 1e300), caps, masses)
        self.tree, moved, self.depth = build(columns, self.measure, starts_of(np.bincount(groups)), workers)
        self.rows = order[moved]

    def values(self, column: int, is_gap: np.ndarray, options: Options) -> np.ndarray:
        """For each row, what fills its gap in a column. It is NaN where there is no gap, or no row to fill it from."""
        tree, at = self.tree, np.flatnonzero(is_gap[self.rows])
        queries = np.where(self.measure.masses > 0, tree.columns[:, at].T, np.nan)
        # Rows that are alike get one search, for they may each have very many neighbours.
        distinct, index = distinct_rows(np.column_stack([queries, self.groups[at]]))
        queries, groups = distinct[:, :-1].copy(), distinct[:, -1].astype(np.int64)
        values = tree.columns[column]
        categories = int(np.nanmax(values)) + 1 if self.features[column].kind == "category" else 0
        steps = min(len(self.rows), 2000) * len(self.features)

        def piece(some: slice) -> np.ndarray:
            blocks = self._donors(Queries(queries[some], options.k), groups[some], column, steps)
            return np.concatenate([_vote(donors, values, categories, options) for donors in blocks])

        most = min(1024, max(1, _MOST_COMPARED // tree.columns.size))
        found = np.concatenate(self.workers.map(piece, self.workers.spans(len(distinct), steps * 1e-9, most)))
        filled = np.full(len(self.rows), np.nan)
        filled[self.rows[at]] = found[index]
        return filled

    def _donors(self, queries: Queries, groups: np.ndarray, column: int, steps: int) -> Iterator[Neighbors]:
        """The queries' donors, in blocks. Distances are scaled up to all the columns, as in scikit-learn."""
        scratch, room = Scratch.of(queries.k, self.depth), len(self.rows) + _MOST_HELD
        while len(groups):
            out = Neighbors(np.empty(len(groups) + 1, np.int64), np.empty(room, np.int32), np.empty(room))
            done = find_donors(
                steps * len(groups), self.tree, self.measure, queries.points, groups, column, scratch, out
            )
            distances = np.sqrt(out.distance[: out.offsets[done]]) * np.sqrt(self.measure.masses.sum())
            yield cut_at_kth(
                queries, NO_COUNTS, Neighbors(out.offsets[: done + 1], out.point[: len(distances)], distances)
            )
            queries, groups = queries.take(slice(done, None)), groups[done:]
