"""The wide tree's search: a filter in float32 (or float64) for data with few effective dimensions.

Each query visits the nearest box first, and skips those beyond the limit that bounds.py proves safe.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from knnsql.native.helpers import helper, prefetch
from knnsql.native.kernel import Kernel
from knnsql.parallel import Workers
from knnsql.search.bounds import (
    Margins,
    boxes_in_window,
    filter_radius,
    keep_within,
    limit_at,
    limit_for,
    margins_for,
    points_in_window,
    to_boxes,
    to_coordinates,
    to_points,
)
from knnsql.search.lanes import ALL_LANES, LANES, aligned
from knnsql.search.neighbors import ALL, Neighbors, Queries
from knnsql.search.packed import Packed, pack, pairs_in, to_packed_boxes, to_packed_points, to_words
from knnsql.search.shortlist import LAST, SORTED_UP_TO, kth_bound, next_review, write_sorted
from knnsql.search.space import FAR, Space
from knnsql.search.tree_build import Boxes, build
lazy from knnsql.search.simd import bit_count, choose, compress_store, counting, first_lane, load, lowest, store, tagged

# Queries that descend together. They ask for their leaves early, unless the tree is small enough to stay in the cache.
TOGETHER, CACHED_VALUES = 16, 1 << 17
# With more features than this, a first limit is too loose to tell which other nodes will be read.
BESIDE_WIDTH = 5
NO_ROOM = -1


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    norm: int
    has_categories: bool
    has_windows: bool


class Layout(NamedTuple):
    """All that a walk reads."""

    boxes: Boxes
    margins: Margins
    packed: Packed


class Walks(NamedTuple):
    """Where each of a few queries is in the tree, and the candidates of the one being finished."""

    x: np.ndarray  # (query, feature): its coordinates
    error: np.ndarray  # that rounding them may cause
    limit: np.ndarray  # the largest sum that a neighbour can have, by its nearest leaf alone
    words: np.ndarray  # (query, pair): its coordinates, packed
    bounds: np.ndarray  # (query, level, lane): how far the boxes of its node at each level are
    path: np.ndarray  # (query, level): that node, and last its nearest leaf
    unseen: np.ndarray  # (query, level): the lanes that it has yet to enter
    near: np.ndarray
    point: np.ndarray  # by its place in the leaves
    keys: np.ndarray
    sums: np.ndarray  # (leaf, lane): how far the points under one node are


class Walker(NamedTuple):
    """One query, as boxes and leaves are measured from it."""

    queries: Queries
    i: int
    x: np.ndarray
    words: np.ndarray
    is_packed: bool


@helper
def _nearest(boxes: Any, mask: int) -> int:
    return lowest(choose(mask, tagged(boxes, 0), LAST)) & (LANES - 1)


@helper
def _fetch(array: np.ndarray, at: int, vectors: int) -> None:
    for vector in range(min(vectors, 16)):
        prefetch(array, at + vector * LANES)
        prefetch(array, at + vector * LANES + LANES // 2)


@helper
def _fetch_node(tree: Layout, node: int, is_packed: bool) -> None:
    if is_packed:
        _fetch(tree.packed.nodes, node * len(tree.packed.caps) * 2 * LANES, 2 * len(tree.packed.caps))
    else:
        _fetch(tree.boxes.nodes, node * len(tree.margins.caps) * 2 * LANES, 2 * len(tree.margins.caps))


@helper
def _fetch_leaves(tree: Layout, node: int, lanes: int, is_packed: bool) -> None:
    while lanes:
        leaf = node * LANES + first_lane(lanes)
        if is_packed:
            _fetch(tree.packed.leaves, leaf * len(tree.packed.caps) * LANES, len(tree.packed.caps))
        else:
            _fetch(tree.boxes.leaves, leaf * len(tree.margins.caps) * LANES, len(tree.margins.caps))
        lanes &= lanes - 1


@helper
def _box_sums(tree: Layout, node: int, walker: Walker, variant: Variant) -> Any:
    if walker.is_packed:
        sums = to_packed_boxes(tree.packed, node, walker.words, variant.norm, variant.has_categories, walker.x)
    else:
        sums = to_boxes(tree.boxes.nodes, node, walker.x, tree.margins, variant.norm, variant.has_categories)
    return boxes_in_window(sums, tree.boxes, node, walker.queries, walker.i) if variant.has_windows else sums


@helper
def leaf_sums(tree: Layout, leaf: int, walker: Walker, variant: Variant) -> Any:
    if walker.is_packed:
        sums = to_packed_points(tree.packed, leaf, walker.words, variant.norm, variant.has_categories, walker.x)
    else:
        sums = to_points(tree.boxes.leaves, leaf, walker.x, tree.margins, variant.norm, variant.has_categories)
    return points_in_window(sums, tree.boxes, leaf, walker.queries, walker.i) if variant.has_windows else sums


@helper
def place_queries(tree: Layout, points: np.ndarray, x: np.ndarray, error: np.ndarray, words: np.ndarray) -> bool:
    """Fill in each query's coordinates and their error. Returns whether all can use the packed tree."""
    is_packed = True
    for i in range(len(points)):
        error[i] = to_coordinates(points[i], tree.margins, x[i])
        is_packed = is_packed and to_words(x[i], tree.packed, words[i])
    for i in range(len(points) if is_packed else 0):
        error[i] += tree.packed.error
    return is_packed


@helper
def _walker(queries: Queries, first: int, i: int, walks: Walks, is_packed: bool) -> Walker:
    return Walker(queries, first + i, walks.x[i], walks.words[i], is_packed)


@helper
def _descend(
    tree: Layout, queries: Queries, first: int, count: int, walks: Walks, is_packed: bool, variant: Variant
) -> None:
    """Take a few queries down to their nearest leaves together, so that their cache misses overlap."""
    levels = tree.boxes.levels
    for i in range(count):
        walks.path[i, 0] = 0
    for level in range(len(levels)):
        for i in range(count):
            node = walks.path[i, level]
            sums = _box_sums(tree, levels[level] + node, _walker(queries, first, i, walks, is_packed), variant)
            store(walks.bounds[i], level * LANES, sums)
            waiting = sums <= np.inf
            lane = _nearest(sums, waiting) if waiting or not variant.has_windows else 0
            child = walks.path[i, level + 1] = node * LANES + lane
            if level + 1 < len(levels):
                waiting &= ~(1 << lane)
                _fetch_node(tree, levels[level + 1] + child, is_packed)
            else:
                _fetch_leaves(tree, node, 1 << lane, is_packed)
            walks.unseen[i, level] = waiting


@helper
def _first_limits(
    tree: Layout,
    queries: Queries,
    radius: float,
    first: int,
    count: int,
    walks: Walks,
    is_packed: bool,
    variant: Variant,
) -> None:
    """A limit for each query from its nearest leaf alone. No query waits for another, and there is no branch."""
    margins, depth = tree.margins, len(tree.boxes.levels)
    for i in range(count):
        leaf = walks.path[i, depth]
        store(walks.near, 0, leaf_sums(tree, leaf, _walker(queries, first, i, walks, is_packed), variant))
        store(walks.point, 0, counting(leaf * LANES))
        kth = kth_bound(walks.near, walks.point, 0, LANES, tree.boxes.counts, queries.k)
        walks.limit[i] = limit_for(kth, walks.error[i], margins, variant.norm)
        if radius < np.inf:
            walks.limit[i] = min(walks.limit[i], limit_at(radius, walks.error[i], margins, variant.norm))


@helper
def _fetch_ahead(
    tree: Layout,
    queries: Queries,
    first: int,
    count: int,
    walks: Walks,
    is_packed: bool,
    as_places: Any,
    variant: Variant,
) -> None:
    """Ask for the leaves within each query's first limit: those of its own node, then those of nodes beside it."""
    boxes, d, depth = tree.boxes, len(tree.margins.caps), len(tree.boxes.levels)
    level, looks_beside = max(depth - 2, 0), depth > 1 and d <= BESIDE_WIDTH and len(boxes.leaves) > 4 * CACHED_VALUES
    for i in range(count):
        limit, leaf = walks.limit[i], walks.path[i, depth]
        near = (load(walks.bounds[i], (depth - 1) * LANES) <= limit) & ~(1 << (leaf % LANES))
        _fetch_leaves(tree, walks.path[i, depth - 1], near, is_packed)
        _fetch(boxes.point, leaf * LANES, 0 if as_places else 1)
        beside = (load(walks.bounds[i], level * LANES) <= limit) & walks.unseen[i, level] if looks_beside else 0
        while beside and limit < np.inf:
            _fetch_node(tree, boxes.levels[depth - 1] + walks.path[i, level] * LANES + first_lane(beside), is_packed)
            beside &= beside - 1
    for i in range(count if looks_beside else 0):
        limit = walks.limit[i]
        beside = (load(walks.bounds[i], level * LANES) <= limit) & walks.unseen[i, level]
        while beside and limit < np.inf:
            node = walks.path[i, level] * LANES + first_lane(beside)
            sums = _box_sums(
                tree, boxes.levels[depth - 1] + node, _walker(queries, first, i, walks, is_packed), variant
            )
            _fetch_leaves(tree, node, sums <= limit, is_packed)
            beside &= beside - 1


@helper
def gather(values: np.ndarray, index: np.ndarray, size: int, out: np.ndarray) -> None:
    """out[:size] = values[index[:size]], unless there are no values."""
    for at in range(size if len(values) else 0):
        out[at] = values[np.uint32(index[at])]


@helper
def _list_points(
    tree: Layout, node: int, leaves: int, walker: Walker, limit: Any, walks: Walks, held: int, variant: Variant
) -> int:
    """Add the points within the limit, in these leaves of a node, to the `held` candidates. Returns their new number.

    The leaves are first measured in one run with no branch, so that their loads overlap.
    """
    hits = 0
    while leaves:
        lane = first_lane(leaves)
        sums = leaf_sums(tree, node * LANES + lane, walker, variant)
        store(walks.sums, lane * LANES, sums)
        hits |= ((sums <= limit) != 0) << lane
        leaves &= leaves - 1
    while hits:
        lane = first_lane(hits)
        sums = load(walks.sums, lane * LANES)
        within = sums <= limit
        compress_store(walks.near, held, sums, within)
        compress_store(walks.point, held, counting((node * LANES + lane) * LANES), within)
        held += bit_count(within)
        hits &= hits - 1
    return held


@helper
def _review(tree: Layout, walks: Walks, held: int, k: int, limit: Any, error: Any, variant: Variant) -> tuple[Any, int]:
    """Tighten the limit by the k-th candidate, and drop those beyond it. Returns the limit, and how many are left."""
    kth = kth_bound(walks.near, walks.point, 0, held, tree.boxes.counts, k)
    limit = min(limit, tree.margins.caps.dtype.type(limit_for(kth, error, tree.margins, variant.norm)))
    return limit, keep_within(walks.near, walks.point, held, limit)


@helper
def _walk(tree: Layout, walker: Walker, walks: Walks, i: int, variant: Variant) -> int:
    """Finish walk i, depth first from the node of its nearest leaf. Returns its candidates' number, or NO_ROOM."""
    path, unseen, bounds, error, limit = walks.path[i], walks.unseen[i], walks.bounds[i], walks.error[i], walks.limit[i]
    k, lowest_level = walker.queries.k, len(tree.boxes.levels) - 1
    # The first limit lets k examples pass, so a list that grows no longer than that needs no review.
    reviewed = 1 if len(tree.boxes.counts) and k < ALL else k
    held, review_at, level, probed = 0, reviewed + 1, lowest_level, -1
    while level >= 0:
        node, box_sums = path[level], load(bounds, level * LANES)
        waiting = unseen[level] & (box_sums <= limit)
        if not waiting:
            level -= 1
        elif level < lowest_level:
            lane = _nearest(box_sums, waiting)
            unseen[level], child = waiting ^ (1 << lane), node * LANES + lane
            level += 1
            path[level], unseen[level] = child, ALL_LANES
            store(bounds, level * LANES, _box_sums(tree, tree.boxes.levels[level] + child, walker, variant))
        else:
            # Where the limit rules out few of a node's leaves, the nearest goes first, and alone.
            is_loose = limit == np.inf or (probed != node and bit_count(waiting) > LANES - 6)
            leaves = 1 << _nearest(box_sums, waiting) if is_loose else waiting
            unseen[level], probed = waiting ^ leaves, node
            if held + (bit_count(leaves) + 1) * LANES > len(walks.near):
                return NO_ROOM
            held = _list_points(tree, node, leaves, walker, limit, walks, held, variant)
            if held >= review_at:
                limit, held = _review(tree, walks, held, k, limit, error, variant)
                reviewed, review_at = held, next_review(held)
    return _review(tree, walks, held, k, limit, error, variant)[1] if held > reviewed else held


@helper
def search_tree(
    tree: Layout,
    queries: Queries,
    radius: float,
    walks: Walks,
    offsets: np.ndarray,
    out: np.ndarray,
    as_places: bool | np.bool_,
    variant: Variant,
) -> int:
    """Propose candidates for as many queries as there is room for, and return how many that is.

    They come nearly in order, ready to be measured, or with `as_places` unsorted and as their places in the leaves.
    """
    boxes, near, point, is_packed = tree.boxes, walks.near, walks.point, False
    offsets[0], done = 0, len(queries.points)
    for i in range(len(queries.points)):
        mine = i % TOGETHER
        if not mine:
            count = min(TOGETHER, len(queries.points) - i)
            is_packed = place_queries(tree, queries.points[i : i + count], walks.x, walks.error, walks.words)
            _descend(tree, queries, i, count, walks, is_packed, variant)
            _first_limits(tree, queries, radius, i, count, walks, is_packed, variant)
            if len(boxes.leaves) > CACHED_VALUES and queries.points.shape[1] <= 8:
                _fetch_ahead(tree, queries, i, count, walks, is_packed, as_places, variant)
        held = _walk(tree, _walker(queries, i - mine, mine, walks, is_packed), walks, mine, variant)
        if held == NO_ROOM or offsets[i] + held + LANES > len(out):
            done = i
            break
        if not as_places and 1 < held <= SORTED_UP_TO:
            write_sorted(near, point, held, walks.keys, out, offsets[i])
        else:
            for at in range(0, held, LANES):
                store(out, offsets[i] + at, load(point, at))
        offsets[i + 1] = offsets[i] + held
    if not as_places:
        gather(boxes.point, out, offsets[done], out)  # last, so that these cache misses overlap too
    return done


@Kernel
def _propose(
    tree: Layout, queries: Queries, radius: float, walks: Walks, offsets: Any, out: Any, variant: Variant
) -> int:
    # With a literal False, numba would translate `search_tree` a second time for the fused kernel.
    return search_tree(tree, queries, radius, walks, offsets, out, np.False_, variant)


class Tree:
    kernel = _propose
    min_step = 4

    def __init__(self, space: Space, workers: Workers, precise: bool = False) -> None:
        norm, margins = margins_for(space, precise)
        self.space, self.variant = space, Variant(norm, bool((space.caps < FAR).any()), bool(len(space.groups)))
        self._kernel = _propose.fixing(self.variant)
        boxes = build(space, margins.factors, margins.caps, margins.edge, workers)
        self.layout = Layout(boxes, margins, pack(boxes, margins, norm, len(space.points), workers))
        # By thread id: a threading.local would not last, as DuckDB's threads get a new thread state for each batch.
        self._walks: dict[int, Walks] = {}

    @staticmethod
    def build_seconds(space: Space) -> float:
        n, d = space.points.shape
        return n * (d + 4) * 3e-9

    def walks(self, expected: int) -> Walks:
        """This thread's scratch space, with room for a query that has about this many candidates."""
        room = 2048 + 2 * expected
        walks = self._walks.get(me := threading.get_ident())
        if walks is None or len(walks.near) < room:
            real, d, depth = self.layout.margins.caps.dtype, self.space.points.shape[1], len(self.layout.boxes.levels)
            walks = self._walks[me] = Walks(
                np.empty((TOGETHER, d), real),
                np.empty(TOGETHER, real),
                np.empty(TOGETHER, real),
                np.empty((TOGETHER, pairs_in(d)), np.int32),
                aligned(TOGETHER * depth * LANES, real).reshape(TOGETHER, depth, LANES),
                np.empty((TOGETHER, depth + 1), np.int64),
                np.empty((TOGETHER, depth), np.int64),
                aligned(room, real),
                aligned(room, np.int32),
                aligned(2 * SORTED_UP_TO, np.int32),
                aligned(LANES * LANES, real),
            )
        return walks

    def propose(self, queries: Queries) -> Neighbors:
        count, each, walks = len(queries.points), queries.expected, self.walks(queries.expected)
        offsets, radius = np.empty(count + 1, np.int64), filter_radius(self.space, queries)
        while True:
            out = np.empty(count * (each + each // 8 + 4) + 4 * len(walks.near), np.int32)
            done = self._kernel.native(self.layout, queries, radius, walks, offsets, out, self.variant)
            if done < count and offsets[done] + len(walks.near) + LANES <= len(out):  # one list grew too long
                walks = self.walks(2 * len(walks.near))
            if done or not count:
                return Neighbors(offsets[: done + 1], out[: offsets[done]], np.empty(0))
