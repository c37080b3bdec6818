"""The examples outside a large group, such as all shops of other brands.

Searching past a group costs its size for each query. Instead the large groups are numbered, and level l sorts the
examples into parts by their number >> l. Whatever is outside group g is in the part (g >> l) ^ 1 of exactly one level,
so a query searches one part of each.
"""

import numpy as np

from knnsql.neighbors.arrays import starts_of
from knnsql.neighbors.entries import Entries
from knnsql.neighbors.points import UniquePoints
from knnsql.search.index import Index
from knnsql.search.partition import Partition

# A group with more examples than this is large.
LARGE_GROUP = 64


class Outside:
    """An item is the examples of one part at one point. Items are numbered through all the levels."""

    def __init__(self, searcher: Index, points: UniquePoints, group_of: np.ndarray) -> None:
        is_large = np.bincount(group_of) > LARGE_GROUP
        self.number = np.cumsum(is_large) * is_large  # of each group; the small ones share 0
        point_of = np.arange(points.size) if points.point_of is None else points.point_of
        self.levels: list[tuple[Partition, Index]] = []
        examples, sizes = [], []
        for level in range(int(self.number.max()).bit_length()):
            pairs = self.number[group_of] >> level << 32 | point_of
            items, counts = np.unique(pairs, return_counts=True)
            parts = Partition(searcher.space, items, counts)
            self.levels.append((parts, Index(parts.space, searcher.metric)))
            examples.append(np.argsort(pairs, stable=True).astype(np.int32))
            sizes.append(counts)
        self.first_item = starts_of(np.array([len(counts) for counts in sizes]))
        self.point = np.concatenate([parts.point for parts, _ in self.levels])
        self.examples = Entries(starts_of(np.concatenate(sizes)), np.concatenate(examples), in_row_order=True)
