"""The wide tree's search: a filter in float32 (or float64) for data with few effective dimensions.

Each query visits the nearest box first, and skips those beyond the limit that bounds.py proves safe.
"""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

from knnsql.parallel import Workers
from knnsql.search.bounds import Filter, filter_for, keep_within, limit_for, place, to_boxes, to_points
from knnsql.search.compiler import compiled, inlined
from knnsql.search.kernels import prefetch
from knnsql.search.neighbors import Neighbors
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


class Walks(NamedTuple):
    """Where each of a few queries is in the tree, and the candidates of the one being finished."""

    x: np.ndarray  # (query, feature): its coordinates, then their error, then its first limit
    bounds: np.ndarray  # (query, level, lane): how far the boxes of its node at each level are
    path: np.ndarray  # (query, level): that node, and last its nearest leaf
    unseen: np.ndarray  # (query, level): the lanes that it has yet to enter
    near: np.ndarray
    point: np.ndarray  # by its place in the leaves
    keys: np.ndarray


@inlined
def _nearest(boxes: Any, mask: int) -> int:
    return lowest(choose(mask, tagged(boxes, 0), LAST)) & (LANES - 1)


@inlined
def _fetch(array: np.ndarray, at: int, vectors: int) -> None:
    for vector in range(min(vectors, 16)):
        prefetch(array, at + vector * LANES)
        prefetch(array, at + vector * LANES + LANES // 2)


@inlined
def _descend(boxes: Boxes, how: Filter, queries: np.ndarray, walks: Walks, norm: int, capped: bool) -> None:
    """Take a few queries down to their nearest leaves together, so that their cache misses overlap."""
    d, depth = queries.shape[1], len(boxes.levels)
    for i in range(len(queries)):
        walks.x[i, d] = place(queries[i], how, walks.x[i, :d])
        walks.path[i, 0] = 0
    for level in range(depth):
        for i in range(len(queries)):
            node = walks.path[i, level]
            near_boxes = to_boxes(boxes.nodes, boxes.levels[level] + node, walks.x[i, :d], how, norm, capped)
            store(walks.bounds[i], level * LANES, near_boxes)
            waiting = near_boxes <= np.inf
            lane = _nearest(near_boxes, waiting)
            child = walks.path[i, level + 1] = node * LANES + lane
            if level + 1 < depth:
                waiting ^= 1 << lane
                _fetch(boxes.nodes, (boxes.levels[level + 1] + child) * d * 2 * LANES, 2 * d)
            else:
                _fetch(boxes.leaves, child * d * LANES, d)
            walks.unseen[i, level] = waiting


@inlined
def _first_limits(boxes: Boxes, how: Filter, count: int, k: int, walks: Walks, norm: int, capped: bool) -> None:
    """A limit for each query from its nearest leaf alone. No query waits for another, and there is no branch."""
    d, depth = len(how.caps), len(boxes.levels)
    for i in range(count):
        leaf = walks.path[i, depth]
        store(walks.near, 0, to_points(boxes.leaves, leaf, walks.x[i, :d], how, norm, capped))
        store(walks.point, 0, counting(leaf * LANES))
        kth = kth_bound(walks.near, walks.point, 0, LANES, boxes.counts, k)
        walks.x[i, d + 1] = limit_for(kth, walks.x[i, d], how, norm)
    if len(boxes.leaves) > CACHED_VALUES and d <= 8:
        for i in range(count):
            waiting = load(walks.bounds[i], (depth - 1) * LANES) <= walks.x[i, d + 1]
            waiting &= ~(1 << (walks.path[i, depth] % LANES))
            while waiting:
                _fetch(boxes.leaves, (walks.path[i, depth - 1] * LANES + first_lane(waiting)) * d * LANES, d)
                waiting &= waiting - 1


@functools.cache
def _searcher(norm: int, capped: bool) -> Any:
    """The kernel for one way of adding gaps up, so that a job compiles only its own."""

    def search_tree(
        boxes: Boxes, how: Filter, queries: np.ndarray, k: int, walks: Walks, offsets: np.ndarray, out: np.ndarray
    ) -> int:
        """Propose candidates for as many queries as there is room for, and return how many that is."""
        d, depth, near, point = queries.shape[1], len(boxes.levels), walks.near, walks.point
        offsets[0], done = 0, len(queries)
        for i in range(len(queries)):
            mine = i % TOGETHER
            if not mine:
                _descend(boxes, how, queries[i : i + TOGETHER], walks, norm, capped)
                _first_limits(boxes, how, min(TOGETHER, len(queries) - i), k, walks, norm, capped)
            x, error, limit, bounds = walks.x[mine, :d], walks.x[mine, d], walks.x[mine, d + 1], walks.bounds[mine]
            path, unseen = walks.path[mine], walks.unseen[mine]
            # The first limit lets k examples pass, so a list that grows no longer than that needs no review.
            reviewed = 1 if len(boxes.counts) else k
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
                        near_boxes = to_boxes(boxes.nodes, boxes.levels[level] + node, x, how, norm, capped)
                        continue
                    # A node's leaves go in one run with no branch, so that their loads overlap. But where the limit
                    # rules out few of them, the nearest goes first, and alone.
                    loose = limit == np.inf or (probed != node and bit_count(waiting) > LANES - 6)
                    chosen, probed = 1 << _nearest(near_boxes, waiting) if loose else waiting, node
                    waiting ^= chosen
                    if held + (bit_count(chosen) + 1) * LANES > len(near):
                        done = i
                        break
                    while chosen:
                        leaf = node * LANES + first_lane(chosen)
                        sums = to_points(boxes.leaves, leaf, x, how, norm, capped)
                        within = sums <= limit
                        compress_store(near, held, sums, within)
                        compress_store(point, held, counting(leaf * LANES), within)
                        held += bit_count(within)
                        chosen &= chosen - 1
                    if held < review:
                        continue
                elif level:
                    level -= 1
                    node, waiting, near_boxes = path[level], unseen[level], load(bounds, level * LANES)
                    continue
                elif held <= reviewed:
                    break
                kth = kth_bound(near, point, 0, held, boxes.counts, k)
                limit = min(limit, how.caps.dtype.type(limit_for(kth, error, how, norm)))
                held = reviewed = keep_within(near, point, held, limit)
                review = next_review(held)
            if done == i or offsets[i] + held > len(out):
                done = i
                break
            write_sorted(near, point, held, walks.keys, out, offsets[i])
            offsets[i + 1] = offsets[i] + held
        rows = boxes.point  # looked up last, so that these cache misses overlap too
        for at in range(offsets[done]):
            out[at] = rows[np.uint32(out[at])]
        return done

    return compiled(search_tree)


class Tree:
    least_step = 4

    def __init__(self, space: Space, workers: Workers, precise: bool = False) -> None:
        self.norm, self.how = filter_for(space, precise)
        self.capped = bool((space.caps < FAR).any())
        self.boxes = build(space, self.how.factors, self.how.caps, self.how.edge, workers)
        self.search = _searcher(self.norm, self.capped)
        self.scratch = threading.local()

    @staticmethod
    def build_seconds(space: Space) -> float:
        n, d = space.points.shape
        return n * (d + 4) * 3e-9

    def _walks(self, room: int) -> Walks:
        real, depth = self.how.caps.dtype, len(self.boxes.levels)
        self.scratch.walks = Walks(
            np.empty((TOGETHER, len(self.how.caps) + 2), real),
            aligned(TOGETHER * depth * LANES, real).reshape(TOGETHER, depth, LANES),
            np.empty((TOGETHER, depth + 1), np.int64),
            np.empty((TOGETHER, depth), np.int64),
            aligned(room, real),
            aligned(room, np.int32),
            aligned(2 * SORTED_UP_TO, np.int32),
        )
        return self.scratch.walks

    def propose(self, queries: np.ndarray, k: int) -> Neighbors:
        offsets = np.empty(len(queries) + 1, np.int64)
        walks = getattr(self.scratch, "walks", None) or self._walks(2048)
        while True:
            out = np.empty(len(queries) * (k + k // 8 + 4) + 4 * len(walks.near), np.int32)
            done = self.search(self.boxes, self.how, queries, k, walks, offsets, out)
            if done < len(queries) and offsets[done] + len(walks.near) <= len(out):  # one list grew too long
                walks = self._walks(4 * len(walks.near))
            if done or not len(queries):
                return Neighbors(offsets[: done + 1], out[: offsets[done]], np.empty(0))
