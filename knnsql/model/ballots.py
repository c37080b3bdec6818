"""Search finds points; this says who stands at each. Examples with the same features are one point."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knnsql.neighbors.arrays import distinct_rows
from knnsql.search.kernels import Kernel
from knnsql.search.neighbors import Neighbors, sort_by_key

# The most voters listed at once, unless one query alone has more.
BLOCK_VOTERS = 1 << 20
NO_COUNTS, NO_VARIANCES = np.empty(0, np.int32), np.empty(0)


class Voters(NamedTuple):
    """Query i has the entries offsets[i]:offsets[i + 1], nearest first. An entry is one example, or several alike."""

    offsets: np.ndarray
    distance: np.ndarray
    entry: np.ndarray  # its place in the ballots; for ballots by row, the example
    outcome: np.ndarray  # a class code, or a value
    # Examples in the entry, which may be set to 0; empty when each is one.
    count: np.ndarray  # type: ignore[assignment]
    variance: np.ndarray  # of the values that `outcome` is the mean of; empty when there is one


def _has_repeats(points: np.ndarray) -> bool:
    """Whether collapsing would pay. In 16 √n rows, 128 collisions mean that an example has one twin on average."""
    n = len(points)
    rows = np.unique(np.random.default_rng(0).integers(n, size=int(16 * n**0.5))) if n > 1024 else np.arange(n)
    # The first features settle most wide data.
    samples = (points[rows, :width] for width in sorted({min(16, points.shape[1]), points.shape[1]}))
    return all(len(rows) - len(distinct_rows(sample)[0]) > (32 if n > 1024 else 0) for sample in samples)


class UniquePoints:
    """The distinct points, and the one where each example stands. `point_of` is None when each has its own."""

    def __init__(self, points: np.ndarray) -> None:
        self.point_of: np.ndarray | None
        self.points, self.point_of = distinct_rows(points) if _has_repeats(points) else (points, None)
        self.counts = None if self.point_of is None else np.bincount(self.point_of).astype(np.int32)

    @cached_property
    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each point's examples start, and the examples by point and then by row."""
        assert self.point_of is not None and self.counts is not None
        keys = (self.point_of.astype(np.int64) << 32) | np.arange(len(self.point_of))
        keys.sort()
        return np.concatenate([[0], np.cumsum(self.counts, dtype=np.int64)]), keys.astype(np.int32)


@Kernel
def _list_entries(
    found: Neighbors,
    first: int,
    starts: np.ndarray,
    most: int,
    offsets: np.ndarray,
    entry: np.ndarray,
    far: np.ndarray,
) -> int:
    """Up to `most` entries of each point, for as many queries from `first` as there is room for."""
    size = offsets[0] = 0
    for i in range(first, len(found.offsets) - 1):
        for at in range(found.offsets[i], found.offsets[i + 1]):
            start = starts[found.point[at]]
            stop = min(starts[found.point[at] + 1], start + most)
            if size + stop - start > len(entry):
                return i - first
            for place in range(start, stop):
                entry[size], far[size] = place, found.distance[at]
                size += 1
        offsets[i - first + 1] = size
    return len(found.offsets) - 1 - first


@Kernel
def _earlier_first(offsets: np.ndarray, distance: np.ndarray, row: np.ndarray) -> None:
    for i in range(len(offsets) - 1):
        sort_by_key(distance, row, offsets[i], offsets[i + 1])


class Ballots:
    """The entries at each point: starts[p]:starts[p + 1], or entry p alone when `starts` is None."""

    def __init__(
        self,
        starts: np.ndarray | None,
        outcome: np.ndarray,
        count: np.ndarray = NO_COUNTS,
        variance: np.ndarray = NO_VARIANCES,
        rows: np.ndarray | None = None,
        in_row_order: bool = False,
    ) -> None:
        self.starts, self.outcome, self.count, self.variance = starts, outcome, count, variance
        self.rows, self.in_row_order = rows, in_row_order
        self.longest = 1 if starts is None else int(np.diff(starts).max())

    @classmethod
    def by_row(cls, places: UniquePoints, outcome: np.ndarray, in_row_order: bool = True) -> "Ballots":
        """An entry for each example. With `in_row_order`, tied examples come as they do in the table."""
        starts, rows = (None, None) if places.point_of is None else places.rows
        return cls(starts, outcome, rows=rows, in_row_order=in_row_order)

    @classmethod
    def by_class(cls, places: UniquePoints, codes: np.ndarray, classes: int) -> "Ballots":
        """An entry for each class at each point, in order of class."""
        if places.point_of is None:
            return cls(None, codes.astype(np.uint8) if classes <= 256 else codes)  # so that more stay in the cache
        keys = places.point_of.astype(np.int64) * classes + codes
        if len(places.points) * classes <= 4 * len(codes):
            sizes = np.bincount(keys)
            keys = np.flatnonzero(sizes)
            sizes = sizes[keys]
        else:
            keys, sizes = np.unique(keys, return_counts=True)
        starts = np.searchsorted(keys, np.arange(len(places.points) + 1) * classes)
        return cls(starts, (keys % classes).astype(np.int32), sizes.astype(np.int32))

    @classmethod
    def by_mean(cls, places: UniquePoints, values: np.ndarray) -> "Ballots":
        """An entry for each point, with the mean and variance of its values."""
        if places.point_of is None or places.counts is None:
            return cls(None, values)
        mean = np.bincount(places.point_of, values) / places.counts
        mean += np.bincount(places.point_of, values - mean[places.point_of]) / places.counts  # what rounding lost
        variance = np.bincount(places.point_of, (values - mean[places.point_of]) ** 2) / places.counts
        return cls(None, mean, places.counts, variance)

    def voters(self, found: Neighbors, most: int | None = None) -> Iterator[tuple[slice, Voters]]:
        """The entries at the points found, at most `most` from each, in blocks with the queries that they are for."""
        queries = len(found.offsets) - 1
        if self.starts is None:
            yield slice(0, queries), self._voters(found.offsets, found.point, found.distance)
            return
        most, done = min(most or self.longest, self.longest), 0
        room = min(len(found.point) * most, BLOCK_VOTERS)
        while done < queries:
            offsets, entry, far = np.empty(queries - done + 1, np.int64), np.empty(room, np.int32), np.empty(room)
            count = _list_entries(room // 4, found, done, self.starts, most, offsets, entry, far)
            if count:
                size = offsets[count]
                yield slice(done, done + count), self._voters(offsets[: count + 1], entry[:size], far[:size])
            else:
                room *= 4
            done += count

    def _voters(self, offsets: np.ndarray, entry: np.ndarray, distance: np.ndarray) -> Voters:
        if self.rows is not None:
            entry = self.rows.take(entry)
        if self.in_row_order:
            _earlier_first(len(entry), offsets, distance, entry)
        outcome, count, variance = (
            values.take(entry) if len(values) else values for values in (self.outcome, self.count, self.variance)
        )
        outcome = outcome.astype(np.int32) if outcome.dtype == np.uint8 else outcome
        return Voters(offsets, distance, entry, outcome, count, variance)
