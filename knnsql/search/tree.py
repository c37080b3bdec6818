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


class Walks(NamedTuple):
    """Where each of a few queries is in the tree, and the candidates of the one being finished."""

    x: np.ndarray  # (query, feature): its coordinates, then their error, then its first limit
    bounds: np.ndarray  # (query, level, lane): how far the boxes of its node at each level are
    path: np.ndarray  # (query, level): that node, and last its nearest leaf
    unseen: np.ndarray  # (query, level): the lanes that it has yet to enter
    near: np.ndarray
    point: np.ndarray  # by its place in the leaves
    keys: np.ndarray
    sums: np.ndarray  # (leaf, lane): how far the points under one node are


@inlined
def _nearest(boxes: Any, mask: int) -> int:
    return lowest(choose(mask, tagged(boxes, 0), LAST)) & (LANES - 1)


@inlined
def _fetch(array: np.ndarray, at: int, vectors: int) -> None:
    for vector in range(min(vectors, 16)):
        prefetch(array, at + vector * LANES)
        prefetch(array, at + vector * LANES + LANES // 2)


@inlined
def _box_sums(boxes: Boxes, margins: Margins, node: int, x: np.ndarray, queries: Queries, i: int, variant: Any) -> Any:
    sums = to_boxes(boxes.nodes, node, x, margins, variant[0], variant[1])
    return boxes_in_window(sums, boxes, node, queries, i) if variant[2] else sums


@inlined
def leaf_sums(boxes: Boxes, margins: Margins, leaf: int, x: np.ndarray, queries: Queries, i: int, variant: Any) -> Any:
    sums = to_points(boxes.leaves, leaf, x, margins, variant[0], variant[1])
    return points_in_window(sums, boxes, leaf, queries, i) if variant[2] else sums


@inlined
def _descend(
    boxes: Boxes, margins: Margins, queries: Queries, first: int, count: int, walks: Walks, variant: Any
) -> None:
    """Take a few queries down to their nearest leaves together, so that their cache misses overlap."""
    d, depth = len(margins.caps), len(boxes.levels)
    for i in range(count):
        walks.x[i, d] = to_coordinates(queries.points[first + i], margins, walks.x[i, :d])
        walks.path[i, 0] = 0
    for level in range(depth):
        for i in range(count):
            node = walks.path[i, level]
            sums = _box_sums(boxes, margins, boxes.levels[level] + node, walks.x[i, :d], queries, first + i, variant)
            store(walks.bounds[i], level * LANES, sums)
            waiting = sums <= np.inf
            lane = _nearest(sums, waiting) if waiting or not variant[2] else 0
            child = walks.path[i, level + 1] = node * LANES + lane
            if level + 1 < depth:
                waiting &= ~(1 << lane)
                _fetch(boxes.nodes, (boxes.levels[level + 1] + child) * d * 2 * LANES, 2 * d)
            else:
                _fetch(boxes.leaves, child * d * LANES, d)
            walks.unseen[i, level] = waiting


@inlined
def _first_limits(
    boxes: Boxes, margins: Margins, queries: Queries, radius: float, first: int, count: int, walks: Walks, variant: Any
) -> None:
    """A limit for each query from its nearest leaf alone. No query waits for another, and there is no branch."""
    d, depth = len(margins.caps), len(boxes.levels)
    for i in range(count):
        leaf = walks.path[i, depth]
        store(walks.near, 0, leaf_sums(boxes, margins, leaf, walks.x[i, :d], queries, first + i, variant))
        store(walks.point, 0, counting(leaf * LANES))
        kth = kth_bound(walks.near, walks.point, 0, LANES, boxes.counts, queries.k)
        walks.x[i, d + 1] = limit_for(kth, walks.x[i, d], margins, variant[0])
        if radius < np.inf:
            walks.x[i, d + 1] = min(walks.x[i, d + 1], limit_at(radius, walks.x[i, d], margins, variant[0]))


@inlined
def _fetch_leaves(boxes: Boxes, node: int, lanes: int, d: int) -> None:
    while lanes:
        _fetch(boxes.leaves, (node * LANES + first_lane(lanes)) * d * LANES, d)
        lanes &= lanes - 1


@inlined
def _fetch_ahead(
    boxes: Boxes, margins: Margins, queries: Queries, first: int, count: int, walks: Walks, variant: Any
) -> None:
    """Ask for the leaves within each query's first limit: those of its own node, then those of nodes beside it."""
    d, depth = len(margins.caps), len(boxes.levels)
    level, looks_beside = max(depth - 2, 0), depth > 1 and d <= BESIDE_WIDTH and len(boxes.leaves) > 4 * CACHED_VALUES
    for i in range(count):
        limit, leaf = walks.x[i, d + 1], walks.path[i, depth]
        near = (load(walks.bounds[i], (depth - 1) * LANES) <= limit) & ~(1 << (leaf % LANES))
        _fetch_leaves(boxes, walks.path[i, depth - 1], near, d)
        _fetch(boxes.point, leaf * LANES, 1)
        beside = (load(walks.bounds[i], level * LANES) <= limit) & walks.unseen[i, level] if looks_beside else 0
        while beside and limit < np.inf:
            node = walks.path[i, level] * LANES + first_lane(beside)
            _fetch(boxes.nodes, (boxes.levels[depth - 1] + node) * d * 2 * LANES, 2 * d)
            beside &= beside - 1
    for i in range(count if looks_beside else 0):
        limit = walks.x[i, d + 1]
        beside = (load(walks.bounds[i], level * LANES) <= limit) & walks.unseen[i, level]
        while beside and limit < np.inf:
            node = walks.path[i, level] * LANES + first_lane(beside)
            sums = _box_sums(
                boxes, margins, boxes.levels[depth - 1] + node, walks.x[i, :d], queries, first + i, variant
            )
            _fetch_leaves(boxes, node, sums <= limit, d)
            beside &= beside - 1


@inlined
def search_tree(
    boxes: Boxes,
    margins: Margins,
    queries: Queries,
    radius: float,
    walks: Walks,
    offsets: np.ndarray,
    out: np.ndarray,
    sorts: bool,
    variant: Any,
) -> int:
    """Propose candidates for as many queries as there is room for, and return how many that is.

    `sorts` puts them nearly in order, which pays if they are to be measured.
    """
    d, depth, near, point, k = len(margins.caps), len(boxes.levels), walks.near, walks.point, queries.k
    offsets[0], done = 0, len(queries.points)
    for i in range(len(queries.points)):
        mine = i % TOGETHER
        if not mine:
            count = min(TOGETHER, len(queries.points) - i)
            _descend(boxes, margins, queries, i, count, walks, variant)
            _first_limits(boxes, margins, queries, radius, i, count, walks, variant)
            if len(boxes.leaves) > CACHED_VALUES and d <= 8:
                _fetch_ahead(boxes, margins, queries, i, count, walks, variant)
        x, error, limit, bounds = walks.x[mine, :d], walks.x[mine, d], walks.x[mine, d + 1], walks.bounds[mine]
        path, unseen = walks.path[mine], walks.unseen[mine]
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
                    near_boxes = _box_sums(boxes, margins, boxes.levels[level] + node, x, queries, i, variant)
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
                    sums = leaf_sums(boxes, margins, node * LANES + lane, x, queries, i, variant)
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
        if sorts and 1 < held <= SORTED_UP_TO:
            write_sorted(near, point, held, walks.keys, out, offsets[i])
        else:
            for at in range(0, held, LANES):
                store(out, offsets[i] + at, load(point, at))
        offsets[i + 1] = offsets[i] + held
    rows = boxes.point  # looked up last, so that these cache misses overlap too
    for at in range(offsets[done]):
        out[at] = rows[np.uint32(out[at])]
    return done


@functools.cache
def _kernel(variant: Variant) -> Any:
    def propose(
        boxes: Boxes, margins: Margins, queries: Queries, radius: float, walks: Walks, offsets: Any, out: Any
    ) -> int:
        return search_tree(boxes, margins, queries, radius, walks, offsets, out, True, variant)

    return compiled(propose)


class Tree:
    min_step = 4

    def __init__(self, space: Space, workers: Workers, precise: bool = False) -> None:
        norm, self.margins = margins_for(space, precise)
        self.space, self.variant = space, (norm, bool((space.caps < FAR).any()), bool(len(space.groups)))
        self.boxes = build(space, self.margins.factors, self.margins.caps, self.margins.edge, workers)
        # By thread id: a threading.local would not last, as DuckDB's threads get a new thread state for each batch.
        self._walks: dict[int, Walks] = {}

    @staticmethod
    def build_seconds(space: Space) -> float:
        n, d = space.points.shape
        return n * (d + 4) * 3e-9

    def walks(self, room: int = 2048) -> Walks:
        """This thread's scratch space, with room for at least this many candidates of one query."""
        walks = self._walks.get(me := threading.get_ident())
        if walks is None or len(walks.near) < room:
            real, depth = self.margins.caps.dtype, len(self.boxes.levels)
            walks = self._walks[me] = Walks(
                np.empty((TOGETHER, len(self.margins.caps) + 2), real),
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
        count, each, walks = len(queries.points), queries.expected, self.walks()
        offsets, radius = np.empty(count + 1, np.int64), filter_radius(self.space, queries)
        while True:
            out = np.empty(count * (each + each // 8 + 4) + 4 * len(walks.near), np.int32)
            done = _kernel(self.variant)(self.boxes, self.margins, queries, radius, walks, offsets, out)
            if done < count and offsets[done] + len(walks.near) + LANES <= len(out):  # one list grew too long
                walks = self.walks(4 * len(walks.near))
            if done or not count:
                return Neighbors(offsets[: done + 1], out[: offsets[done]], np.empty(0))
