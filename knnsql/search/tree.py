"""The wide tree's search: a filter in float32 (or float64) for data with few effective dimensions.

Why it loses no neighbour. Let z be a point's centred, weighted coordinates and r the distance that the filter
computes between rounded ones. Rounding moves z by at most eps |z|, and |z_a| <= |z_q| + D, where D is the true
distance. The arithmetic adds a relative (d + 8) eps. So r and D differ by at most a relative (d + 8) eps plus
2 eps |z_q|, which depends on the query alone: an outlier among the examples loosens nothing. Category codes are
scaled by a power of two, so they round not at all. If k examples have r <= R, the k-th true distance is within
one such error of R, and whatever ties with it within two, plus TIE. `_limit` allows exactly that. A box's gaps
are no larger than any of its points', and rounding is monotonic, so a box beyond the limit holds no candidate.
Where the type may overflow, the limit is infinite and every point is proposed.
"""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

from knnsql.search.compiler import compiled, inlined
from knnsql.search.kernels import prefetch
from knnsql.search.neighbours import TIE, Neighbours
from knnsql.search.shortlist import SORTED_UP_TO, kth_bound, next_review, write_sorted
from knnsql.search.space import FAR, Space
from knnsql.search.tree_build import Boxes, build, coordinate
from knnsql.search.vectors import (
    ALL_LANES,
    LANES,
    aligned,
    bit_count,
    choose,
    least,
    load,
    lowest,
    most,
    pack,
    root,
    splat,
    store,
    tagged,
    times_plus,
)
from knnsql.search.workers import Workers

# How the filter adds gaps up: their squares, themselves, the largest, or a power that is a whole number of 64ths.
SQUARES, SUM, LARGEST, POWERS = range(4)
# Queries that descend together, and how many leaves each asks for early unless the tree stays in the cache anyway.
TOGETHER, LEAVES_AHEAD, CACHED_VALUES = 16, 2, 1 << 17


class Filter(NamedTuple):
    centre: np.ndarray
    factors: np.ndarray
    caps: np.ndarray
    counts: np.ndarray
    power: float
    stretch: float  # the relative error, twice over
    rounding: float  # the error for each unit of the query's length, twice over
    floor: float  # what underflow may hide
    edge: float  # coordinates stop here
    horizon: float  # distances beyond this are not trusted


class Walks(NamedTuple):
    """Where each of a few queries is in the tree, and the candidates of the one being finished."""

    x: np.ndarray  # (query, feature): its coordinates, and then their error
    bounds: np.ndarray  # (query, level, lane): how far the boxes of its node at each level are
    path: np.ndarray  # (query, level): that node
    unseen: np.ndarray  # (query, level): the lanes that it has yet to enter
    near: np.ndarray
    point: np.ndarray
    keys: np.ndarray


@inlined
def _raised(gap: Any, power: float) -> Any:
    """gap ** power by squares and square roots."""
    sixty_fourths = int(power * 64)
    result, factor, whole = splat(1, gap), gap, sixty_fourths >> 6
    while whole:
        if whole & 1:
            result = result * factor
        factor, whole = factor * factor, whole >> 1
    factor, part = gap, sixty_fourths & 63
    while part:
        factor = root(factor)
        if part & 32:
            result = result * factor
        part = (part << 1) & 63
    return result


@inlined
def _add_gap(total: Any, gap: Any, j: int, how: Filter, norm: int, capped: bool) -> Any:
    if capped:
        gap = least(gap, how.caps[j])
    if norm == SQUARES:
        return times_plus(gap, gap, total)
    if norm == SUM:
        return total + gap
    if norm == LARGEST:
        return most(gap, total)
    return total + _raised(gap, how.power)


@inlined
def _to_boxes(nodes: np.ndarray, node: int, x: np.ndarray, how: Filter, norm: int, capped: bool) -> Any:
    total, at = splat(0, x), node * len(x) * 2 * LANES
    for j in range(len(x)):
        gap = most(most(load(nodes, at) - x[j], x[j] - load(nodes, at + LANES)), 0)
        total = _add_gap(total, gap, j, how, norm, capped)
        at += 2 * LANES
    return total


@inlined
def _to_points(leaves: np.ndarray, leaf: int, x: np.ndarray, how: Filter, norm: int, capped: bool) -> Any:
    total, at = splat(0, x), leaf * len(x) * LANES
    for j in range(len(x)):
        gap = load(leaves, at + j * LANES) - x[j]
        total = _add_gap(total, gap if norm == SQUARES and not capped else abs(gap), j, how, norm, capped)
    return total


@inlined
def _limit(kth: float, error: float, how: Filter, norm: int) -> float:
    """The largest sum that a neighbour can have, given that k examples have at most `kth`."""
    radius = np.sqrt(kth) if norm == SQUARES else kth ** (1 / how.power) if norm == POWERS else kth
    radius = (radius + error) * how.stretch
    if radius > how.horizon:
        return np.inf
    return radius * radius if norm == SQUARES else radius**how.power if norm == POWERS else radius


@inlined
def _place(query: np.ndarray, how: Filter, x: np.ndarray) -> float:
    """Put the query's coordinates in x, and return the error that rounding them and its neighbours' may cause."""
    length = 0.0
    for j in range(len(x)):
        x[j] = coordinate(query[j], how.centre[j], how.factors[j], how.edge)
        length += abs(x[j]) * (how.caps[j] == np.inf)
    return length * how.rounding + how.floor if length < how.horizon else np.inf


@inlined
def _keep_within(near: np.ndarray, point: np.ndarray, held: int, limit: Any) -> int:
    kept = 0
    for at in range(0, held, LANES):
        values, points = load(near, at), load(point, at)
        pack(near, kept, values, values <= limit)
        pack(point, kept, points, values <= limit)
        kept += bit_count(values <= limit)
    return kept


@inlined
def _nearest(boxes: Any, mask: int) -> int:
    return lowest(choose(mask, tagged(boxes, 0), 0x7FFFFFFF)) & (LANES - 1)


@inlined
def _fetch(array: np.ndarray, at: int, vectors: int) -> None:
    for line in range(at, at + min(vectors, 16) * LANES, 64 // array.itemsize):
        prefetch(array, line)


@inlined
def _fetch_leaves(boxes: Boxes, node: int, mask: int, d: int) -> None:
    while mask:
        leaf = node * LANES + bit_count((mask & -mask) - 1)
        _fetch(boxes.leaves, leaf * d * LANES, d)
        _fetch(boxes.point, leaf * LANES, 1)
        mask &= mask - 1


@inlined
def _descend(boxes: Boxes, how: Filter, queries: np.ndarray, walks: Walks, norm: int, capped: bool) -> None:
    """Take a few queries down to their nearest leaves together, so that their cache misses overlap."""
    d, depth = queries.shape[1], len(boxes.levels)
    for i in range(len(queries)):
        walks.x[i, d] = _place(queries[i], how, walks.x[i, :d])
        walks.path[i, 0] = 0
    for level in range(depth):
        for i in range(len(queries)):
            node = walks.path[i, level]
            near_boxes = _to_boxes(boxes.nodes, boxes.levels[level] + node, walks.x[i, :d], how, norm, capped)
            store(walks.bounds[i], level * LANES, near_boxes)
            waiting = walks.unseen[i, level] = near_boxes <= np.inf
            if level + 1 < depth:
                lane = _nearest(near_boxes, waiting)
                walks.unseen[i, level], walks.path[i, level + 1] = waiting ^ (1 << lane), node * LANES + lane
                _fetch(boxes.nodes, (boxes.levels[level + 1] + node * LANES + lane) * d * 2 * LANES, 2 * d)
            elif len(boxes.leaves) > CACHED_VALUES:
                for _ in range(LEAVES_AHEAD):
                    lane = _nearest(near_boxes, waiting)
                    waiting &= ~(1 << lane)
                    _fetch_leaves(boxes, node, 1 << lane, d)


@functools.cache
def _searcher(norm: int, capped: bool) -> Any:
    """The kernel for one way of adding gaps up, so that a job compiles only its own."""

    def search_tree(
        boxes: Boxes, how: Filter, queries: np.ndarray, k: int, walks: Walks, offsets: np.ndarray, out: np.ndarray
    ) -> int:
        """Propose candidates for as many queries as there is room for, and return how many that is."""
        d, depth, near, point = queries.shape[1], len(boxes.levels), walks.near, walks.point
        offsets[0], large = 0, len(boxes.leaves) > CACHED_VALUES and d <= 8
        for i in range(len(queries)):
            mine = i % TOGETHER
            if not mine:
                _descend(boxes, how, queries[i : i + TOGETHER], walks, norm, capped)
            x, error, bounds = walks.x[mine, :d], walks.x[mine, d], walks.bounds[mine]
            path, unseen, limit = walks.path[mine], walks.unseen[mine], splat(np.inf, x)
            held, reviewed, review = 0, 0, 1 if len(how.counts) else k
            level, asked = depth - 1, False
            node, waiting, near_boxes = path[level], unseen[level], load(bounds, level * LANES)
            while True:
                waiting &= near_boxes <= limit
                if waiting:
                    lane = _nearest(near_boxes, waiting)
                    waiting ^= 1 << lane
                    child = node * LANES + lane
                    if level + 1 < depth:
                        store(bounds, level * LANES, near_boxes)
                        path[level], unseen[level] = node, waiting
                        level, node, waiting = level + 1, child, ALL_LANES
                        near_boxes = _to_boxes(boxes.nodes, boxes.levels[level] + node, x, how, norm, capped)
                        asked = False
                        continue
                    if large and reviewed and not asked:
                        _fetch_leaves(boxes, node, waiting, d)
                        asked = True
                    sums = _to_points(boxes.leaves, child, x, how, norm, capped)
                    within = sums <= limit
                    if not within:
                        continue
                    if held + 2 * LANES > len(near):
                        return i
                    pack(near, held, sums, within)
                    pack(point, held, load(boxes.point, child * LANES), within)
                    held += bit_count(within)
                    if held < review:
                        continue
                elif level:
                    level -= 1
                    node, waiting, near_boxes = path[level], unseen[level], load(bounds, level * LANES)
                    continue
                elif held == reviewed:
                    break
                limit = least(limit, _limit(kth_bound(near, point, 0, held, how.counts, k), error, how, norm))
                held = reviewed = _keep_within(near, point, held, limit)
                review = next_review(held)
            if offsets[i] + held > len(out):
                return i
            write_sorted(near, point, held, walks.keys, out, offsets[i])
            offsets[i + 1] = offsets[i] + held
        return len(queries)

    return compiled(search_tree)


class Tree:
    least_step = 4

    def __init__(self, space: Space, workers: Workers, precise: bool = False) -> None:
        n, d = space.points.shape
        # Any other p is filtered by a nearby one: two norms differ by at most the factor d ** |1/p - 1/p'|.
        power = np.inf if space.p > 32 else min(round(space.p * 64) / 64, 16.0)
        norm = {2.0: SQUARES, 1.0: SUM, np.inf: LARGEST}.get(power, POWERS)
        categories = space.caps < FAR
        many_codes = bool(n * d >= 1 << 22 and categories.any() and space.points[:, categories].max() >= 1 << 22)
        self.precise = precise or many_codes or 4 < power < np.inf
        real = np.finfo(np.float64 if self.precise else np.float32)
        eps, degree = float(real.eps), 2.0 if norm == LARGEST else max(power, 2.0)
        horizon = min(float(real.max) ** (1 / degree), FAR) / 1e3
        factors = space.weights.copy()
        factors[categories] = 2.0 ** np.ceil(np.log2(np.clip(space.caps[categories], 1e-300, 4 * horizon)))
        self.how = Filter(
            centre=space.centre,
            factors=factors,
            caps=np.where(categories, np.minimum(space.caps, 4 * horizon), np.inf).astype(real.dtype),
            counts=space.counts,
            power=power,
            stretch=(1 + (2 * d + 64) * eps + 2 * TIE + 1e-11) * d ** abs(1 / space.p - 1 / power),
            rounding=4 * eps * d ** abs(1 / space.p - 1 / power),
            floor=4 * d * (float(real.tiny) ** (1 / degree) + space.zero),
            edge=horizon * 1e9,
            horizon=horizon,
        )
        self.boxes = build(space, factors, self.how.caps, self.how.edge, workers)
        self.search = _searcher(norm, bool(categories.any()))
        self.scratch = threading.local()

    @staticmethod
    def build_seconds(space: Space) -> float:
        n, d = space.points.shape
        return n * (d + 4) * 3e-9

    def _walks(self, room: int) -> Walks:
        real, depth = self.how.caps.dtype, len(self.boxes.levels)
        self.scratch.walks = Walks(
            np.empty((TOGETHER, len(self.how.caps) + 1), real),
            aligned(TOGETHER * depth * LANES, real).reshape(TOGETHER, depth, LANES),
            np.empty((TOGETHER, depth), np.int64),
            np.empty((TOGETHER, depth), np.int64),
            aligned(room, real),
            aligned(room, np.int32),
            aligned(2 * SORTED_UP_TO, np.int32),
        )
        return self.scratch.walks

    def propose(self, queries: np.ndarray, k: int) -> Neighbours:
        offsets = np.empty(len(queries) + 1, np.int64)
        walks = getattr(self.scratch, "walks", None) or self._walks(1024)
        while True:
            out = np.empty(len(queries) * (k + k // 8 + 4) + 4 * len(walks.near), np.int32)
            done = self.search(self.boxes, self.how, queries, k, walks, offsets, out)
            if done < len(queries) and offsets[done] + len(walks.near) <= len(out):  # one list grew too long
                walks = self._walks(4 * len(walks.near))
            if done or not len(queries):
                return Neighbours(offsets[: done + 1], out[: offsets[done]], np.empty(0))
