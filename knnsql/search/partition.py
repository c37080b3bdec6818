"""Points sorted into parts by a key, so that a query's window can hold it to one part."""

import numpy as np

from knnsql.search.neighbors import Neighbors, Queries
from knnsql.search.space import Space


class Partition:
    """A space with an item for each (key, point) pair. A point may be in several parts."""

    def __init__(self, space: Space, pairs: np.ndarray, counts: np.ndarray) -> None:
        """`pairs` are key << 32 | point, in ascending order, and `counts` is as in a space."""
        self.pairs, self.point, self._size = pairs, pairs.astype(np.int32), len(space.points)
        groups = pairs >> 32 << 32 | (space.groups[self.point] if len(space.groups) else 0)
        self.space = space._replace(
            points=space.points.take(self.point, axis=0),
            counts=counts.astype(np.int32),
            inverse_norms=space.inverse_norms[self.point] if len(space.inverse_norms) else space.inverse_norms,
            groups=np.cumsum(np.diff(groups, prepend=groups[0]) > 0, dtype=np.int32),
        )

    def held_to(self, keys: np.ndarray, queries: Queries) -> Queries:
        """Each query with only the items of its key's part that were in its window."""
        windows = queries.windows if len(queries.windows) else np.array([0, self._size])
        ends = np.searchsorted(self.pairs, (keys.astype(np.int64) << 32)[:, None] + windows)
        return queries._replace(windows=ends.astype(np.int32))


def query_of(found: Neighbors) -> np.ndarray:
    """The query that each listed point is for."""
    return np.repeat(np.arange(len(found.offsets) - 1), np.diff(found.offsets))
