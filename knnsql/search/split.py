"""A filter for a category with many values, which no one tree can prune.

A tree that is cut by the category must open every box to find the nearest rows of other categories, and one that is cut
by the numbers must open every box to find the query's own. So there are two trees, and neither sees the category. One
is searched within the query's category. The other has all points, each as far as if its category differed.

Why it loses no neighbour: neither tree makes any point nearer than it is, so neither's k-th distance is below the true
one, and each point has its true distance in one of them.
"""

import numpy as np

from knnsql.parallel import Workers
from knnsql.search.neighbors import Neighbors, Queries
from knnsql.search.partition import Partition, query_of
from knnsql.search.space import FAR, Space
lazy from knnsql.search.tree import Tree

# A category has many values if a sample of this many points has more than that many.
SAMPLE, MANY_VALUES = 2048, 256


def widest_category(space: Space, more_than: int = MANY_VALUES) -> int | None:
    """The column of the category with the most values, if it has more than so many."""
    rows = np.linspace(0, len(space.points) - 1, SAMPLE).astype(np.intp)
    sizes = {int(j): len(np.unique(space.points[rows, j])) for j in np.flatnonzero(space.caps < FAR)}
    return max(sizes, key=sizes.__getitem__) if max(sizes.values(), default=0) > more_than else None


def _with_code(points: np.ndarray, column: int, code: int) -> np.ndarray:
    points = points.copy()
    points[:, column] = code
    return points


class Split:
    min_step = 256
    # A lower bound on its time per query, in seconds. A tree that is quicker has no need of it.
    min_seconds = 4e-6

    def __init__(self, space: Space, column: int, workers: Workers) -> None:
        self.column, self.codes = column, space.points[:, column].astype(np.int64)
        space = space._replace(points=_with_code(space.points, column, 0))
        space.points.flags.writeable = False  # numba would compile a writable array apart
        pairs = np.sort(self.codes << 32 | np.arange(len(self.codes)))
        self.parts = Partition(
            space, pairs, space.counts[pairs.astype(np.int32)] if len(space.counts) else space.counts
        )
        self.own = Tree(self.parts.space, workers)
        # Beside the category's whole difference, float32 could not tell small differences in the numbers apart.
        another = widest_category(space)
        self.others = Tree(space, workers, precise=True) if another is None else Split(space, another, workers)

    def propose(self, queries: Queries) -> Neighbors:
        codes = queries.points[:, self.column].astype(np.int64)
        others = self.others.propose(queries._replace(points=_with_code(queries.points, self.column, 1)))
        alike = self.parts.held_to(codes, queries._replace(points=_with_code(queries.points, self.column, 0)))
        own = self.own.propose(alike.take(slice(len(others.offsets) - 1)))
        done, asker = len(own.offsets) - 1, query_of(others)
        kept = (asker < done) & (self.codes[others.point] != codes[asker])
        query = np.concatenate([query_of(own), asker[kept]])
        point, order = np.concatenate([self.parts.point[own.point], others.point[kept]]), np.argsort(query, stable=True)
        return Neighbors(np.searchsorted(query[order], np.arange(done + 1)), point[order], np.empty(0))
