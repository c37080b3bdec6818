"""DBSCAN (Ester, Kriegel, Sander and Xu, 1996), without listing the pairs that are within reach.

A row is a core if its `min_rows` nearest rows are within reach, so few more are searched for. That search also
links each core to the cores among its LINKS nearest rows, which usually nearly finishes the job.

The rest is Borůvka's algorithm. In each round a core is linked to its LINKS nearest cores that are within reach and in
other components. If it finds fewer, all its pairs are accounted for, and it leaves the search. So each round at least
halves the components that search. The largest need not, since any pair that it is in is found from the other end.

That needs only a symmetric distance. With the triangle inequality, most cores of large components leave the search
sooner. Each follows a leader in its own component, at most R away. If x reaches y, then

    d(leader(x), leader(y)) <= d(x, leader(x)) + radius + R,

so x reaches no other component if no leader of another is that near its own.
"""

import threading
from typing import NamedTuple

import numpy as np

from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.neighbors.arrays import distinct_rows, starts_of
from knnsql.neighbors.entries import Entries, Groups, Listing, nearest
from knnsql.neighbors.index import Block, NeighborIndex, Query
from knnsql.neighbors.metrics import Haversine, Mahalanobis, Metric, Minkowski
from knnsql.neighbors.outside import LARGE_GROUP
from knnsql.parallel import Workers

# With fewer, the first search leaves a dense region in many pieces.
LINKS = 8
# One core in this many is a leader.
LEADER_SPACING = 8
# Distances are trusted to this relative error, which is well above rounding and the width of a tie group.
SLACK = 1e-6
# The metrics that obey the triangle inequality. A subclass may not.
_TRIANGULAR = (Minkowski, Haversine, Mahalanobis)
NOISE = -1


class _Links(NamedTuple):
    """rows[i] reaches the rows others[offsets[i]:offsets[i + 1]]."""

    rows: np.ndarray
    offsets: np.ndarray
    others: np.ndarray


@helper
def _root(parent: np.ndarray, row: int) -> int:
    while parent[row] != row:
        parent[row] = parent[parent[row]]
        row = parent[row]
    return row


@Kernel
def _link(parent: np.ndarray, is_core: np.ndarray, links: _Links) -> None:
    """Union-find on the links between cores. A parent is never after its child."""
    for i in range(len(links.rows)):
        if not is_core[links.rows[i]]:
            continue
        own = _root(parent, links.rows[i])
        for at in range(links.offsets[i], links.offsets[i + 1]):
            if is_core[links.others[at]]:
                other = _root(parent, links.others[at])
                parent[max(own, other)] = min(own, other)
                own = min(own, other)


@Kernel
def _point_at_roots(parent: np.ndarray) -> None:
    for row in range(len(parent)):
        parent[row] = parent[parent[row]]


def _found(listing: Listing) -> np.ndarray:
    """How many examples each query has."""
    return np.diff(starts_of(listing.counts)[listing.offsets] if len(listing.counts) else listing.offsets)


def _first_with_same(keys: np.ndarray) -> np.ndarray:
    """For each key, the position at which it first occurs. Keys are from 0 to their number."""
    first = np.full(len(keys), len(keys))
    np.minimum.at(first, keys, np.arange(len(keys)))
    return first[keys]


def _outside_largest(component: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The positions that are not in the largest component of their group of `same`."""
    rank = np.bincount(component)[component] << 32 | component
    largest = np.zeros(group.max(initial=0) + 1, np.int64)
    np.maximum.at(largest, group, rank)
    return np.flatnonzero(rank < largest[group])


class _Clustering:
    """Rows are positions in the matrix. `parent` is the union-find forest of the cores."""

    def __init__(self, metric: Metric, matrix: np.ndarray, radius: float, workers: Workers) -> None:
        self.metric, self.matrix, self.radius, self.workers = metric, matrix, radius, workers
        self.parent, self.is_core = np.arange(len(matrix), dtype=np.int32), np.zeros(len(matrix), bool)

    def _matrix_of(self, rows: np.ndarray) -> np.ndarray:
        return self.matrix if len(rows) == len(self.matrix) else self.matrix.take(rows, axis=0)

    def _index_of(self, rows: np.ndarray) -> NeighborIndex:
        return NeighborIndex(self.metric, self._matrix_of(rows), self.workers)

    def _link(self, links: _Links) -> None:
        _link(4 * (len(links.rows) + len(links.others)), self.parent, self.is_core, links)

    def find_cores(self, min_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Mark the cores and make their first links.

        Returns each row's first duplicate, which stands for it, and how many rows it found within reach.
        """
        rows = first = distinct = np.arange(len(self.matrix), dtype=np.int32)
        index, counts = self._index_of(rows), np.zeros(len(rows), np.int64)
        entries, row_of_entry = Entries.pooled(index.points), rows.copy()
        if entries.pool_of is not None:
            first = _first_with_same(entries.pool_of)
            distinct = rows[first == rows]
            row_of_entry[entries.pool_of[distinct]] = distinct

        def count(block: Block) -> _Links:
            own, (kept, _) = distinct[block.rows], nearest(block.listing, LINKS, with_ties=False)
            counts[own] = _found(block.listing)
            return _Links(own, kept.offsets, row_of_entry.take(kept.entry[: kept.offsets[-1]]))

        query = Query(self._matrix_of(distinct), max(min_rows, LINKS), self.radius)
        held = index.map(count, query, entries, self.workers)
        # A blank text finds nothing, not even itself, so its duplicates are not within its reach.
        first, counts = np.where(counts[first] > 0, first, rows), np.maximum(counts[first], 1)
        self.is_core = (first == rows) & (counts >= min_rows)
        for links in held:
            self.workers.check()
            self._link(links)
        return first, counts

    def connect(self, cores: np.ndarray) -> None:
        """Link these cores until none reaches another component. Then each one's parent is its first core."""
        conditions = self.matrix[:, self.metric.distance.width :]
        group = distinct_rows(conditions)[1] if conditions.shape[1] else np.zeros(len(self.matrix), np.int32)
        while True:
            _point_at_roots(len(self.parent), self.parent)
            asked = _outside_largest(component := self.parent[cores], group[cores])
            if self._leaders_repay(component, asked):
                cores = cores[self._may_reach_others(cores, component)]
                asked = _outside_largest(component := self.parent[cores], group[cores])
            if not len(asked):
                return
            cores = cores[self._link_nearest(cores, asked, component)]

    def _leaders_repay(self, component: np.ndarray, asked: np.ndarray) -> bool:
        """They cost every core a short search, and spare those of large components a long one."""
        in_large = np.count_nonzero(np.bincount(component)[component[asked]] > LARGE_GROUP)
        return type(self.metric) in _TRIANGULAR and 4 * int(in_large) > len(component)

    def _may_reach_others(self, cores: np.ndarray, component: np.ndarray) -> np.ndarray:
        """Which cores their leaders cannot show to be out of reach of all other components."""
        matrix, own = self._matrix_of(cores), np.arange(len(cores))
        leader, to_leader = self.nearest(cores[::LEADER_SPACING], Query(matrix, 1, self.radius))
        leader *= LEADER_SPACING
        # A core with no leader of its component nearby is its own.
        follows = (to_leader < np.inf) & (component[leader] == component)
        leader, to_leader = np.where(follows, leader, own), np.where(follows, to_leader, 0)
        limit = (to_leader + self.radius + to_leader.max()) * (1 + SLACK)
        leaders, to_others = np.flatnonzero(np.bincount(leader)), np.empty(len(cores))
        query = Query(matrix[leaders], 1, float(limit.max()), component[leaders], Groups(component[leaders]))
        to_others[leaders] = self.nearest(cores[leaders], query)[1]
        return to_others[leader] <= limit

    def _link_nearest(self, cores: np.ndarray, asked: np.ndarray, component: np.ndarray) -> np.ndarray:
        """One round, in which cores[asked] search. Returns which cores may have more to link to."""
        index, is_open, lock = self._index_of(cores), np.ones(len(cores), bool), threading.Lock()
        query = Query(self._matrix_of(cores[asked]), LINKS, self.radius, component[asked], Groups(component))

        def link(block: Block) -> None:
            own = asked[block.rows]
            is_open[own] = _found(block.listing) >= LINKS
            with lock:
                self._link(_Links(cores[own], block.listing.offsets, cores.take(block.listing.entry)))

        index.map(link, query, Entries.by_example(index.points, in_row_order=False), self.workers)
        return is_open

    def nearest(self, rows: np.ndarray, query: Query) -> tuple[np.ndarray, np.ndarray]:
        """Each query's nearest among `rows`, the earlier of tied ones, and its distance, or infinity if it has none."""
        index, position = self._index_of(rows), np.zeros(len(query.matrix), np.intp)
        distance = np.full(len(position), np.inf)

        def note(block: Block) -> None:
            listing, _ = nearest(block.listing, 1, with_ties=False)
            having = block.rows[np.diff(listing.offsets) > 0]
            position[having], distance[having] = listing.entry[: len(having)], listing.distance[: len(having)]

        index.map(note, query._replace(all_ties=False), index.examples, self.workers)
        return position, distance


def clusters(metric: Metric, matrix: np.ndarray, radius: float, min_rows: int, workers: Workers) -> np.ndarray:
    """For each row, the first core of its cluster, or NOISE. `matrix` is as a `NeighborIndex` takes it."""
    clustering = _Clustering(metric, matrix, radius, workers)
    first, counts = clustering.find_cores(min_rows)
    cores = np.flatnonzero(clustering.is_core).astype(np.int32)
    clustering.connect(cores[counts[cores] >= LINKS])
    cluster = np.where(clustering.is_core, clustering.parent, NOISE)
    others = np.flatnonzero((first == np.arange(len(matrix))) & ~clustering.is_core & (counts > 1))
    if len(cores) and len(others):
        core, distance = clustering.nearest(cores, Query(matrix[others], 1, radius))
        cluster[others] = np.where(distance < np.inf, cluster[cores[core]], NOISE)
    return cluster[first]


def numbered_by_first_row(cluster: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cluster as a number from 1, and its size. Both are 0 for NOISE. A cluster comes as one of its rows."""
    is_member = cluster != NOISE
    first = _first_with_same(np.where(is_member, cluster, np.arange(len(cluster))))
    numbers = np.cumsum(is_member & (first == np.arange(len(cluster))))
    return np.where(is_member, numbers[first], 0), np.where(is_member, np.bincount(first)[first], 0)
