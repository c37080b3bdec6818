"""The two tasks. A classifier or a regressor gives the examples in an index their labels, and has neighbours vote."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from knnsql.model import pools, vote
from knnsql.model.examples import Examples
from knnsql.model.fused import Fused
from knnsql.model.vote import Ballots, Rules, Tally, Voters, voted
from knnsql.neighbors.arrays import starts_of
from knnsql.neighbors.entries import Entries, Groups
from knnsql.neighbors.index import Block, NeighborIndex, Query
from knnsql.options import WEIGHTS, Options
from knnsql.parallel import Workers

NONE = np.empty(0)
# The most classes for which examples that share no category with a query are counted, and not listed.
MOST_COUNTED_CLASSES = 256
# Results that need every voter are fused with the search only up to this k.
MOST_LISTED_K = 200
# For a median, the examples at a point are listed one by one unless some point has more than this.
MOST_LISTED_DUPLICATES = 32
# A difference that is under this share of the total has lost too many digits, and is summed anew.
LEAST_REMAINDER = 1e-4


class Batch(NamedTuple):
    """Rows to answer."""

    matrix: np.ndarray
    ks: np.ndarray  # int64, one for each row or one for all; 0 for a NULL
    excluded: np.ndarray | None = None  # for each row, the group whose examples are no neighbours of it, or -1
    groups: Groups = Groups()
    reach: int = 0  # list this many neighbours, if that is more than the k that vote

    def ks_of(self, rows: np.ndarray) -> np.ndarray:
        return self.ks if len(self.ks) == 1 else self.ks[rows]

    def query(self, within: float | None, next_group: bool = False, all_ties: bool = True) -> Query:
        k = int(self.ks[0] if len(self.ks) == 1 else self.ks.max(initial=0))
        radius = np.inf if within is None else within
        return Query(self.matrix, max(k, self.reach, 1), radius, self.excluded, self.groups, next_group, all_ties)


class Predictor:
    """Duplicates of one class, or duplicates in regression, vote as one pool, unless `by_example`."""

    support: str  # the name of the result's second column
    kind: pa.DataType  # of a prediction
    outcomes: np.ndarray  # each example's class code or value
    entries: Entries
    outcome: np.ndarray  # each entry's
    variance = class_weights = NONE
    _wants_median = False

    def __init__(self, index: NeighborIndex, examples: Examples, options: Options, by_example: bool) -> None:
        self.index, self.options, self.rules, self.weights = index, options, Rules.of(options), examples.weights
        self.by_example = by_example or self.rules.ties == vote.FIRST
        self._rests = WeakKeyDictionary[Groups, np.ndarray]()

    def _pool(self, entries: Entries) -> None:
        self.entries, pool_of, weights = entries, entries.pool_of, self.weights
        self.mass = NONE if weights is None else weights if pool_of is None else np.bincount(pool_of, weights)

    def tally(self, voters: Voters, ks: np.ndarray, weights: str | None = None) -> Tally:
        """The vote, under the model's own weighting unless another is given."""
        return self._tally(voters, ks, self.rules._replace(weights=WEIGHTS.index(weights)) if weights else self.rules)

    def _tally(self, voters: Voters, ks: np.ndarray, rules: Rules) -> Tally:
        raise NotImplementedError

    def query(self, batch: Batch, next_group: bool = False) -> Query:
        """Triangular and Gaussian weights need the tie group after the last. `next_group` asks for it in any case."""
        next_group = next_group or self.rules.weights >= vote.TRIANGULAR
        query = batch.query(self.options.within, next_group, all_ties=self.rules.ties != vote.FIRST)
        return query._replace(radius=self.index.farthest.radius) if self._counts_farthest else query

    def map[Result](
        self, use: Callable[[np.ndarray, Voters], Result], batch: Batch, workers: Workers, next_group: bool = False
    ) -> list[Result]:
        """What `use` makes of each block of rows and their voters. A row with a missing number is in no block."""
        query = self.query(batch, next_group)
        return self.index.map(lambda block: use(block.rows, self.voters(block, query)), query, self.entries, workers)

    def answer(
        self, result: Callable[[Voters, Tally], pa.Array], kind: pa.DataType, batch: Batch, workers: Workers
    ) -> pa.Array:
        """`result` for each row, or NULL where a number is missing."""
        query = self.query(batch)
        fused = self.fused if query.k <= MOST_LISTED_K else None
        found = fused.answer(result, kind, query, batch.ks, workers) if fused else None
        return self._unfused(result, kind, batch, workers) if found is None else found

    def _unfused(
        self, result: Callable[[Voters, Tally], pa.Array], kind: pa.DataType, batch: Batch, workers: Workers
    ) -> pa.Array:
        query = self.query(batch)

        def use(block: Block) -> pa.Array:
            voters = self.voters(block, query)
            return result(voters, self._tally(voters, batch.ks_of(block.rows), self.rules))

        return self.index.answer(use, kind, query, self.entries, workers, merges_rows=len(batch.ks) == 1)

    def predictions(self, batch: Batch, workers: Workers) -> pa.Array:
        """Each row's class code or value. That alone takes less work than a whole tally."""
        if self.fused and (found := self.fused.predict(self.query(batch), batch.ks, workers)) is not None:
            return found
        return self._unfused(lambda _, tally: voted(tally, tally.prediction), self.kind, batch, workers)

    @property
    def _sorts_pools(self) -> bool:
        return self._wants_median and not self.by_example

    @cached_property
    def fused(self) -> Fused | None:
        """The quicker way to answer large jobs, if it suits this predictor."""
        if self._counts_farthest or self._sorts_pools or not Fused.suits(self.index, self.entries):
            return None
        ballots = Ballots.of(self.entries, self.outcome, self.mass, self.variance, self.class_weights)
        return Fused(self.index, ballots, self.rules, self.entries.longest)

    def voters(self, block: Block, query: Query) -> Voters:
        offsets, distance, entry, counts = block.listing
        outcome, mass, variance = (v.take(entry) if len(v) else v for v in (self.outcome, self.mass, self.variance))
        outcome = outcome.astype(np.int32) if outcome.dtype == np.uint8 else outcome
        voters = Voters(offsets, distance, outcome, counts, mass, variance)
        if len(block.removed) and (len(mass) or len(variance)):  # the counts are already without the excluded
            if query.groups not in self._rests:
                parts = self.entries.parts(query.groups)
                self._rests[query.groups] = pools.moments_without(parts, self.outcomes, self.weights)
            rest = self._rests[query.groups][:, block.removed]
            if len(mass):
                mass[block.removed_at] = rest[0]
            if len(variance):
                outcome[block.removed_at], variance[block.removed_at] = rest[1:]
        return self._with_farthest(voters, block, query) if self._counts_farthest else voters

    # When all features are categories that hardly repeat, a query ties with nearly every example at the greatest
    # distance. So only the nearer ones are searched for, and the others vote as what is left of the totals.

    @property
    def _counts_farthest(self) -> bool:
        plain = not self.by_example and self.options.within is None and self._cells <= MOST_COUNTED_CLASSES
        is_weighted_median = self._wants_median and self.weights is not None
        return plain and not is_weighted_median and self.index.farthest.distance < np.inf

    _cells = 1  # totals for each query: one for each class, or one in regression
    _totals: np.ndarray | None = None

    def _moments(self, cell: np.ndarray, size: int, voters: Voters) -> np.ndarray:
        """Sums over entries, for each of `size` queries or cells: examples, mass, and any more that the task needs."""
        raise NotImplementedError

    def _pools(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outcome and the variance of entries with these sums."""
        raise NotImplementedError

    def _sums(self, query_of: np.ndarray, size: int, examples: np.ndarray) -> np.ndarray:
        mass = NONE if self.weights is None else self.weights[examples]
        return self._moments(query_of, size, Voters(NONE, NONE, self.outcomes[examples], NONE, mass, NONE))

    def _unlisted(self, block: Block, i: int, query: Query) -> np.ndarray:
        """The examples that the block's query i neither lists nor excludes."""
        listed = block.listing.entry[block.listing.offsets[i] : block.listing.offsets[i + 1]]
        pool_of = np.arange(len(self.outcomes)) if self.entries.pool_of is None else self.entries.pool_of
        is_left = ~np.isin(pool_of, listed)
        if query.excluded is not None:
            is_left[query.groups.members(query.excluded[block.rows[i : i + 1]])[1]] = False
        return np.flatnonzero(is_left)

    def _with_farthest(self, voters: Voters, block: Block, query: Query) -> Voters:
        rows, short = block.rows, (voters.examples() < query.k) | query.next_group
        if not short.any():
            return voters
        if self._totals is None:
            self._totals = self._sums(np.zeros(len(self.outcomes), np.intp), 1, np.arange(len(self.outcomes)))
        totals = np.tile(self._totals, len(rows))
        rest = totals - self._moments(voters.per_entry(np.arange(len(rows))), len(rows), voters)
        by_query = rest.reshape(len(rest), len(rows), self._cells)
        if query.excluded is not None:
            groups, group_at = np.unique(query.excluded[rows], return_inverse=True)
            group_of, excluded = query.groups.members(groups)
            by_query -= self._sums(group_of, len(groups), excluded).reshape(len(rest), len(groups), -1)[:, group_at]
        added = np.flatnonzero((rest[0] > 0) & np.repeat(short, self._cells))
        # Rows 1 and 3 are the mass and the squares. Few queries can list or exclude nearly all of either.
        is_lost = (rest[1::2, added] < LEAST_REMAINDER * totals[1::2, added]).any(axis=0)
        for i in np.unique(added[is_lost] // self._cells):
            others = self._unlisted(block, i, query)
            by_query[:, i] = self._sums(np.zeros(len(others), np.intp), 1, others)
        outcome, variance = (values[added] for values in self._pools(rest))
        query_of, listed = added // self._cells, len(voters.distance)

        def extended(column: np.ndarray, default: float, more: np.ndarray | float) -> np.ndarray:
            column = column if len(column) else np.full(listed, default, column.dtype)
            return np.insert(column, voters.offsets[query_of + 1], more)

        return Voters(
            voters.offsets + starts_of(np.bincount(query_of, minlength=len(rows))),
            extended(voters.distance, 0, self.index.farthest.distance),
            extended(voters.outcome, 0, outcome),
            extended(voters.counts, 1, rest[0, added]),
            NONE if self.weights is None else extended(voters.mass, 0, np.maximum(rest[1, added], 1e-300)),
            extended(voters.variance, 0, variance),
        )


def _counts_and_mass(voters: Voters) -> tuple[np.ndarray, np.ndarray]:
    counts = voters.counts if len(voters.counts) else np.ones(len(voters.outcome))
    return counts, voters.mass * (counts > 0) if len(voters.mass) else counts


class Classifier(Predictor):
    support, kind = "confidence", pa.int32()

    def __init__(
        self, index: NeighborIndex, examples: Examples, options: Options, class_weights: np.ndarray, by_example: bool
    ) -> None:
        super().__init__(index, examples, options, by_example)
        assert examples.labels
        self.outcomes, self.class_weights, self._cells = examples.labels.codes, class_weights, len(class_weights)
        if options.threshold is not None:
            positive = examples.labels.code_of(options.positive, required=False)
            self.rules = self.rules._replace(positive=positive, threshold=options.threshold)
        self._pool(index.examples if self.by_example else Entries.pooled(index.points, self.outcomes, self._cells))
        small = np.uint8 if self._cells <= 256 else np.int32  # so that more stay in the cache
        if self.entries.pool_of is None:
            self.outcome = self.outcomes.astype(small)
        else:
            self.outcome = np.empty(len(self.entries.counts), small)
            self.outcome[self.entries.pool_of] = self.outcomes

    def _tally(self, voters: Voters, ks: np.ndarray, rules: Rules) -> Tally:
        return vote.classify(voters, ks, rules, self.class_weights)

    def _moments(self, cell: np.ndarray, size: int, voters: Voters) -> np.ndarray:
        cell = cell * self._cells + voters.outcome
        return np.array([np.bincount(cell, values, size * self._cells) for values in _counts_and_mass(voters)], float)

    def _pools(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(moments.shape[1]) % self._cells, np.zeros(moments.shape[1])


class Regressor(Predictor):
    support, kind = "spread", pa.float64()

    def __init__(self, index: NeighborIndex, examples: Examples, options: Options, by_example: bool) -> None:
        super().__init__(index, examples, options, by_example)
        assert examples.labels
        self.outcome = self.outcomes = values = examples.labels.values
        self._wants_median, counts = self.rules.median, index.points.counts
        self._sorted = WeakKeyDictionary[Groups, pools.SortedPools]()
        has_few_ties = not self._counts_farthest and (counts is None or counts.max() <= MOST_LISTED_DUPLICATES)
        if self.by_example or (self.rules.median and has_few_ties):
            self._pool(index.examples if self.by_example else Entries.by_example(index.points, in_row_order=False))
            self.by_example = True
            return
        self._pool(Entries.pooled(index.points))
        if (pool_of := self.entries.pool_of) is not None:
            _, self.outcome, self.variance = pools.moments(pool_of, values, self.weights)

    def voters(self, block: Block, query: Query) -> Voters:
        voters, groups = super().voters(block, query), query.groups
        if not self._sorts_pools:
            return voters
        known = self._sorted.get(groups)
        if known is None or (query.excluded is not None and not known.excludes):
            excludable = None if query.excluded is None else groups
            known = pools.SortedPools(self.entries, self.outcomes, self.weights, excludable, self._counts_farthest)
            self._sorted[groups] = known
        return known.voters(voters, block, query.excluded)

    def _tally(self, voters: Voters, ks: np.ndarray, rules: Rules) -> Tally:
        if not isinstance(voters, pools.SortedVoters):
            return vote.regress(voters, ks, rules)
        tally = vote.regress(plain := Voters(*voters), ks, rules._replace(median=False))
        return tally._replace(prediction=voters.table.medians(plain, tally, voters.runs))

    @cached_property
    def _origin(self) -> float:
        """Sums are taken about a typical value, so that neither an offset nor an extreme one costs digits."""
        return float(np.quantile(self.outcomes, 0.5, method="lower"))

    def _moments(self, cell: np.ndarray, size: int, voters: Voters) -> np.ndarray:
        (counts, mass), deviations = _counts_and_mass(voters), voters.outcome - self._origin
        squares = deviations**2 + (voters.variance if len(voters.variance) else 0)
        return np.array([np.bincount(cell, v, size) for v in (counts, mass, mass * deviations, mass * squares)], float)

    def _pools(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, square = moments[2:] / np.where(moments[1] > 0, moments[1], 1)
        return self._origin + mean, np.maximum(square - mean**2, 0)
