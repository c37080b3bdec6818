"""From proposed candidates to neighbours: measure in float64, sort, form tie groups and cut at the k-th place."""

from typing import Any, NamedTuple

import numpy as np

from knnsql.search.kernels import Kernel, helper, prefetch
from knnsql.search.space import Space, count_of, distance, shrink_of

# Distances, and vote totals, this close in relative terms are tied.
TIE = 1e-9
# Candidates lie all over memory, so each is asked for this many places before it is measured.
AHEAD = 48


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
    gap, descents = 1, 0
    for i in range(start + 1, stop):
        before, at = np.uintp(i - 1), np.uintp(i)
        descents += (keys[before] > keys[at]) | ((keys[before] == keys[at]) & (items[before] > items[at]))
    if not descents:
        return
    while gap * 8 < descents or gap * 256 < stop - start:
        gap = 3 * gap + 1
    while gap:
        for i in range(start + gap, stop):
            key, item, j = keys[i], items[i], i
            while j >= start + gap and (keys[j - gap] > key or (keys[j - gap] == key and items[j - gap] > item)):
                keys[j], items[j] = keys[j - gap], items[j - gap]
                j -= gap
            keys[j], items[j] = key, item
        gap //= 3


@helper
def _settle(offsets: np.ndarray, point: np.ndarray, distances: np.ndarray, counts: np.ndarray, k: int) -> int:
    kept = stop = 0
    for i in range(len(offsets) - 1):
        start, stop = stop, offsets[i + 1]
        sort_by_key(distances, point, start, stop)
        first, examples = -1.0, 0
        for at in range(np.uintp(start), np.uintp(stop)):
            if distances[at] > first * (1 + TIE):
                if examples >= k:
                    break
                first = distances[at]
            examples += count_of(counts, point[at])
            point[np.uintp(kept)], distances[np.uintp(kept)] = point[at], first
            kept += 1
        offsets[i + 1] = kept
    return kept


@Kernel
def _measure_and_settle(
    space: Space, queries: np.ndarray, offsets: np.ndarray, point: np.ndarray, distances: np.ndarray, k: int
) -> int:
    points, last = space.points, len(point) - 1
    for i in range(len(offsets) - 1):
        query = queries[i]
        for at in range(np.uintp(offsets[i]), np.uintp(offsets[i + 1])):
            ahead: Any = np.intp(at) + AHEAD
            fetch_point(points, point[np.uintp(min(ahead, last))])
            row = np.uintp(point[at])
            distances[at] = distance(space, query, points[row], shrink_of(space, row))
    return _settle(offsets, point, distances, space.counts, k)


_settle_measured = Kernel(_settle)


def rerank(space: Space, queries: np.ndarray, proposal: Neighbors, k: int) -> Neighbors:
    """The neighbours among a proposal, which must hold every point within a relative TIE of the k-th distance."""
    offsets, point, distances = proposal
    if len(distances):
        kept = _settle_measured(len(point), offsets, point, distances, space.counts, k)
    else:
        distances = np.empty(len(point))
        kept = _measure_and_settle.fast(space, queries, offsets, point, distances, k)
    return Neighbors(offsets, point[:kept], distances[:kept])
