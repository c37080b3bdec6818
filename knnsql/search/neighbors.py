"""From proposed candidates to neighbours: measure in float64, sort, form tie groups and cut at the k-th place."""

from typing import Any, NamedTuple

import numpy as np

from knnsql.native.helpers import helper, prefetch
from knnsql.native.kernel import Kernel
from knnsql.search.space import Space, count_of, distance, inverse_norm

# Distances, and vote totals, this close in relative terms are tied.
TIE = 1e-9
# Candidates lie all over memory, so each is asked for this many places before it is measured.
AHEAD = 48


# The k of a query that wants everything within its radius.
ALL = 1 << 30
NO_WINDOWS = np.empty((0, 2), np.int32)


class Queries(NamedTuple):
    """Each point asks for its k nearest examples among those within the radius and within its window."""

    points: np.ndarray  # float64 and finite
    k: int
    radius: float = np.inf
    windows: np.ndarray = NO_WINDOWS  # int32: query i may have only the points windows[i, 0] <= p < windows[i, 1]

    def take(self, rows: slice | np.ndarray) -> Queries:
        return Queries(self.points[rows], self.k, self.radius, self.windows[rows] if len(self.windows) else NO_WINDOWS)

    @property
    def expected(self) -> int:
        """Roughly how many neighbours a query will get, for sizing buffers."""
        return self.k if self.k < ALL else 32


class Neighbors(NamedTuple):
    """Query i has the points point[offsets[i]:offsets[i + 1]].

    They are sorted, and end with the whole tie group that holds the k-th example. A group's members all
    carry its first distance, so they can be told by equality. A filter's proposal has the same shape,
    unsorted and with no distances.
    """

    offsets: np.ndarray  # int64
    point: np.ndarray  # int32
    distance: np.ndarray  # float64


@helper
def fetch_point(points: np.ndarray, row: int) -> None:
    """Ask early for the start of a point. The processor follows a longer one by itself."""
    first, j = points.shape[1] * row, min(points.shape[1], 64) - 1
    prefetch(points, first)
    while j > 0:
        prefetch(points, first + j)
        j -= 8


@helper
def sort_by_key(keys: np.ndarray, items: np.ndarray, start: int, stop: int) -> None:
    """Shell sort by key, then item. It needs no memory, and is linear on the nearly sorted lists that filters give."""
    stride, descents = 1, 0
    for i in range(start + 1, stop):
        before, at = np.uintp(i - 1), np.uintp(i)
        descents += (keys[before] > keys[at]) | ((keys[before] == keys[at]) & (items[before] > items[at]))
    if not descents:
        return
    while stride * 8 < descents or stride * 256 < stop - start:
        stride = 3 * stride + 1
    while stride:
        for i in range(start + stride, stop):
            key, item, j = keys[i], items[i], i
            while j >= start + stride and (
                keys[j - stride] > key or (keys[j - stride] == key and items[j - stride] > item)
            ):
                keys[j], items[j] = keys[j - stride], items[j - stride]
                j -= stride
            keys[j], items[j] = key, item
        stride //= 3


@helper
def _cut(offsets: np.ndarray, point: np.ndarray, distances: np.ndarray, counts: np.ndarray, queries: Queries) -> int:
    """Sort each query's candidates, form the tie groups, and drop those past the k-th place or the radius."""
    kept = stop = 0
    for i in range(len(offsets) - 1):
        start, stop = stop, offsets[i + 1]
        sort_by_key(distances, point, start, stop)
        first, examples = -1.0, 0
        for at in range(np.uintp(start), np.uintp(stop)):
            if distances[at] > first * (1 + TIE):
                if examples >= queries.k or distances[at] > queries.radius * (1 + TIE):
                    break
                first = distances[at]
            examples += count_of(counts, point[at])
            point[np.uintp(kept)], distances[np.uintp(kept)] = point[at], first
            kept += 1
        offsets[i + 1] = kept
    return kept


@helper
def measure_and_cut(
    space: Space, queries: Queries, offsets: np.ndarray, point: np.ndarray, distances: np.ndarray
) -> int:
    points, last = space.points, offsets[len(offsets) - 1] - 1
    for i in range(len(offsets) - 1):
        query = queries.points[i]
        for at in range(np.uintp(offsets[i]), np.uintp(offsets[i + 1])):
            ahead: Any = np.intp(at) + AHEAD
            fetch_point(points, point[np.uintp(min(ahead, last))])
            row = np.uintp(point[at])
            distances[at] = distance(space, query, points[row], inverse_norm(space, row))
    return _cut(offsets, point, distances, space.counts, queries)


_cut_kernel, _measure_kernel = Kernel(_cut), Kernel(measure_and_cut)


def cut_at_kth(queries: Queries, counts: np.ndarray, measured: Neighbors) -> Neighbors:
    """The neighbours among candidates that already have their distances. It rearranges them in place."""
    offsets, point, distances = measured
    kept = _cut_kernel(len(offsets) + len(point), offsets, point, distances, counts, queries)
    return Neighbors(offsets, point[:kept], distances[:kept])


def rerank(space: Space, queries: Queries, proposal: Neighbors) -> Neighbors:
    """The neighbours among a proposal, which must hold every point within a relative TIE of the k-th distance."""
    offsets, point, distances = proposal
    if len(distances) == len(point):
        return cut_at_kth(queries, space.counts, proposal)
    distances = np.empty(len(point))
    kept = _measure_kernel.native(space, queries, offsets, point, distances)
    return Neighbors(offsets, point[:kept], distances[:kept])


def load_rerank(space: Space, queries: Queries) -> None:
    """Compile or load the kernel now, so that this is not taken for a filter's slowness."""
    _measure_kernel.native(space, queries, np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0))
