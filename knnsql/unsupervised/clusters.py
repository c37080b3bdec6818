"""DBSCAN (Ester, Kriegel, Sander and Xu, 1996), without listing the pairs that are within reach.

A row is a core if its `min_rows` nearest rows are within reach, so no more are searched for.

Cores are joined as in Borůvka's algorithm. In each round a core is linked to its LINKS nearest cores that are within
reach and in other components. If it finds fewer, all its pairs are accounted for, and it leaves the search. So each
round at least halves the components that are left, and usually the first nearly finishes. The largest component need
not search, since any pair that it is in is found from the other end.

This needs a symmetric distance, but not the triangle inequality, which cosine and registered metrics may lack.
"""

import threading

import numpy as np

from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.neighbors.arrays import distinct_rows, starts_of
from knnsql.neighbors.entries import Entries, Groups, Listing
from knnsql.neighbors.index import Block, NeighborIndex, Query
from knnsql.neighbors.metrics import Metric
from knnsql.parallel import Workers
from knnsql.search.space import count_of

# With fewer, the first round leaves a dense region in many pieces.
LINKS = 8
NOISE = -1


@helper
def _root(parent: np.ndarray, row: int) -> int:
    while parent[row] != row:
        parent[row] = parent[parent[row]]
        row = parent[row]
    return row


@Kernel
def _link(parent: np.ndarray, rows: np.ndarray, examples: np.ndarray, listing: Listing) -> None:
    """Union-find: join each of `rows` to the examples that are listed for it. A parent is never after its child."""
    for i in range(len(rows)):
        own = _root(parent, rows[i])
        for at in range(listing.offsets[i], listing.offsets[i + 1]):
            if count_of(listing.counts, at):
                other = _root(parent, examples[listing.entry[at]])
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


class _Clustering:
    """Rows are positions in the matrix."""

    def __init__(self, metric: Metric, matrix: np.ndarray, radius: float, workers: Workers) -> None:
        self.metric, self.matrix, self.radius, self.workers = metric, matrix, radius, workers

    def _matrix_of(self, rows: np.ndarray) -> np.ndarray:
        return self.matrix if len(rows) == len(self.matrix) else self.matrix.take(rows, axis=0)

    def _index_of(self, rows: np.ndarray) -> NeighborIndex:
        return NeighborIndex(self.metric, self._matrix_of(rows), self.workers)

    def counts(self, min_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's first duplicate, which stands for it, and the rows within its reach, counted up to `min_rows`."""
        rows = np.arange(len(self.matrix))
        index, counts = self._index_of(rows), np.ones(len(rows), np.int64)
        entries = Entries.pooled(index.points)
        first = rows if entries.pool_of is None else _first_with_same(entries.pool_of)
        # For one row no search is needed, except to learn whether duplicates reach each other. Blank texts do not.
        asked = np.flatnonzero(np.bincount(first) > (1 if min_rows == 1 else 0))
        counts[asked] = 0

        def count(block: Block) -> None:
            counts[asked[block.rows]] = _found(block.listing)

        if len(asked):
            index.map(count, Query(self._matrix_of(asked), min_rows, self.radius), entries, self.workers)
        counts = counts[first]
        return np.where(counts > 0, first, rows), counts

    def components(self, cores: np.ndarray) -> np.ndarray:
        """For each row, the first core that it is connected to, or itself if it is not among `cores`."""
        parent = np.arange(len(self.matrix), dtype=np.int32)
        conditions = self.matrix[:, self.metric.distance.width :]
        group = distinct_rows(conditions)[1] if conditions.shape[1] else np.zeros(len(parent), np.int32)
        cores, is_asked, component = cores.astype(np.int32), np.ones(len(cores), bool), None
        while is_asked.any():
            cores = cores[self._link_nearest(parent, cores, np.flatnonzero(is_asked), component)]
            _point_at_roots(len(parent), parent)
            component = parent[cores]
            # Groups of `same` have no pairs between them, so each has its own largest component.
            rank = np.bincount(component)[component] << 32 | component
            largest = np.zeros(group.max() + 1, np.int64)
            np.maximum.at(largest, group[cores], rank)
            is_asked = rank < largest[group[cores]]
        return parent

    def _link_nearest(
        self, parent: np.ndarray, cores: np.ndarray, asked: np.ndarray, component: np.ndarray | None
    ) -> np.ndarray:
        """One round, in which cores[asked] search. Returns which cores may have more to link to."""
        index, is_open, lock = self._index_of(cores), np.ones(len(cores), bool), threading.Lock()
        query = Query(self._matrix_of(cores[asked]), LINKS, self.radius)
        if component is not None:
            query = query._replace(excluded=component[asked], groups=Groups(component))

        def link(block: Block) -> None:
            own = asked[block.rows]
            is_open[own] = _found(block.listing) >= LINKS
            with lock:
                _link(4 * len(block.listing.entry), parent, cores[own], cores, block.listing)

        index.map(link, query, Entries.by_example(index.points, in_row_order=False), self.workers)
        return is_open

    def nearest_cores(self, rows: np.ndarray, cores: np.ndarray) -> np.ndarray:
        """For each of `rows`, the nearest core within reach, the earlier of tied ones, or NOISE."""
        nearest = np.full(len(rows), NOISE)

        def note(block: Block) -> None:
            has_any = _found(block.listing) > 0
            nearest[block.rows[has_any]] = cores[block.listing.entry[block.listing.offsets[:-1][has_any]]]

        if len(rows) and len(cores):
            index = self._index_of(cores)
            index.map(note, Query(self._matrix_of(rows), 1, self.radius, all_ties=False), index.examples, self.workers)
        return nearest


def clusters(metric: Metric, matrix: np.ndarray, radius: float, min_rows: int, workers: Workers) -> np.ndarray:
    """For each row, the first core of its cluster, or NOISE. `matrix` is as a `NeighborIndex` takes it."""
    clustering = _Clustering(metric, matrix, radius, workers)
    first, counts = clustering.counts(min_rows)
    is_first = first == np.arange(len(matrix))
    cores = np.flatnonzero(is_first & (counts >= min_rows))
    cluster = clustering.components(cores)
    if min_rows > 1:
        cluster[counts < min_rows] = NOISE
        others = np.flatnonzero(is_first & (counts > 1) & (counts < min_rows))
        nearest = clustering.nearest_cores(others, cores)
        cluster[others] = np.where(nearest == NOISE, NOISE, cluster[nearest])
    return cluster[first]


def numbered_by_first_row(cluster: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cluster as a number from 1, and its size. Both are 0 for NOISE. A cluster comes as one of its rows."""
    is_member = cluster != NOISE
    first = _first_with_same(np.where(is_member, cluster, np.arange(len(cluster))))
    numbers = np.cumsum(is_member & (first == np.arange(len(cluster))))
    return np.where(is_member, numbers[first], 0), np.where(is_member, np.bincount(first)[first], 0)
