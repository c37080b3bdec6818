"""Each gap of a table, filled from the k nearest rows that have that column: their mean, median or vote.

Only values that were there are used, so one filled gap never feeds another. Rows are first put in an order that depends
on their values alone, so that the table's order changes no bit of a sum.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from knnsql.model import pools, vote
from knnsql.neighbors.arrays import distinct_rows, stable_order, starts_of
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.encoding import content_order
from knnsql.neighbors.entries import NO_COUNTS, Entries, Listing
from knnsql.neighbors.features import Feature
from knnsql.neighbors.points import UniquePoints
from knnsql.neighbors.scaling import robust_scale
from knnsql.options import KERNELS, WEIGHTS, Options
from knnsql.parallel import Workers
from knnsql.search.neighbors import TIE, Neighbors, Queries, cut_at_kth
from knnsql.unsupervised.donor_tree import DonorTree, Measure, Scratch, build, find_donors
from knnsql.unsupervised.fillable import Fillable

# The others need the tie group after the k-th place, which the search for donors does not find.
WEIGHTINGS = tuple(weights for weights in WEIGHTS if weights not in KERNELS)
# The values that one call may compare if the tree prunes nothing, so that Ctrl-C is noticed soon.
_MOST_COMPARED = 1 << 28
# The most donors held at once, besides those of the last query.
_MOST_HELD = 1 << 16
# Queries that have the same columns are tried a few at a time, if they are at least this many.
_FEWEST_ALIKE, _TRIED = 32, 8
# They get donors of their own if ties would make them list each row of the table this many times.
_MOST_LISTINGS = 4
NONE = np.empty(0)


class Donors(NamedTuple):
    """Rows that may fill a gap, and a tree of their points."""

    rows: np.ndarray  # of the table
    tree: DonorTree
    depth: int
    points: UniquePoints | None = None  # None if each row is a point, in the tree's order
    point_at: np.ndarray = NO_COUNTS  # for each place in the tree


class Ballot:
    """How some donors fill a column: by their vote on a category, their median of integers, or else their mean."""

    def __init__(self, donors: Donors, target: Fillable, circle: tuple[float, float] | None, options: Options) -> None:
        values = np.nan_to_num(target.values[0, donors.rows])  # a row with no value is never found
        self.ks, self.rules, self.circle = np.array([options.k], np.int64), vote.Rules.of(options), circle
        self.classes = int(values.max()) + 1 if target.feature.kind == "category" else 0
        codes = values.astype(np.int32) if self.classes else None
        self.entries = Entries.pooled(donors.points, codes, self.classes) if donors.points else Entries(None)
        pool_of = np.arange(len(values)) if self.entries.pool_of is None else self.entries.pool_of
        is_integer = target.categories is not None and not self.classes
        self.runs = pools.Runs.of(pool_of, values, None) if is_integer else None
        self.moments = pools.moments(pool_of, values, None)
        if circle:  # The circle is also cut half way round.
            low, high = circle
            self.turned = pools.moments(pool_of, np.where(values < (low + high) / 2, values + high - low, values), None)

    def fills(self, listing: Listing) -> np.ndarray:
        """NaN for a query with no donor."""
        voters = self._voters(listing, self.moments)
        if self.classes:
            voters = voters._replace(outcome=voters.outcome.round().astype(np.int32))
            tally = vote.classify(voters, self.ks, self.rules, np.ones(self.classes))
            return np.where(tally.prediction < 0, np.nan, tally.prediction)
        mean, tally = self._mean(voters)
        if self.runs:
            return self.runs.medians(voters, tally, pools.whole_runs(listing.entry), lower=True)
        if not self.circle:
            return mean
        (low, high), (other, turned) = self.circle, self._mean(self._voters(listing, self.turned))
        is_closer = turned.support < tally.support - TIE * (high - low)
        return np.where(is_closer, np.where(other >= high, other - (high - low), other), mean)

    @staticmethod
    def _voters(listing: Listing, moments: np.ndarray) -> vote.Voters:
        mean, variance = moments[1:].take(listing.entry, axis=1)
        return vote.Voters(listing.offsets, listing.distance, mean, listing.counts, NONE, variance)

    def _mean(self, voters: vote.Voters) -> tuple[np.ndarray, vote.Tally]:
        """It is taken about the nearest donor's value, so that a timestamp keeps its last digits."""
        origin = np.append(voters.outcome, np.nan)[voters.offsets[:-1]]
        tally = vote.regress(voters._replace(outcome=voters.outcome - voters.per_entry(origin)), self.ks, self.rules)
        return origin + tally.prediction, tally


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
        self.workers = workers
        order = content_order(columns.T, [None] * len(columns))
        order = order[stable_order(groups[order])]
        columns, self.groups = np.ascontiguousarray(columns.take(order, axis=1)), groups[order].astype(np.int64)
        scales = np.array([_scale(f, column, robust_ratio) for f, column in zip(features, columns, strict=True)])
        masses = np.array([float(significance.get(feature.name, 0)) for feature in features]) * np.isfinite(scales)
        caps = np.where([feature.kind == "category" for feature in features], masses, np.inf)
        with np.errstate(over="ignore"):
            self.measure = Measure(np.minimum(np.sqrt(masses) / scales, 1e300), caps, masses)
        tree, moved, depth = build(columns, self.measure, starts_of(np.bincount(groups)), workers)
        self.everyone = Donors(order[moved], tree, depth)

    def values(self, column: int, target: Fillable, circle: tuple[float, float] | None, options: Options) -> np.ndarray:
        """For each row, what fills its gap in a column. It is NaN where there is no gap, or no row to fill it from."""
        everyone = self.everyone
        at = np.flatnonzero(target.is_gap[everyone.rows])
        points = np.where(self.measure.masses > 0, everyone.tree.columns[:, at].T, np.nan)
        # Rows that are alike get one search, for they may each have very many neighbours.
        distinct, index = distinct_rows(np.column_stack([points, self.groups[at]]))
        queries, groups = Queries(distinct[:, :-1].copy(), options.k), distinct[:, -1].astype(np.int64)
        found, is_left = np.empty(len(groups)), np.ones(len(groups), bool)

        def fill(donors: Donors, these: np.ndarray) -> None:
            ballot = Ballot(donors, target, circle, options)

            def piece(some: slice) -> None:
                blocks = self._nearest(donors, queries.take(these[some]), groups[these[some]], column)
                listings = (listing for block in blocks for _, listing in ballot.entries.listings(block))
                found[these[some]] = np.concatenate([ballot.fills(listing) for listing in listings])

            most = min(1024, max(1, _MOST_COMPARED // donors.tree.columns.size))
            self.workers.map(piece, self.workers.spans(len(these), _steps(donors) * 1e-9, most))
            is_left[these] = False

        for these in self._much_tied(queries, groups, column):
            fill(self._pooled(~np.isnan(queries.points[these[0]]), column), these)
        if is_left.any():
            fill(everyone, np.flatnonzero(is_left))
        filled = np.full(len(everyone.rows), np.nan)
        filled[everyone.rows[at]] = found[index]
        return filled

    def _much_tied(self, queries: Queries, groups: np.ndarray, column: int) -> Iterator[np.ndarray]:
        """Sets of queries that have the same columns, and very many tied donors.

        All the rows that share only a category with a query, for example, are equally near it.
        """
        pattern = distinct_rows(np.isnan(queries.points).view(np.uint8))[1]
        order, starts = stable_order(pattern), starts_of(np.bincount(pattern))
        for one in np.flatnonzero(np.diff(starts) >= _FEWEST_ALIKE):
            these = order[starts[one] : starts[one + 1]]
            tried = these[:: len(these) // _TRIED]
            blocks = self._nearest(self.everyone, queries.take(tried), groups[tried], column)
            tied = sum(len(block.point) for block in blocks) / len(tried) - queries.k
            if tied * len(these) > _MOST_LISTINGS * len(self.groups):
                yield these

    def _pooled(self, compared: np.ndarray, column: int) -> Donors:
        """The rows that have a column, as points that differ in the compared ones."""
        at = np.flatnonzero(~np.isnan(self.everyone.tree.columns[column]))
        points = UniquePoints(np.column_stack([self.everyone.tree.columns[compared][:, at].T, self.groups[at]]))
        columns = np.full((len(compared), len(points.points)), np.nan)
        columns[column], columns[compared] = 0, points.points[:, :-1].T
        sizes = np.bincount(points.points[:, -1].astype(np.intp), minlength=self.groups[-1] + 1)
        tree, moved, depth = build(columns, self.measure, starts_of(sizes), self.workers)
        return Donors(self.everyone.rows[at], tree, depth, points, moved.astype(np.int32))

    def _nearest(self, donors: Donors, queries: Queries, groups: np.ndarray, column: int) -> Iterator[Neighbors]:
        """The queries' nearest points, in blocks. Distances are scaled up to all the columns, as in scikit-learn."""
        scratch, room = Scratch.of(queries.k, donors.depth), donors.tree.columns.shape[1] + _MOST_HELD
        counts = NO_COUNTS if donors.points is None or donors.points.counts is None else donors.points.counts
        while len(groups):
            out = Neighbors(np.empty(len(groups) + 1, np.int64), np.empty(room, np.int32), np.empty(room))
            steps = _steps(donors) * len(groups)
            done = find_donors(steps, donors.tree, self.measure, queries.points, groups, column, scratch, out)
            places, squares = out.point[: out.offsets[done]], out.distance[: out.offsets[done]]
            point = donors.point_at[places] if donors.points else places
            distances = np.sqrt(squares) * np.sqrt(self.measure.masses.sum())
            yield cut_at_kth(queries, counts, Neighbors(out.offsets[: done + 1], point, distances))
            queries, groups = queries.take(slice(done, None)), groups[done:]


def _steps(donors: Donors) -> int:
    """Roughly how many values a query compares."""
    width, size = donors.tree.columns.shape
    return int(min(size, 2000) * width)
