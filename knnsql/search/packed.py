"""A second copy of the tree in 16-bit integers, two features to a word. A walk is as fast as the caches can feed it, so
half the bytes take little more than half the time.

Why it loses no neighbour. Coordinates and caps are rounded to a whole number of steps, so a delta moves by at most one
step, and a distance by the norm of d such moves. A query's error grows by twice that. The arithmetic is exact, since no
delta or sum can overflow for a query within `edge`, and any other walks the tree in floats. Rounding is monotonic, so
each box still holds its points.
"""

from typing import Any, NamedTuple

import numpy as np

from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.parallel import Workers
from knnsql.search.bounds import LARGEST, POWERS, SQUARES, Margins
from knnsql.search.lanes import LANES, aligned
from knnsql.search.tree_build import Boxes
lazy from knnsql.search.simd import (
    choose,
    convert,
    first_lanes,
    load,
    pair_abs,
    pair_dot,
    pair_max,
    pair_min,
    pair_sub,
    rounded,
    splat,
    store,
    vmax,
)

# With fewer features than this, a walk reads too little for packing to pay.
FEWEST_FEATURES = 3
# Queries may lie this many times as far from the centre as the farthest point does.
QUERY_REACH = 1.5
# Nine leaves in ten must be this many times as wide as the error.
LEAST_PRECISION = 16
HIGH_HALF = 1 << 16
_NO_WORDS = np.empty(0, np.int32)


class Packed(NamedTuple):
    leaves: np.ndarray = _NO_WORDS  # as in `Boxes`, with pairs of features in place of features
    nodes: np.ndarray = _NO_WORDS
    children: np.ndarray = _NO_WORDS  # how many each node has
    caps: np.ndarray = _NO_WORDS
    size: int = 0  # how many points there are
    step: float = 1.0
    edge: float = -1.0  # of a query's coordinates; none is within it if the tree is not packed
    error: float = 0.0


def pairs_in(features: int) -> int:
    return (features + 1) // 2


@helper
def _word(low: Any, high: Any) -> Any:
    return (low & HIGH_HALF - 1) + high * HIGH_HALF


@helper
def _in_steps(values: Any, step: float) -> Any:
    return convert(rounded(choose(values == values, values * (1 / step), 0)), np.int32)


@Kernel
def _pack(values: np.ndarray, step: float, words: np.ndarray) -> None:
    """From (block, feature, value) to (block, pair, value)."""
    for block in range(len(values)):
        for j in range(0, values.shape[1], 2):
            for at in range(0, values.shape[2], LANES):
                low = _in_steps(load(values[block, j], at), step)
                high = _in_steps(load(values[block, j + 1], at), step) if j + 1 < values.shape[1] else low * 0
                store(words[block, j // 2], at, _word(low, high))


def pack(boxes: Boxes, margins: Margins, norm: int, size: int, workers: Workers) -> Packed:
    """Empty if steps would be too coarse for these points."""
    d = len(margins.caps)
    if d < FEWEST_FEATURES or norm == POWERS or boxes.leaves.dtype != np.float32:
        return Packed()
    nodes = boxes.nodes.reshape(-1, d, 2, LANES)
    farthest = float(np.nanmax(np.abs(nodes[0])))
    # A delta must fit an int16, and the sum of d squares an int32. A few steps are spare for rounding.
    most_steps = min(2**15, (2**31 / d) ** 0.5 if norm == SQUARES else np.inf) - 4
    step = farthest * (1 + QUERY_REACH) / most_steps
    # A little over one step, for the rounding of the division by it. The stretch is that of the nearby norm.
    error = 2 * 1.02 * step * d ** (1 / margins.power) * margins.stretch
    sample = nodes[boxes.levels[-1] :: 1 + len(nodes) // 16].astype(np.float64)
    sides = np.minimum(sample[:, :, 1] - sample[:, :, 0], margins.caps[:, None])
    widths = np.linalg.norm(sides, margins.power, axis=1).ravel()
    if not 1e-12 < step < 1e12 or 10 * np.count_nonzero(widths < LEAST_PRECISION * error) > len(widths):
        return Packed()

    def packed(values: np.ndarray) -> np.ndarray:
        words = aligned(values.size // d * pairs_in(d), np.int32).reshape(len(values), -1, values.shape[2])
        workers.map(lambda some: _pack.native(values[some], step, words[some]), workers.spans(len(values), d * 1e-8))
        return words.ravel()

    caps = np.minimum(np.append(margins.caps, [0] * (d % 2)) / step, 2**15 - 1).round().astype(np.int32)
    return Packed(
        packed(boxes.leaves.reshape(-1, d, LANES)),
        packed(boxes.nodes.reshape(-1, d, 2 * LANES)),
        np.isfinite(nodes[:, 0, 0]).sum(axis=1, dtype=np.int32),
        _word(caps[::2], caps[1::2]),
        size,
        step,
        farthest * QUERY_REACH,
        error,
    )


@helper
def to_words(x: np.ndarray, packed: Packed, words: np.ndarray) -> bool:
    """Pack a query's coordinates. False if it is too far out."""
    for j in range(0, len(x), 2):
        low, high = x[j], x[j + 1] if j + 1 < len(x) else 0
        if not max(abs(low), abs(high)) <= packed.edge:
            return False
        words[j // 2] = _word(int(np.rint(low * (1 / packed.step))), int(np.rint(high * (1 / packed.step))))
    return True


@helper
def _add_deltas(total: Any, deltas: Any, j: int, packed: Packed, norm: int, capped: bool) -> Any:
    if capped or norm != SQUARES:
        deltas = pair_abs(deltas)
    if capped:
        deltas = pair_min(deltas, packed.caps[j])
    if norm == LARGEST:
        return pair_max(total, deltas)
    return total + (pair_dot(deltas, deltas) if norm == SQUARES else pair_dot(deltas, 1 + HIGH_HALF))


@helper
def _as_sums(total: Any, count: int, packed: Packed, norm: int, like: np.ndarray) -> Any:
    """As the tree in floats would give them, with NaN after the first `count` lanes."""
    if norm == LARGEST:
        total = vmax(pair_dot(total, 1), pair_dot(total, HIGH_HALF))
    sums = convert(total, like) * (packed.step * packed.step if norm == SQUARES else packed.step)
    return sums if count >= LANES else choose(first_lanes(count), sums, np.nan)


@helper
def to_packed_boxes(packed: Packed, node: int, words: np.ndarray, norm: int, capped: bool, like: np.ndarray) -> Any:
    total, at = splat(0, words), node * len(words) * 2 * LANES
    for j in range(len(words)):
        nearest = pair_min(pair_max(load(packed.nodes, at), words[j]), load(packed.nodes, at + LANES))
        total = _add_deltas(total, pair_sub(nearest, words[j]), j, packed, norm, capped)
        at += 2 * LANES
    return _as_sums(total, packed.children[node], packed, norm, like)


@helper
def to_packed_points(packed: Packed, leaf: int, words: np.ndarray, norm: int, capped: bool, like: np.ndarray) -> Any:
    total, at = splat(0, words), leaf * len(words) * LANES
    for j in range(len(words)):
        total = _add_deltas(total, pair_sub(load(packed.leaves, at + j * LANES), words[j]), j, packed, norm, capped)
    return _as_sums(total, packed.size - leaf * LANES, packed, norm, like)
