"""The local outlier factor of Breunig, Kriegel, Ng and Sander (2000), with all that tie for the k-th place.

    reach(x, o) = max(d(x, o), k_distance(o))      density(x) = 1 / mean reach(x, o)
    lof(x) = mean density(o) / density(x), where o runs over the neighbours of x

Duplicates would make a density infinite, so a k-distance of 0 becomes the distance to the nearest different point.
Where one point holds all but k of the examples, that distance is an outlier's own, and would hide it. So such a point's
density is multiplied by how many times its examples outnumber the others. With more others it is not: only those next
to the point would then be judged against it, and would score higher than those far away.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.native.kernel import Kernel
from knnsql.neighbors.arrays import starts_of
from knnsql.neighbors.entries import Entries, Listing
from knnsql.neighbors.index import Block, NeighborIndex, Query
from knnsql.parallel import Workers
from knnsql.search.space import count_of

# Ties can give an example any number of neighbours. All of them are held, up to this many and 4k for each example.
MOST_HELD = 1 << 26
DEFAULT_K = 20


class Scores(NamedTuple):
    """NaN for a row with no neighbour."""

    k_distance: np.ndarray
    lof: np.ndarray


@Kernel
def _k_distances(listing: Listing, ks: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        seen, out[i] = 0, np.nan
        for at in range(listing.offsets[i], listing.offsets[i + 1]):
            if seen < ks[i] and count_of(listing.counts, at):
                seen, out[i] = seen + count_of(listing.counts, at), listing.distance[at]


@Kernel
def _means(listing: Listing, cut: np.ndarray, values: np.ndarray, at_least_distance: bool, out: np.ndarray) -> None:
    """The mean of `values` over each query's neighbours up to its cut. Those with no value are passed over."""
    for i in range(len(out)):
        total, count = 0.0, 0
        for at in range(listing.offsets[i], listing.offsets[i + 1]):
            value, distance = values[listing.entry[at]], listing.distance[at]
            if at_least_distance and not value >= distance:
                value = distance
            if distance <= cut[i] and value == value and count_of(listing.counts, at):
                total, count = total + count_of(listing.counts, at) * value, count + count_of(listing.counts, at)
        out[i] = total / count if count else np.nan


class _Neighborhoods(NamedTuple):
    rows: np.ndarray
    listing: Listing
    cut: np.ndarray  # the distance of the k-th

    def means(self, values: np.ndarray, at_least_distance: bool = False) -> np.ndarray:
        out = np.empty(len(self.rows))
        _means(len(self.listing.entry), self.listing, self.cut, values, at_least_distance, out)
        return out


class OutlierFactor:
    """The examples' own densities. Duplicates share an entry, and so are worked out once."""

    def __init__(
        self, index: NeighborIndex, matrix: np.ndarray, k: int | None, radius: float, workers: Workers
    ) -> None:
        """With no k, it is DEFAULT_K, or less for a row that has few eligible examples."""
        self.index, self.k, self.radius, self.entries = index, k or DEFAULT_K, radius, Entries.pooled(index.points)
        self.is_k_given = k is not None
        entry_of, examples = self.entries.pool_of, np.arange(len(matrix))
        if entry_of is not None:
            examples = np.empty(len(self.entries.counts), np.intp)
            examples[entry_of] = np.arange(len(matrix))
        query = Query(matrix if entry_of is None else matrix[examples], self.k, radius, examples)
        blocks = self._search(query, workers)
        k_distance, repeats = self._k_distance(query, blocks, workers)
        others = np.maximum(index.eligible_counts(query.matrix) - repeats, 1)
        self.least_reach = k_distance / np.where(others <= self.k, np.maximum(repeats / others, 1), 1)
        reach = self._reach(blocks, len(examples), workers)
        # Of points that can reach nothing but their own duplicates, and so have no density.
        self.lone_repeats = np.where(reach == 0, repeats, np.nan)
        with np.errstate(divide="ignore"):
            self.density = np.where(reach > 0, 1 / reach, np.nan)
        lof = self._lof(blocks, reach, workers)
        self.of_examples = Scores(*(v if entry_of is None else v[entry_of] for v in (k_distance, lof)))

    def of(self, matrix: np.ndarray, workers: Workers) -> Scores:
        """The scores of rows that are not among the examples."""
        query = Query(matrix, self.k, self.radius)
        blocks = self._search(query, workers)
        reach = self._reach(blocks, len(matrix), workers)
        return Scores(self._k_distance(query, blocks, workers)[0], self._lof(blocks, reach, workers))

    def _ks(self, matrix: np.ndarray) -> np.ndarray:
        """If the k-th neighbour of every row could be the outlier, all rows would look alike."""
        if self.is_k_given:
            return np.full(len(matrix), self.k)
        eligible = self.index.eligible_counts(matrix).astype(np.int64)
        return np.clip(np.minimum(2 * eligible // 3, eligible - 2), 1, self.k)

    def _reach(self, blocks: list[_Neighborhoods], size: int, workers: Workers) -> np.ndarray:
        return _gather(blocks, size, lambda block: block.means(self.least_reach, at_least_distance=True), workers)

    def _search(self, query: Query, workers: Workers) -> list[_Neighborhoods]:
        sizes, ks = list[int](), self._ks(query.matrix)

        def use(block: Block) -> _Neighborhoods:
            sizes.append(len(block.listing.entry))
            if sum(sizes) > MOST_HELD + 4 * self.k * len(query.matrix):
                raise Error(
                    "So many examples tie for the k-th place that their neighbours are too many to hold. "
                    "Add a feature that is a number, or leave out categories that hardly repeat."
                )
            cut = np.empty(len(block.rows))
            _k_distances(len(block.listing.entry), block.listing, ks[block.rows], cut)
            return _Neighborhoods(block.rows, block.listing, cut)

        return self.index.map(use, query, self.entries, workers)

    def _k_distance(
        self, query: Query, blocks: list[_Neighborhoods], workers: Workers
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's k-distance and, where that would be 0, how many examples are at its point."""
        k_distance = _gather(blocks, len(query.matrix), lambda block: block.cut, workers)
        zero, repeats = np.flatnonzero(k_distance == 0), np.zeros(len(k_distance))

        def nearest_different(block: Block) -> None:
            distance, offsets = np.append(block.listing.distance, 0.0), block.listing.offsets
            is_here, counts = block.listing.distance == 0, block.listing.counts
            repeats[zero[block.rows]] = np.diff(starts_of(is_here * counts if len(counts) else is_here)[offsets])
            first = offsets[:-1] + np.diff(starts_of(is_here)[offsets])
            k_distance[zero[block.rows]] = np.where(first < offsets[1:], distance[first], 0.0)

        if len(zero):
            self.index.map(
                nearest_different, Query(query.matrix[zero], 1, self.radius, next_group=True), self.entries, workers
            )
        return k_distance, repeats

    def _lof(self, blocks: list[_Neighborhoods], reach: np.ndarray, workers: Workers) -> np.ndarray:
        lof = _gather(blocks, len(reach), lambda block: block.means(self.density), workers) * reach
        # A row beside nothing but duplicates scores their number, as it would if it were an example.
        if not np.isnan(self.lone_repeats).all():
            repeats = _gather(blocks, len(reach), lambda block: block.means(self.lone_repeats), workers)
            lof = np.where(np.isnan(lof), repeats, lof)
        # All that it can reach is in one place, or none of its neighbours has a density to compare with.
        return np.where((reach == 0) | (np.isnan(lof) & ~np.isnan(reach)), 1.0, lof)


def _gather(
    blocks: list[_Neighborhoods], size: int, values: Callable[[_Neighborhoods], np.ndarray], workers: Workers
) -> np.ndarray:
    out = np.full(size, np.nan)
    for block, found in zip(blocks, workers.map(values, blocks), strict=True):
        out[block.rows] = found
    return out
