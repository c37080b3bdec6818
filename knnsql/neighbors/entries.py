"""Search finds points; this lists the examples at them. An entry is one example, or a pool of examples at one point."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.neighbors.arrays import stable_order, starts_of
from knnsql.neighbors.points import UniquePoints
from knnsql.search.neighbors import Neighbors, sort_by_key

# The most entries listed at once, unless one query alone has more.
BLOCK_ENTRIES = 1 << 20
NO_COUNTS = np.empty(0, np.int32)


class Listing(NamedTuple):
    """Query i has the entries offsets[i]:offsets[i + 1], nearest first."""

    offsets: np.ndarray
    distance: np.ndarray
    entry: np.ndarray  # unless examples are pooled, the example
    counts: np.ndarray  # examples in the entry, or 0 if they are excluded; empty when each has one

    def per_entry(self, values: np.ndarray) -> np.ndarray:
        """One value for each query, repeated for each of its entries."""
        return np.repeat(values, np.diff(self.offsets))


@helper
def list_entries(
    found: Neighbors,
    first: int,
    starts: np.ndarray,
    most: int,
    offsets: np.ndarray,
    entry: np.ndarray,
    distance: np.ndarray,
) -> int:
    """Up to `most` entries of each point, for as many queries from `first` as there is room for."""
    size = offsets[0] = 0
    for i in range(first, len(found.offsets) - 1):
        for at in range(found.offsets[i], found.offsets[i + 1]):
            start = starts[found.point[at]]
            stop = min(starts[found.point[at] + 1], start + most)
            if size + stop - start > len(entry):
                return i - first
            for one in range(start, stop):
                entry[size], distance[size] = one, found.distance[at]
                size += 1
        offsets[i - first + 1] = size
    return len(found.offsets) - 1 - first


_list_entries = Kernel(list_entries)


@Kernel
def _sort_ties_by_row(offsets: np.ndarray, distance: np.ndarray, row: np.ndarray) -> None:
    for i in range(len(offsets) - 1):
        sort_by_key(distance, row, offsets[i], offsets[i + 1])


class Parts(NamedTuple):
    """A part is the examples of one group in one pool. Parts are in order of pool."""

    keys: np.ndarray  # pool << 32 | group
    part_of: np.ndarray  # each example's
    counts: np.ndarray

    @property
    def pool(self) -> np.ndarray:
        return self.keys >> 32


class Entries:
    """Point p has the entries starts[p]:starts[p + 1], or entry p alone when `starts` is None."""

    def __init__(
        self,
        starts: np.ndarray | None,
        examples: np.ndarray | None = None,
        in_row_order: bool = False,
        pool_of: np.ndarray | None = None,
    ) -> None:
        self.starts, self.examples, self.in_row_order, self.pool_of = starts, examples, in_row_order, pool_of
        self.counts = NO_COUNTS if pool_of is None else np.bincount(pool_of).astype(np.int32)
        self.longest = 1 if starts is None else int(np.diff(starts).max())
        self._parts = WeakKeyDictionary[Groups, Parts]()

    @classmethod
    def by_example(cls, points: UniquePoints, in_row_order: bool = True) -> Entries:
        """An entry for each example. With `in_row_order`, tied examples come as they do in the table."""
        starts = None if points.counts is None else starts_of(points.counts)
        return cls(starts, None if points.point_of is None else stable_order(points.point_of), in_row_order)

    @classmethod
    def pooled(cls, points: UniquePoints, keys: np.ndarray | None = None, distinct: int = 1) -> Entries:
        """An entry for each point or, given each example's key from 0 to `distinct`, for each key at each point."""
        if points.counts is None or points.point_of is None:
            return cls.by_example(points, in_row_order=False)
        if keys is None:
            return cls(None, pool_of=points.point_of)
        pairs = points.point_of.astype(np.int64) * distinct + keys
        if len(points.points) * distinct <= 4 * len(keys):  # a table is quicker than sorting
            occurs = np.bincount(pairs) > 0
            pools, pool_of = np.flatnonzero(occurs), (np.cumsum(occurs, dtype=np.int32) - 1)[pairs]
        else:
            pools, pool_of = np.unique(pairs, return_inverse=True)
        return cls(np.searchsorted(pools, np.arange(len(points.points) + 1) * distinct), pool_of=pool_of)

    def parts(self, groups: Groups) -> Parts:
        assert self.pool_of is not None
        if groups not in self._parts:
            group_of = np.arange(len(self.pool_of)) if groups.group_of is None else groups.group_of
            keys = self.pool_of.astype(np.int64) << 32 | group_of
            self._parts[groups] = Parts(*np.unique(keys, return_inverse=True, return_counts=True))
        return self._parts[groups]

    def listings(self, found: Neighbors, most: int | None = None) -> Iterator[tuple[slice, Listing]]:
        """The entries at the points found, at most `most` from each, in blocks with the queries that they are for."""
        queries = len(found.offsets) - 1
        if self.starts is None:
            yield slice(0, queries), self._listing(found.offsets, found.point, found.distance)
            return
        most, done = min(most or self.longest, self.longest), 0
        room = max(1, min(len(found.point) * most, BLOCK_ENTRIES))
        while done < queries:
            offsets, entry, distance = np.empty(queries - done + 1, np.int64), np.empty(room, np.int32), np.empty(room)
            count = _list_entries(queries + room // 4, found, done, self.starts, most, offsets, entry, distance)
            if count:
                size = offsets[count]
                yield slice(done, done + count), self._listing(offsets[: count + 1], entry[:size], distance[:size])
            else:
                room *= 4
            done += count

    def _listing(self, offsets: np.ndarray, entry: np.ndarray, distance: np.ndarray) -> Listing:
        if self.examples is not None:
            entry = self.examples.take(entry)
        if self.in_row_order:
            _sort_ties_by_row(len(offsets) + len(entry), offsets, distance, entry)
        return Listing(offsets, distance, entry, self.counts.take(entry) if len(self.counts) else NO_COUNTS)


class Groups:
    """Sets of examples that a query can exclude, such as those with one id. By default each example is a group."""

    def __init__(self, group_of: np.ndarray | None = None) -> None:
        self.group_of = group_of

    @cached_property
    def _sizes(self) -> np.ndarray:
        assert self.group_of is not None
        return np.append(np.bincount(self.group_of), 0)

    def sizes(self, groups: np.ndarray) -> np.ndarray:
        """The group -1 is empty."""
        return (groups >= 0).astype(np.int64) if self.group_of is None else self._sizes[groups]

    @cached_property
    def _members(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.group_of is not None
        return starts_of(self._sizes), stable_order(self.group_of)

    def members(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each example in any of these groups, the index of its group among them, and the example."""
        sizes = self.sizes(groups)
        query = np.repeat(np.arange(len(groups)), sizes)
        if self.group_of is None:
            return query, groups[query]
        starts, examples = self._members
        return query, examples[np.arange(len(query)) + (starts[groups] - starts_of(sizes)[:-1])[query]]

    def exclude(self, entries: Entries, listing: Listing, groups: np.ndarray) -> tuple[Listing, np.ndarray, np.ndarray]:
        """The listing without each query's group. Then the positions of the pools that lost a part, and those parts."""
        if entries.pool_of is None:
            theirs = listing.entry if self.group_of is None else self.group_of[listing.entry]
            return listing._replace(counts=(listing.per_entry(groups) != theirs).astype(np.int32)), NO_COUNTS, NO_COUNTS
        parts = entries.parts(self)
        if self.group_of is None:
            pools = np.where(groups >= 0, entries.pool_of[groups], -1)
            at = np.flatnonzero(listing.per_entry(pools) == listing.entry)
            part = parts.part_of[listing.per_entry(groups)[at]]
        else:
            wanted = listing.entry.astype(np.int64) << 32 | listing.per_entry(groups)  # negative for no group
            part = np.minimum(np.searchsorted(parts.keys, wanted), len(parts.keys) - 1)
            at = np.flatnonzero(parts.keys[part] == wanted)
            part = part[at]
        listing.counts[at] -= parts.counts[part]
        return listing, at, part


@Kernel
def _rank(listing: Listing, k: int, with_ties: bool, offsets: np.ndarray, kept: np.ndarray, rank: np.ndarray) -> None:
    size = offsets[0] = 0
    for i in range(len(offsets) - 1):
        ranked, last = 0, -1.0
        for at in range(listing.offsets[i], listing.offsets[i + 1]):
            if len(listing.counts) and not listing.counts[at]:
                continue
            tied = with_ties and listing.distance[at] == last
            if ranked >= k and not tied:
                break
            kept[size], rank[size] = at, rank[size - 1] if tied else ranked + 1
            size, ranked, last = size + 1, ranked + 1, listing.distance[at]
        offsets[i + 1] = size


def nearest(listing: Listing, k: int, with_ties: bool) -> tuple[Listing, np.ndarray]:
    """Each query's first k examples, or those and all that tie with them, and their ranks as SQL would give them."""
    offsets, (kept, rank) = np.empty_like(listing.offsets), np.empty((2, len(listing.entry)), np.int64)
    _rank(len(kept), listing, k, with_ties, offsets, kept, rank)
    if offsets[-1] < len(kept):
        kept = kept[: offsets[-1]]
        listing = Listing(offsets, listing.distance.take(kept), listing.entry.take(kept), NO_COUNTS)
    return listing, rank[: offsets[-1]]
