"""Builds the wide tree: 32 points a leaf and 32 boxes a node, each stored feature by feature.

Points are halved again and again at the median of their widest feature, with cuts placed so that every leaf
and node but the last is full. Child c of node i is then node 32 i + c of the next level. Unused lanes hold NaN.
A range of points from several groups is halved by group first, so that a query's window prunes near the root.
"""

from typing import Any, NamedTuple

import numpy as np

from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.parallel import Workers
from knnsql.search.lanes import ALL_LANES, LANES, aligned
from knnsql.search.shortlist import kth_bound
from knnsql.search.space import Space, inverse_norm
lazy from knnsql.search.simd import (
    bit_count,
    choose,
    compress_store,
    first_lanes,
    highest,
    load,
    lowest,
    splat,
    store,
    summed,
    vmin,
)


class Boxes(NamedTuple):
    leaves: np.ndarray  # (leaf, feature, lane), flat
    point: np.ndarray  # (leaf, lane): each one's row in the space
    counts: np.ndarray  # (leaf, lane): the examples at each; empty when each has one
    nodes: np.ndarray  # (node, feature, low or high, lane), flat, the root first
    levels: np.ndarray  # the first node of each level
    spans: np.ndarray  # (node, lowest or highest point, lane), flat; empty if the space has no groups


@helper
def coordinate(value: float, centre: float, factor: float, edge: float) -> float:
    """Centred and weighted, and kept finite for the narrow type."""
    return min(max((value - centre) * factor, -edge), edge)


@Kernel
def _narrow(space: Space, factors: np.ndarray, edge: float, columns: np.ndarray, low: int, high: int) -> None:
    for block in range(low, high, 256):
        for j in range(len(factors)):
            centre, factor = space.centre[j], factors[j]
            for i in range(block, min(block + 256, high)):
                columns[j, i] = coordinate(space.points[i, j] * inverse_norm(space, i), centre, factor, edge)


@helper
def _middle(low: int, high: int) -> int:
    child = LANES
    while child * LANES < high - low:
        child *= LANES
    return low + (high - low + child - 1) // child // 2 * child


@helper
def _widest(columns: np.ndarray, caps: np.ndarray, low: int, high: int, tied: int) -> int:
    """The feature with the largest mean delta between sampled pairs. Unlike a variance, one outlier does not rule it.

    To part the equal values of a feature `tied`, only another number will do, and there may be none: -1.
    """
    half = (high - low) // (2 * LANES) * LANES
    step = max(LANES, half // (8 * LANES) * LANES)
    widest, best = -1, -1.0
    for j in range(len(caps)):
        total = splat(0, columns)
        for at in range(low, low + half, step):
            delta = vmin(abs(load(columns[j], at) - load(columns[j], at + half)), caps[j])
            total = total + choose(delta >= 0, delta, 0)
        width = summed(total)
        if width > best and (tied < 0 or (j != tied and caps[j] == np.inf)):
            widest, best = j, width
    return widest


@helper
def _break_ties(column: np.ndarray, pivot: Any, other: np.ndarray, low: int, high: int, keys: np.ndarray) -> None:
    """Keys that keep each value on its side of the pivot, and order those equal to it by another feature."""
    for at in range(low, high, LANES):
        values = load(column, at)
        sides = choose(values < pivot, splat(-np.inf, values), values + np.inf)
        store(keys, at, choose(values == pivot, load(other, at), sides))


@helper
def _select(column: np.ndarray, low: int, count: int, k: int, scratch: np.ndarray, no_counts: np.ndarray) -> Any:
    """The k-th smallest of column[low : low + count], by quickselect between the two halves of `scratch`."""
    here, there = 0, len(scratch) // 2
    for at in range(0, count, LANES):
        store(scratch, at, load(column, low + at))
    while count > LANES:
        a, b, c = scratch[here + count // 4], scratch[here + count // 2], scratch[here + count * 3 // 4]
        pivot = max(min(a, b), min(max(a, b), c))
        smaller = larger = 0
        for at in range(0, count, LANES):
            values, real = load(scratch, here + at), first_lanes(count - at)
            below, above = (values < pivot) & real, (values > pivot) & real
            compress_store(scratch, here + smaller, values, below)
            compress_store(scratch, there + larger, values, above)
            smaller += bit_count(below)
            larger += bit_count(above)
        if k <= smaller:
            count = smaller
        elif k <= count - larger:
            return pivot
        else:
            k, count, here, there = k - (count - larger), larger, there, here
    return kth_bound(scratch, no_counts, here, count, no_counts, k)


@helper
def _mark(column: np.ndarray, low: int, high: int, wanted: int, pivot: Any, masks: np.ndarray) -> int:
    """For each vector, the lanes that go left: all below the pivot, and enough equal to it to make `wanted`.

    Returns how many of the equal ones are on the side that has fewer.
    """
    tied = 0
    for at in range(low, high, LANES):
        wanted -= bit_count(load(column, at) < pivot)
        tied += bit_count(load(column, at) == pivot)
    shared = min(wanted, tied - wanted)
    for at in range(low, high, LANES):
        values = load(column, at)
        equal = (values == pivot) if wanted else 0
        while bit_count(equal) > wanted:
            equal &= equal - 1
        wanted -= bit_count(equal)
        masks[(at - low) // LANES] = (values < pivot) | equal
    return shared


@helper
def _partition(column: np.ndarray, low: int, high: int, masks: np.ndarray, scratch: np.ndarray) -> None:
    """Stable, so that the NaN padding stays last."""
    left, right = low, 0
    for block in range((high - low) // LANES):
        values, mask = load(column, low + block * LANES), masks[block]
        compress_store(column, left, values, mask)
        compress_store(scratch, right, values, ALL_LANES ^ mask)
        left += bit_count(mask)
        right += LANES - bit_count(mask)
    for at in range(0, right, LANES):
        store(column, left + at, load(scratch, at))


@helper
def _halves_by_group(groups: np.ndarray, first: int, last: int) -> bool:
    """Each such cut leaves a piece of a group that its queries must search apart, so two large parts stay together."""
    eighth = (last - first) // 8
    is_pair = groups[last] - groups[first] == 1 and groups[first + eighth] != groups[last - eighth]
    return groups[first] != groups[last] and not is_pair


@Kernel
def _halve(
    columns: np.ndarray,
    point: np.ndarray,
    caps: np.ndarray,
    count: int,
    smallest: int,
    todo: np.ndarray,
    keys: np.ndarray,
    scratch: np.ndarray,
    scratch_words: np.ndarray,
    masks: np.ndarray,
) -> None:
    """Halve the range in todo[0], and its halves, until no piece is larger than `smallest`."""
    waiting = 1
    while waiting:
        waiting -= 1
        low, high = todo[waiting, 0], todo[waiting, 1]
        while high - low > smallest:
            middle, tied, pivot = _middle(low, high), -1, columns[0, low]
            for _ in range(2):
                groups = columns[len(columns) - 1]  # Partitions are stable, so each range is in order of group.
                mixed = tied < 0 and len(columns) > len(caps) and _halves_by_group(groups, low, min(high, count) - 1)
                widest = len(caps) if mixed else _widest(columns, caps, low, high, tied)
                if widest < 0:
                    break
                column = columns[widest]
                if tied >= 0:
                    _break_ties(columns[tied], pivot, column, low, high, keys)
                    column = keys
                pivot = _select(column, low, min(high, count) - low, middle - low, scratch, point[:0])
                shared = _mark(column, low, high, middle - low, pivot, masks)
                # Equal values on both sides make the boxes overlap, which matters when they are many.
                if shared < max(16, (high - low) // 256):
                    break
                tied = widest
            for j in range(len(columns)):
                _partition(columns[j], low, high, masks, scratch)
            _partition(point, low, high, masks, scratch_words)
            todo[waiting, 0], todo[waiting, 1] = middle, high
            waiting += 1
            high = middle


@Kernel
def _enclose(columns: np.ndarray, leaves: np.ndarray, nodes: np.ndarray, first: int, stop: int) -> None:
    """Copy leaves first to stop into place, and their boxes into the lowest level of nodes."""
    d = len(columns)
    for leaf in range(first, stop):
        for j in range(d):
            values = load(columns[j], leaf * LANES)
            store(leaves, (leaf * d + j) * LANES, values)
            nodes[leaf // LANES, j, 0, leaf % LANES] = lowest(choose(values == values, values, np.inf))
            nodes[leaf // LANES, j, 1, leaf % LANES] = highest(choose(values == values, values, -np.inf))


def _parents(nodes: np.ndarray) -> np.ndarray:
    count, d = nodes.shape[:2]
    boxes = np.full((-(-count // LANES) * LANES, d, 2), np.nan, nodes.dtype)
    boxes[:count, :, 0], boxes[:count, :, 1] = np.fmin.reduce(nodes[:, :, 0], 2), np.fmax.reduce(nodes[:, :, 1], 2)
    return boxes.reshape(-1, LANES, d, 2).transpose(0, 2, 3, 1)


def _spans(point: np.ndarray, n: int) -> np.ndarray:
    """The lowest and the highest point under each box, level by level as the nodes are."""
    first = last = point[:n]
    levels: list[np.ndarray] = []
    while not levels or len(levels[0]) > 1:
        starts = np.arange(0, len(first), LANES)
        first, last = np.minimum.reduceat(first, starts), np.maximum.reduceat(last, starts)
        padded = np.pad([first, last], [(0, 0), (0, -len(first) % LANES)])
        levels.insert(0, padded.reshape(2, -1, LANES).transpose(1, 0, 2))
    return np.concatenate(levels).ravel()


def build(space: Space, factors: np.ndarray, caps: np.ndarray, edge: float, workers: Workers) -> Boxes:
    """The tree over (points - centre) * factors, in the type of `caps`."""
    n, d = space.points.shape
    count = -(-n // LANES)
    size = count * LANES
    columns = aligned((d + bool(len(space.groups))) * size, caps.dtype).reshape(-1, size)
    columns[d:, :n] = space.groups if len(space.groups) else 0
    columns[:, n:] = np.nan
    point, keys = aligned(size, np.int32), aligned(size, caps.dtype)

    def narrow(rows: slice) -> None:
        _narrow.native(space, factors, edge, columns, rows.start, rows.stop)
        point[rows] = np.arange(rows.start, rows.stop, dtype=np.int32)

    def halve(low: int, high: int, smallest: int) -> None:
        todo = np.full((64, 2), (low, high))
        scratch = aligned(2 * (high - low + LANES), caps.dtype)
        masks = np.empty((high - low) // LANES, np.int64)
        _halve.native(columns, point, caps, n, max(LANES, smallest), todo, keys, scratch, scratch.view(np.int32), masks)

    workers.map(narrow, workers.spans(n, d * 1e-9, most=1 << 20))
    point[n:] = 0
    # The top levels go one halving at a time, until there are pieces for all threads, each quick to finish.
    pieces = [(0, size)]
    piece = max(4096, min(size // (2 * workers.threads), (1 << 24) // d))
    while large := [(low, high) for low, high in pieces if high - low > piece]:
        workers.map(lambda ends: halve(*ends, ends[1] - ends[0] - 1), large)
        halves = [half for low, high in large for half in ((low, _middle(low, high)), (_middle(low, high), high))]
        pieces = [ends for ends in pieces if ends not in large] + halves
    workers.map(lambda ends: halve(*ends, LANES), pieces)

    leaves = aligned(d * size, caps.dtype)
    levels = [np.full((-(-count // LANES), d, 2, LANES), np.nan, caps.dtype)]
    workers.map(
        lambda some: _enclose.native(columns[:d], leaves, levels[0], some.start, some.stop),
        workers.spans(count, d * 2e-8),
    )
    while len(levels[0]) > 1:
        levels.insert(0, _parents(levels[0]))
    nodes = aligned(sum(level.size for level in levels), caps.dtype)
    np.concatenate([level.ravel() for level in levels], out=nodes)
    counts = space.counts[point] if len(space.counts) else space.counts
    spans = _spans(point, n) if len(space.groups) else point[:0]
    return Boxes(leaves, point, counts, nodes, np.cumsum([0] + [len(level) for level in levels[:-1]]), spans)
