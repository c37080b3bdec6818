"""Every leaf of a tree against many queries in turn: the filter for wide data under metrics with no dot product.

Where boxes rule nothing out, a walk reads the whole tree from memory for each query. Here a leaf is read once for all.
"""

import math
from typing import NamedTuple

import numpy as np

from knnsql.native.kernel import Kernel
from knnsql.search.bounds import filter_radius, keep_within, limit_at, limit_for
from knnsql.search.lanes import LANES
from knnsql.search.neighbors import Neighbors, Queries
from knnsql.search.packed import pairs_in
from knnsql.search.shortlist import ListCapacity, kth_bound, next_review
from knnsql.search.space import Space
from knnsql.search.tree import Layout, Tree, Variant, Walker, leaf_sums, place_queries
lazy from knnsql.search.simd import bit_count, compress_store, counting

HELD, REVIEW = range(2)


class SweepLists(NamedTuple):
    x: np.ndarray  # (query, feature): its coordinates
    error: np.ndarray  # that rounding them may cause
    limit: np.ndarray  # the largest sum that a neighbour can have
    words: np.ndarray  # (query, pair): its coordinates, packed
    near: np.ndarray
    point: np.ndarray  # by its place in the leaves
    progress: np.ndarray  # (query, HELD or REVIEW)


@Kernel
def _sweep(tree: Layout, queries: Queries, radius: float, stride: int, lists: SweepLists, variant: Variant) -> int:
    """Fill the lists. Returns how many queries, from the first, had room for all their candidates."""
    done, (boxes, margins, _), leaves = len(queries.points), tree, len(tree.boxes.point) // LANES
    is_packed = place_queries(tree, queries.points, lists.x, lists.error, lists.words)
    for i in range(done):
        lists.limit[i] = limit_at(radius, lists.error[i], margins, variant.norm)
        lists.progress[i, HELD], lists.progress[i, REVIEW] = 0, queries.k
    for step in range(leaves):
        leaf, last = step * stride % leaves, step == leaves - 1
        for i in range(done):
            sums = leaf_sums(tree, leaf, Walker(queries, i, lists.x[i], lists.words[i], is_packed), variant)
            within = sums <= lists.limit[i]
            if not within and not last:
                continue
            near, point, held = lists.near[i], lists.point[i], lists.progress[i, HELD]
            if held + 2 * LANES > len(near):
                done = i
                break
            compress_store(near, held, sums, within)
            compress_store(point, held, counting(leaf * LANES), within)
            held += bit_count(within)
            if last or held >= lists.progress[i, REVIEW]:
                kth = kth_bound(near, point, 0, held, boxes.counts, queries.k)
                lists.limit[i] = min(lists.limit[i], limit_for(kth, lists.error[i], margins, variant.norm))
                held = keep_within(near, point, held, lists.limit[i])
                lists.progress[i, REVIEW] = next_review(held)
            lists.progress[i, HELD] = held
    return done


class Sweep:
    kernel = _sweep
    min_step = 32

    def __init__(self, tree: Tree) -> None:
        self.tree, self.capacity = tree, ListCapacity()
        # Leaves are visited far apart: in their own order each would be nearer than the last, and all would be listed.
        leaves = len(tree.layout.boxes.point) // LANES
        self.stride = next(
            step for step in range(int(leaves * 0.618) + 1, 2 * leaves + 1) if math.gcd(step, leaves) == 1
        )

    @staticmethod
    def min_seconds(space: Space) -> float:
        return space.points.size * 1e-11

    def _attempt(self, queries: Queries, room: int) -> tuple[int, SweepLists]:
        tree, (m, d) = self.tree, queries.points.shape
        real, radius = tree.layout.margins.caps.dtype, filter_radius(tree.space, queries)
        lists = SweepLists(
            x=np.empty((m, d), real),
            error=np.empty(m, real),
            limit=np.empty(m, real),
            words=np.empty((m, pairs_in(d)), np.int32),
            near=np.empty((m, room), real),
            point=np.empty((m, room), np.int32),
            progress=np.empty((m, 2), np.int64),
        )
        return _sweep.fixing(tree.variant).native(tree.layout, queries, radius, self.stride, lists, tree.variant), lists

    def propose(self, queries: Queries) -> Neighbors:
        done, lists = self.capacity.fill(queries.take(slice(64)), self._attempt)
        held = lists.progress[:done, HELD]
        slots = np.concatenate([np.empty(0, np.int32), *(lists.point[i, :n] for i, n in enumerate(held))])
        return Neighbors(np.concatenate([[0], np.cumsum(held)]), self.tree.layout.boxes.point[slots], np.empty(0))
