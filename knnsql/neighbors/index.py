"""The neighbour index: examples in, and for any query, blocks of its neighbours out. It knows nothing of labels."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np
import pyarrow as pa

from knnsql.neighbors.arrays import count_repeats, distinct_rows, from_numpy, in_row_order, starts_of
from knnsql.neighbors.eligibility import Eligibility
from knnsql.neighbors.entries import NO_COUNTS, Entries, Groups, Listing
from knnsql.neighbors.features import Feature
from knnsql.neighbors.metrics import Metric
from knnsql.neighbors.outside import LARGE_GROUP, Outside
from knnsql.neighbors.points import UniquePoints
from knnsql.parallel import Workers
from knnsql.search.index import STEP_PAIRS, Index
from knnsql.search.neighbors import ALL, NO_WINDOWS, Neighbors, Queries, cut_at_kth
from knnsql.search.partition import query_of
from knnsql.search.space import FAR, pair_distances

# Queries in one piece of a large batch: small enough that threads finish together.
PIECE = 8192
TRIAL_ROWS = 128
_FIRST_ROWS = np.arange(2048)  # np.arange would let go of the GIL for each of DuckDB's batches

# Blocks of neighbours, each with the queries that it is for.
type Searches = Iterator[tuple[slice | np.ndarray, Neighbors]]


class Query(NamedTuple):
    """Rows that ask for their k nearest eligible examples, and for all that tie for the last place."""

    matrix: np.ndarray  # as the examples' encoding makes it
    k: int  # or ALL
    radius: float = np.inf
    excluded: np.ndarray | None = None  # for each row, the group whose examples are no neighbours of it, or -1
    groups: Groups = Groups()
    next_group: bool = False  # whether to add the tie group after the last
    all_ties: bool = True  # if false, a point lists only as many examples as k can use


class Block(NamedTuple):
    """The neighbours of some of a query's rows. Past the k-th place there may be more than were asked for."""

    rows: np.ndarray
    listing: Listing
    # The positions in the listing of pools that lost a part to exclusion, and those parts.
    removed_at: np.ndarray = NO_COUNTS
    removed: np.ndarray = NO_COUNTS


class Farthest(NamedTuple):
    """The distance of rows that share no category or term, and a radius that leaves out only those."""

    distance: float = np.inf
    radius: float = np.inf


def incomplete_rows(features: Sequence[Feature], gaps: np.ndarray | None) -> np.ndarray | None:
    """The rows with a gap that is not filled in, or None. `gaps` comes from the encoding."""
    required = [j for j, feature in enumerate(features) if feature.missing == "null"]
    return np.asarray(rows) if gaps is not None and (rows := gaps[:, required].any(axis=1)).any() else None


class NeighborIndex:
    def __init__(self, metric: Metric, matrix: np.ndarray, workers: Workers) -> None:
        """`matrix` has the examples, at least one, each with a point. After the features come the conditions."""
        self.metric, distance = metric, metric.distance
        self._width = distance.width
        self.eligibility = None
        if matrix.shape[1] > self._width:
            self.eligibility = Eligibility(matrix[:, self._width :], has_time=bool(distance.options.before))
        self.points = UniquePoints(metric.points(matrix[:, : self._width]), self.eligibility)
        groups = self.eligibility.group if self.eligibility else None
        space = metric.space(self.points.points, workers, counts=self.points.counts, groups=groups)
        self.searcher = Index(space, metric.measure)
        # Whether queries have been repeating or having very many neighbours, so that it pays to answer equal ones once.
        self.is_crowded = True
        self._last_count: tuple[ref[np.ndarray], int] | None = None
        self._outside = WeakKeyDictionary[Groups, Outside]()

    @cached_property
    def examples(self) -> Entries:
        """An entry for each example, with tied ones in the table's order."""
        return Entries.by_example(self.points)

    @cached_property
    def farthest(self) -> Farthest:
        """It is finite if all examples are eligible, and the features are all texts and sets or all categories."""
        space = self.searcher.space
        if self.metric.unrelated < np.inf and not self.eligibility:
            return Farthest(self.metric.unrelated, self.metric.related_radius)
        if self.eligibility or (space.caps == FAR).any() or not space.caps.any():
            return Farthest()
        rows = np.full((2, len(space.caps)), -1.0)
        rows[1, space.caps.argmin()] = space.points[0, space.caps.argmin()]
        farthest, second = pair_distances(space, rows, np.zeros(2, np.intp)).tolist()
        return Farthest(farthest, (farthest + second) / 2) if second < 0.999 * farthest else Farthest()

    def prepared(self, query: Query) -> tuple[np.ndarray, Queries]:
        """The rows that have a distance to anything, and those rows as search takes them."""
        metric, matrix, rows = self.metric, query.matrix, _FIRST_ROWS[: len(query.matrix)]
        rows = rows if len(rows) == len(matrix) else np.arange(len(matrix))
        if (incomplete := incomplete_rows(metric.distance.features, metric.distance.encoding.gaps(matrix))) is not None:
            rows, matrix = rows[~incomplete], matrix[~incomplete]
        points = metric.points(matrix[:, : self._width])
        if (undefined := metric.undefined(points)) is not None:
            rows, matrix, points = rows[~undefined], matrix[~undefined], points[~undefined]
        windows = self.eligibility.windows(matrix[:, self._width :]) if self.eligibility else NO_WINDOWS
        points = np.ascontiguousarray(metric.queries(points), np.float64)
        return rows, Queries(points, query.k, metric.searched(query.radius), windows)

    def eligible_counts(self, matrix: np.ndarray) -> np.ndarray:
        """How many examples meet each row's `same` and `before`."""
        if not self.eligibility:
            return np.full(len(matrix), self.points.size)
        windows = self.eligibility.windows(matrix[:, self._width :])
        return np.diff(windows if self.points.counts is None else self._examples_before[windows])[:, 0]

    @cached_property
    def _examples_before(self) -> np.ndarray:
        return starts_of(self.searcher.space.counts)

    def _count_repeats(self, matrix: np.ndarray) -> int:
        """The last count is kept, since a batch that `try_out` finds crowded goes on to `answer`."""
        if not (last := self._last_count) or last[0]() is not matrix:
            last = self._last_count = ref(matrix), count_repeats(matrix)
        return last[1]

    def try_out(self, query: Query, workers: Workers) -> None:
        """Search for a few rows of a large first batch, to learn whether the filter is quick and the rows crowded."""
        size = len(query.matrix)
        self.searcher.prepare(size, workers)
        if size >= 8 * TRIAL_ROWS and self.searcher.is_built and 2 * self._count_repeats(query.matrix) < size:
            trial = query._replace(matrix=query.matrix[:TRIAL_ROWS])
            found = sum(len(some.point) for _, some in self.searcher.search(self.prepared(trial)[1], workers))
            self.is_crowded = _are_many(found, trial)

    def map[Result](
        self, use: Callable[[Block], Result], query: Query, entries: Entries, workers: Workers
    ) -> list[Result]:
        """Search on all free threads, and return what `use` makes of each block. A row with no point is in none."""
        rows, queries = self.prepared(query)
        if not len(rows):
            return []

        def piece(some: slice) -> list[Result]:
            return [use(block) for block in self._blocks(query, rows[some], queries.take(some), entries, workers)]

        pieces = workers.spans(len(rows), self.searcher.prepare(len(rows), workers), PIECE)
        return [*results for results in workers.map(piece, pieces)]

    def answer(
        self,
        use: Callable[[Block], pa.Array],
        kind: pa.DataType,
        query: Query,
        entries: Entries,
        workers: Workers,
        merges_rows: bool = True,
    ) -> pa.Array:
        """Like `map`, as one array with NULL for a row in no block. `merges_rows` lets equal rows be asked once."""
        size, index, listed = len(query.matrix), None, list[int]()
        may_merge = merges_rows and self.is_crowded and query.excluded is None and size > 1
        if may_merge and self._count_repeats(query.matrix):
            matrix, index = distinct_rows(query.matrix)
            query = query._replace(matrix=matrix)

        def part(block: Block) -> tuple[np.ndarray, pa.Array]:
            listed.append(len(block.listing.entry))
            return block.rows, use(block)

        answers = in_row_order(self.map(part, query, entries, workers), len(query.matrix), kind)
        self.is_crowded = _are_many(sum(listed), query) or 2 * len(answers) < size
        return answers if index is None or len(answers) == size else answers.take(from_numpy(index))

    def _blocks(
        self, query: Query, rows: np.ndarray, queries: Queries, entries: Entries, workers: Workers
    ) -> Iterator[Block]:
        takes_earliest = entries.in_row_order and not query.all_ties
        for band, spare in self._by_excluded_size(query, rows):
            wanted, listed = queries.take(band), entries
            if spare <= LARGE_GROUP:
                wanted = wanted._replace(k=min(query.k + spare, ALL))
                if takes_earliest and not query.next_group and query.radius == np.inf > self.farthest.distance:
                    searches = self._search_then_earliest(wanted, workers)
                else:
                    searches = _search(self.searcher, wanted, (1 + spare) * query.next_group, workers)
            else:
                assert query.excluded is not None and query.groups.group_of is not None
                if (outside := self._outside.get(query.groups)) is None:
                    outside = self._outside[query.groups] = Outside(self.searcher, self.points, query.groups.group_of)
                are_pooled, numbers = entries.pool_of is not None, outside.number[query.excluded[rows[band]]]
                searches = _search_outside(outside, numbers, wanted, query.next_group, are_pooled, workers)
                listed = entries if are_pooled else outside.examples
            most = wanted.k if takes_earliest else None
            for some, found in searches:
                found = found._replace(distance=self.metric.reported(found.distance))
                for part, listing in listed.listings(found, most):
                    workers.check()
                    own = rows[band][some][part]
                    if query.excluded is None:
                        yield Block(own, listing)
                    else:
                        yield Block(own, *query.groups.exclude(entries, listing, query.excluded[own]))

    def _search_then_earliest(self, queries: Queries, workers: Workers) -> Searches:
        """Examples that share nothing with a query all tie, so any that it needs are among the table's first k."""
        first = np.arange(min(queries.k, self.points.size))
        first = first if self.points.point_of is None else np.unique(self.points.point_of[first])
        step, near = STEP_PAIRS // len(first) + 1, queries._replace(radius=self.farthest.radius)
        for start in range(0, len(queries.points), step):
            for some, found in self.searcher.search(near.take(slice(start, start + step)), workers):
                count = len(found.offsets) - 1
                far = (np.arange(count)[:, None] << 32 | first).ravel()
                pairs = [query_of(found) << 32 | found.point, far]
                distances = [found.distance, np.full(len(far), self.farthest.distance)]
                yield slice(start + some.start, start + some.stop), _merged(queries, count, pairs, distances)

    @staticmethod
    def _by_excluded_size(query: Query, rows: np.ndarray) -> list[tuple[slice | np.ndarray, int]]:
        """A row that excludes m examples needs k + m found. Rows whose m is alike, or large, are searched together."""
        if query.excluded is None:
            return [(slice(None), 0)]
        sizes = np.minimum(query.groups.sizes(query.excluded[rows]), LARGE_GROUP + 1)
        if sizes.max() <= 8:
            return [(slice(None), int(sizes.max()))]
        return [(band, int(sizes[band].max())) for band in _bands(sizes)]


def _search(searcher: Index, queries: Queries, beyond: int, workers: Workers) -> Searches:
    """With at least `beyond` more examples after the k-th one's tie group, where there are that many."""
    if not beyond or queries.k == ALL:
        yield from searcher.search(queries, workers)
        return
    k, counts = queries.k, searcher.space.counts
    for some, found in searcher.search(queries._replace(k=k + beyond), workers):
        sizes, rows = np.diff(found.offsets), np.arange(some.start, some.stop)
        held = starts_of(counts[found.point]) if len(counts) else np.arange(len(found.point) + 1)
        kth = np.minimum(np.searchsorted(held, held[found.offsets[:-1]] + k), found.offsets[1:]) - 1
        up_to_kth = found.distance <= found.distance[np.repeat(kth, sizes)]
        through = np.diff(starts_of(np.diff(held) * up_to_kth)[found.offsets])
        total = np.diff(held[found.offsets])
        # Ties at the k-th place have used up the spare places, so these rows are searched again.
        again = (total >= k + beyond) & (total < through + beyond)
        if not again.all():
            kept = np.repeat(~again, sizes)
            yield rows[~again], Neighbors(starts_of(sizes[~again]), found.point[kept], found.distance[kept])
        rows, through = rows[again], through[again]
        for band in _bands(through):
            more = queries.take(rows[band])._replace(k=int(through[band].max()) + beyond)
            yield from ((rows[band][part], found) for part, found in searcher.search(more, workers))


def _search_outside(
    outside: Outside, numbers: np.ndarray, queries: Queries, next_group: bool, as_points: bool, workers: Workers
) -> Searches:
    """The nearest items outside the groups with these numbers or, with `as_points`, the points of those items."""
    step = STEP_PAIRS // queries.expected + 1
    for first in range(0, len(numbers), step):
        some = slice(first, first + step)
        rows, pairs, distances = np.arange(len(numbers[some])), [], []
        for level, (parts, searcher) in enumerate(outside.levels):
            held = parts.held_to(numbers[some] >> level ^ 1, queries.take(some))
            for these, found in _search(searcher, held, next_group, workers):
                item = outside.first_item[level] + found.point
                pairs.append(rows[these][query_of(found)] << 32 | (outside.point[item] if as_points else item))
                distances.append(found.distance)
        yield some, _merged(queries, len(rows), pairs, distances)


def _merged(queries: Queries, count: int, pairs: list[np.ndarray], distances: list[np.ndarray]) -> Neighbors:
    """One sorted list for each of `count` queries, from pairs of query << 32 | point. A pair's first distance holds."""
    distinct, at = np.unique(np.concatenate(pairs), return_index=True)
    offsets = np.searchsorted(distinct >> 32, np.arange(count + 1))
    merged = Neighbors(offsets, distinct.astype(np.int32), np.concatenate(distances)[at])
    return cut_at_kth(queries._replace(k=ALL), NO_COUNTS, merged)


def _are_many(neighbors: int, query: Query) -> bool:
    return neighbors > (64 + 4 * query.k) * len(query.matrix)


def _bands(sizes: np.ndarray) -> list[np.ndarray]:
    """Indices, in sets whose sizes differ by at most a factor of two."""
    band = np.ceil(np.log2(np.maximum(sizes, 1)))
    return [np.flatnonzero(band == one) for one in np.unique(band)]
