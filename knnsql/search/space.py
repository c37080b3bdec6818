"""The points to search, and the one float64 definition of each built-in distance between them.

A delta is the weighted difference in one feature, between two points or from a point to a box.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from knnsql.native.helpers import helper, larger, smaller

EUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, COSINE = range(5)

# A weighted delta stops growing here, so that the sum of 4,096 squares stays finite.
FAR = 1e150
# Cosine distances below this are rounding noise between parallel vectors.
COSINE_ZERO = 1e-24
# A delta smaller than this may underflow when it is squared.
TINY = 1e-150

MetricFunction = Callable[[np.ndarray, np.ndarray], Any]


class Space(NamedTuple):
    """Feature j of x and a lies min(|x - a| * weights[j], caps[j]) apart. Build one with `space_of`."""

    kind: int
    p: float
    points: np.ndarray  # (n, d), float32 or float64, in raw units; a category is a whole-number code
    counts: np.ndarray  # examples at each point; empty when each has one
    weights: np.ndarray
    caps: np.ndarray  # a category's weight, or FAR for a number
    inverse_norms: np.ndarray  # cosine: 1 / length of each point; otherwise empty
    groups: np.ndarray  # int32, ascending: points that queries' windows keep together; empty if there are no windows
    centre: np.ndarray  # a typical point; filters subtract it before they round
    unit: float  # the power of two in `weights` that brings typical deltas near 1
    zero: float  # filters keep all that lies within this distance, which may count as 0


@helper
def distance(space: Space, x: Any, a: Any, inverse: Any) -> Any:
    """From query x (for cosine, of length 1) to point a.

    x[j] and a[j] are numbers in compiled code and NumPy columns otherwise; the operations are the same.
    """
    weights, caps = space.weights, space.caps
    total: Any = 0.0
    if space.kind == COSINE:
        for j in range(len(weights)):
            delta = x[j] - a[j] * inverse
            total = total + delta * delta
        return 0.5 * total * (0.5 * total >= COSINE_ZERO)
    if space.kind == EUCLIDEAN:
        for j in range(len(weights)):
            delta = _delta(x[j], a[j], weights[j], caps[j])
            total = total + delta * delta
        return np.sqrt(total) * (1 / space.unit)
    if space.kind == MANHATTAN:
        for j in range(len(weights)):
            total = total + _delta(x[j], a[j], weights[j], caps[j])
        return total * (1 / space.unit)
    widest: Any = 0.0
    for j in range(len(weights)):
        widest = larger(widest, _delta(x[j], a[j], weights[j], caps[j]))
    if space.kind == CHEBYSHEV:
        return widest * (1 / space.unit)
    # Powers of delta / widest lie in [0, 1], so no p overflows.
    for j in range(len(weights)):
        total = total + np.float_power(_delta(x[j], a[j], weights[j], caps[j]) / (widest + (widest == 0)), space.p)
    return widest * np.float_power(total, 1 / space.p) * (1 / space.unit)


@helper
def _delta(x: Any, a: Any, weight: float, cap: float) -> Any:
    return smaller(np.abs(x - a) * weight, cap)


@helper
def inverse_norm(space: Space, point: Any) -> Any:
    return space.inverse_norms[point] if len(space.inverse_norms) else 1.0


@helper
def count_of(counts: np.ndarray, point: int) -> int:
    return counts[point] if len(counts) else 1


@helper
def coordinate_length(space: Space, length: float) -> float:
    """A distance as a length between weighted coordinates, which is what filters measure."""
    return np.sqrt(2 * length) if space.kind == COSINE else length * space.unit


def inverse_norms(vectors: np.ndarray) -> np.ndarray:
    """1 / the length of each row, or 0 for a zero vector."""
    vectors = vectors.astype(np.float64, order="C", copy=False)
    lengths = np.sqrt(np.vecdot(vectors, vectors))
    underflowed = np.flatnonzero(lengths < 1e10 * TINY)
    lengths[underflowed] = np.hypot.reduce(vectors[underflowed], axis=1, initial=0.0)
    return np.divide(1.0, lengths, out=np.zeros_like(lengths), where=lengths > 1e-300)


def kind_of(p: float) -> int:
    return {2.0: EUCLIDEAN, 1.0: MANHATTAN, np.inf: CHEBYSHEV}.get(p, MINKOWSKI)


def space_of(
    points: np.ndarray,
    p: float = 2.0,
    weights: np.ndarray | None = None,
    categories: np.ndarray | None = None,
    counts: np.ndarray | None = None,
    inverse: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Space:
    """A Minkowski space (p = inf is Chebyshev) or, given each point's inverse length as `inverse`, a cosine one."""
    n, d = points.shape
    points = np.ascontiguousarray(points)
    weights = np.ones(d) if weights is None else weights
    categories = np.zeros(d, bool) if categories is None else categories
    rows = np.linspace(0, n - 1, min(n, 101)).astype(np.intp)
    sample = np.sort(points[rows] * (np.ones(1) if inverse is None else inverse[rows, None]), axis=0)
    centre = np.where(categories, 0.0, sample[len(rows) // 2])
    with np.errstate(over="ignore"):
        spread = np.where(categories, 1.0, sample[-1 - len(rows) // 4] - sample[len(rows) // 4])
        if not spread.any():
            spread = sample[-1] - sample[0]
        typical = float(np.clip((spread * weights).max() or 1.0, 1e-290, 1e290))
        # Never so large that a delta of 2e100 would reach FAR, nor so small that ordinary deltas would underflow.
        headroom = max(0, int(164 - np.log2(max(weights.max(), 1e-250))))
        unit = 1.0 if inverse is not None else 2.0 ** min(max(-round(np.log2(typical)), -60), headroom)
        weights = np.minimum(weights * unit, 1e300)
    return Space(
        kind=kind_of(p) if inverse is None else COSINE,
        p=float(p),
        points=points,
        counts=np.empty(0, np.int32) if counts is None else counts.astype(np.int32, copy=False),
        weights=weights,
        caps=np.where(categories, np.minimum(weights, FAR / 2), FAR),
        inverse_norms=np.empty(0) if inverse is None else inverse,
        groups=np.empty(0, np.int32) if groups is None else groups.astype(np.int32, copy=False),
        centre=centre,
        unit=unit,
        zero=TINY if inverse is None else 2 * COSINE_ZERO**0.5,
    )


def is_euclidean(space: Space) -> bool:
    """Whether neighbours are those of a plain Euclidean distance, which dot products can find."""
    return space.kind in (EUCLIDEAN, COSINE) and bool((space.caps == FAR).all())


def pair_distances(space: Space, queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """From each query to the point in the same place of `points`, in NumPy."""
    with np.errstate(over="ignore"):
        return distance(space, queries.T, space.points.take(points, axis=0).T, inverse_norm(space, points))
