"""The wide tree's search: a filter in float32 (or float64) for data with few effective dimensions.

Each query visits the nearest box first, and skips those beyond the limit that bounds.py proves safe.
"""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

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
from knnsql.search.compiler import compiled, inlined
from knnsql.search.helpers import prefetch
from knnsql.search.neighbors import ALL, Neighbors, Queries
from knnsql.search.packed import Packed, pack, pairs_in, to_packed_boxes, to_packed_points, to_words
from knnsql.search.shortlist import LAST, SORTED_UP_TO, kth_bound, next_review, write_sorted
from knnsql.search.simd import (
    ALL_LANES,
    LANES,
    aligned,
    bit_count,
    choose,
    compress_store,
    counting,
    first_lane,
    load,
    lowest,
    store,
    tagged,
)
from knnsql.search.space import FAR, Space
from knnsql.search.tree_build import Boxes, build

# Queries that descend together. They ask for their leaves early, unless the tree is small enough to stay in the cache.
TOGETHER, CACHED_VALUES = 16, 1 << 17
# With more features than this, a first limit is too loose to tell which other nodes will be read.
BESIDE_WIDTH = 5


# What a kernel is compiled for: the norm, whether there are categories, and whether queries have windows.
Variant = tuple[int, bool, bool]


class Layout(NamedTuple):
    """All that a walk reads."""

    boxes: Boxes
    margins: Margins
    packed: Packed


class Walks(NamedTuple):
    """Where each of a few queries is in the tree, and the candidates of the one being finished."""

    x: np.ndarray  # (query, feature): its coordinates, then their error, then its first limit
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


@inlined
def _nearest(boxes: Any, mask: int) -> int:
    return lowest(choose(mask, tagged(boxes, 0), LAST)) & (LANES - 1)


@inlined
def _fetch(array: np.ndarray, at: int, vectors: int) -> None:
    for vector in range(min(vectors, 16)):
        prefetch(array, at + vector * LANES)
        prefetch(array, at + vector * LANES + LANES // 2)


@inlined
def _fetch_node(tree: Layout, node: int, is_packed: bool) -> None:
    if is_packed:
        _fetch(tree.packed.nodes, node * len(tree.packed.caps) * 2 * LANES, 2 * len(tree.packed.caps))
    else:
        _fetch(tree.boxes.nodes, node * len(tree.margins.caps) * 2 * LANES, 2 * len(tree.margins.caps))


@inlined
def _fetch_leaves(tree: Layout, node: int, lanes: int, is_packed: bool) -> None:
    while lanes:
        leaf = node * LANES + first_lane(lanes)
        if is_packed:
            _fetch(tree.packed.leaves, leaf * len(tree.packed.caps) * LANES, len(tree.packed.caps))
        else:
            _fetch(tree.boxes.leaves, leaf * len(tree.margins.caps) * LANES, len(tree.margins.caps))
        lanes &= lanes - 1


@inlined
def _box_sums(tree: Layout, node: int, walker: Walker, variant: Any) -> Any:
    if walker.is_packed:
        sums = to_packed_boxes(tree.packed, node, walker.words, variant[0], variant[1], walker.x)
    else:
        sums = to_boxes(tree.boxes.nodes, node, walker.x, tree.margins, variant[0], variant[1])
    return boxes_in_window(sums, tree.boxes, node, walker.queries, walker.i) if variant[2] else sums


@inlined
def leaf_sums(tree: Layout, leaf: int, walker: Walker, variant: Any) -> Any:
    if walker.is_packed:
        sums = to_packed_points(tree.packed, leaf, walker.words, variant[0], variant[1], walker.x)
    else:
        sums = to_points(tree.boxes.leaves, leaf, walker.x, tree.margins, variant[0], variant[1])
    return points_in_window(sums, tree.boxes, leaf, walker.queries, walker.i) if variant[2] else sums


@inlined
def place_queries(tree: Layout, points: np.ndarray, x: np.ndarray, words: np.ndarray) -> bool:
    """Fill in each query's coordinates and their error. Returns whether all can use the packed tree."""
    d, is_packed = points.shape[1], True
    for i in range(len(points)):
        x[i, d] = to_coordinates(points[i], tree.margins, x[i, :d])
        is_packed = is_packed and to_words(x[i, :d], tree.packed, words[i])
    for i in range(len(points) if is_packed else 0):
        x[i, d] += tree.packed.error
    return is_packed


@inlined
def _walker(queries: Queries, first: int, i: int, walks: Walks, is_packed: bool) -> Walker:
    return Walker(queries, first + i, walks.x[i, : queries.points.shape[1]], walks.words[i], is_packed)


@inlined
def _descend(
    tree: Layout, queries: Queries, first: int, count: int, walks: Walks, is_packed: bool, variant: Any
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
            lane = _nearest(sums, waiting) if waiting or not variant[2] else 0
            child = walks.path[i, level + 1] = node * LANES + lane
            if level + 1 < len(levels):
                waiting &= ~(1 << lane)
                _fetch_node(tree, levels[level + 1] + child, is_packed)
            else:
                _fetch_leaves(tree, node, 1 << lane, is_packed)
            walks.unseen[i, level] = waiting


@inlined
def _first_limits(
    tree: Layout, queries: Queries, radius: float, first: int, count: int, walks: Walks, is_packed: bool, variant: Any
) -> None:
    """A limit for each query from its nearest leaf alone. No query waits for another, and there is no branch."""
    margins, d, depth = tree.margins, len(tree.margins.caps), len(tree.boxes.levels)
    for i in range(count):
        leaf = walks.path[i, depth]
        store(walks.near, 0, leaf_sums(tree, leaf, _walker(queries, first, i, walks, is_packed), variant))
        store(walks.point, 0, counting(leaf * LANES))
        kth = kth_bound(walks.near, walks.point, 0, LANES, tree.boxes.counts, queries.k)
        walks.x[i, d + 1] = limit_for(kth, walks.x[i, d], margins, variant[0])
        if radius < np.inf:
            walks.x[i, d + 1] = min(walks.x[i, d + 1], limit_at(radius, walks.x[i, d], margins, variant[0]))


@inlined
def _fetch_ahead(
    tree: Layout, queries: Queries, first: int, count: int, walks: Walks, is_packed: bool, as_places: Any, variant: Any
) -> None:
    """Ask for the leaves within each query's first limit: those of its own node, then those of nodes beside it."""
    boxes, d, depth = tree.boxes, len(tree.margins.caps), len(tree.boxes.levels)
    level, looks_beside = max(depth - 2, 0), depth > 1 and d <= BESIDE_WIDTH and len(boxes.leaves) > 4 * CACHED_VALUES
    for i in range(count):
        limit, leaf = walks.x[i, d + 1], walks.path[i, depth]
        near = (load(walks.bounds[i], (depth - 1) * LANES) <= limit) & ~(1 << (leaf % LANES))
        _fetch_leaves(tree, walks.path[i, depth - 1], near, is_packed)
        _fetch(boxes.point, leaf * LANES, 0 if as_places else 1)
        beside = (load(walks.bounds[i], level * LANES) <= limit) & walks.unseen[i, level] if looks_beside else 0
        while beside and limit < np.inf:
            _fetch_node(tree, boxes.levels[depth - 1] + walks.path[i, level] * LANES + first_lane(beside), is_packed)
            beside &= beside - 1
    for i in range(count if looks_beside else 0):
        limit = walks.x[i, d + 1]
        beside = (load(walks.bounds[i], level * LANES) <= limit) & walks.unseen[i, level]
        while beside and limit < np.inf:
            node = walks.path[i, level] * LANES + first_lane(beside)
            sums = _box_sums(
                tree, boxes.levels[depth - 1] + node, _walker(queries, first, i, walks, is_packed), variant
            )
            _fetch_leaves(tree, node, sums <= limit, is_packed)
            beside &= beside - 1


@inlined
def gather(values: np.ndarray, index: np.ndarray, size: int, out: np.ndarray) -> None:
    """out[:size] = values[index[:size]], unless there are no values."""
    for at in range(size if len(values) else 0):
        out[at] = values[np.uint32(index[at])]


@inlined
def search_tree(
    tree: Layout,
    queries: Queries,
    radius: float,
    walks: Walks,
    offsets: np.ndarray,
    out: np.ndarray,
    as_places: bool | np.bool_,
    variant: Any,
) -> int:
    """Propose candidates for as many queries as there is room for, and return how many that is.

    They come nearly in order, ready to be measured, or with `as_places` unsorted and as their places in the leaves.
    """
    boxes, margins, is_packed = tree.boxes, tree.margins, False
    d, depth, near, point, k = len(margins.caps), len(boxes.levels), walks.near, walks.point, queries.k
    offsets[0], done = 0, len(queries.points)
    for i in range(len(queries.points)):
        mine = i % TOGETHER
        if not mine:
            count = min(TOGETHER, len(queries.points) - i)
            is_packed = place_queries(tree, queries.points[i : i + count], walks.x, walks.words)
            _descend(tree, queries, i, count, walks, is_packed, variant)
            _first_limits(tree, queries, radius, i, count, walks, is_packed, variant)
            if len(boxes.leaves) > CACHED_VALUES and d <= 8:
                _fetch_ahead(tree, queries, i, count, walks, is_packed, as_places, variant)
        walker, error, limit = (
            _walker(queries, i - mine, mine, walks, is_packed),
            walks.x[mine, d],
            walks.x[mine, d + 1],
        )
        path, unseen, bounds = walks.path[mine], walks.unseen[mine], walks.bounds[mine]
        # The first limit lets k examples pass, so a list that grows no longer than that needs no review.
        reviewed = 1 if len(boxes.counts) and k < ALL else k
        held, review, level, probed = 0, reviewed + 1, depth - 1, -1
        node, waiting, near_boxes = path[level], unseen[level], load(bounds, level * LANES)
        while True:
            waiting &= near_boxes <= limit
            if waiting:
                if level + 1 < depth:
                    lane = _nearest(near_boxes, waiting)
                    store(bounds, level * LANES, near_boxes)
                    path[level], unseen[level] = node, waiting ^ (1 << lane)
                    level, node, waiting = level + 1, node * LANES + lane, ALL_LANES
                    near_boxes = _box_sums(tree, boxes.levels[level] + node, walker, variant)
                    continue
                # A node's leaves go in one run with no branch, so that their loads overlap. But where the limit
                # rules out few of them, the nearest goes first, and alone.
                loose = limit == np.inf or (probed != node and bit_count(waiting) > LANES - 6)
                chosen, probed = 1 << _nearest(near_boxes, waiting) if loose else waiting, node
                waiting ^= chosen
                if held + (bit_count(chosen) + 1) * LANES > len(near):
                    done = i
                    break
                hits = 0
                while chosen:
                    lane = first_lane(chosen)
                    sums = leaf_sums(tree, node * LANES + lane, walker, variant)
                    store(walks.sums, lane * LANES, sums)
                    hits |= ((sums <= limit) != 0) << lane
                    chosen &= chosen - 1
                while hits:
                    lane = first_lane(hits)
                    sums = load(walks.sums, lane * LANES)
                    within = sums <= limit
                    compress_store(near, held, sums, within)
                    compress_store(point, held, counting((node * LANES + lane) * LANES), within)
                    held += bit_count(within)
                    hits &= hits - 1
                if held < review:
                    continue
            elif level:
                level -= 1
                node, waiting, near_boxes = path[level], unseen[level], load(bounds, level * LANES)
                continue
            elif held <= reviewed:
                break
            kth = kth_bound(near, point, 0, held, boxes.counts, k)
            limit = min(limit, margins.caps.dtype.type(limit_for(kth, error, margins, variant[0])))
            held = reviewed = keep_within(near, point, held, limit)
            review = next_review(held)
        if done == i or offsets[i] + held + LANES > len(out):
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


@functools.cache
def _kernel(variant: Variant) -> Any:
    def propose(tree: Layout, queries: Queries, radius: float, walks: Walks, offsets: Any, out: Any) -> int:
        # With a literal False, numba would compile `search_tree` a second time for the fused kernel.
        return search_tree(tree, queries, radius, walks, offsets, out, np.False_, variant)

    return compiled(propose)


class Tree:
    min_step = 4

    def __init__(self, space: Space, workers: Workers, precise: bool = False) -> None:
        norm, margins = margins_for(space, precise)
        self.space, self.variant = space, (norm, bool((space.caps < FAR).any()), bool(len(space.groups)))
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
                np.empty((TOGETHER, d + 2), real),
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
            done = _kernel(self.variant)(self.layout, queries, radius, walks, offsets, out)
            if done < count and offsets[done] + len(walks.near) + LANES <= len(out):  # one list grew too long
                walks = self.walks(2 * len(walks.near))
            if done or not count:
                return Neighbors(offsets[: done + 1], out[: offsets[done]], np.empty(0))
