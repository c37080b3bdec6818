"""Distances in float32 (or float64) to 32 points or boxes at once, and how far they can be trusted.

Why a filter that uses them loses no neighbour:

Let z be a point's centred, weighted coordinates and r the distance that the filter
computes between rounded ones. Rounding moves z by at most eps |z|, and |z_a| <= |z_q| + D, where D is the true
distance. The arithmetic adds a relative (d + 8) eps. So r and D differ by at most a relative (d + 8) eps plus
2 eps |z_q|, which depends on the query alone: an outlier among the examples loosens nothing. Category codes are
scaled by a power of two, so they round not at all. If k examples have r <= R, the k-th true distance is within
one such error of R, and whatever ties with it within two, plus TIE. `limit_for` allows exactly that. A box's deltas
are no larger than any of its points', and rounding is monotonic, so a box beyond the limit holds no candidate.
Where the type may overflow, the limit is infinite and every point is proposed.
"""

from typing import Any, NamedTuple

import numpy as np

from knnsql.native.helpers import helper
from knnsql.search.lanes import LANES
from knnsql.search.neighbors import TIE, Queries
from knnsql.search.space import FAR, Space, coordinate_length
from knnsql.search.tree_build import Boxes, coordinate
lazy from knnsql.search.simd import bit_count, choose, compress_store, fma, load, root, splat, vmax, vmin

# How the filter adds deltas up: their squares, themselves, the largest, or a power that is a whole number of 64ths.
SQUARES, SUM, LARGEST, POWERS = range(4)


class Margins(NamedTuple):
    """How raw values become a filter's coordinates, and the margins that cover its rounding."""

    centre: np.ndarray
    factors: np.ndarray
    caps: np.ndarray
    power: float
    stretch: float  # the relative error, twice over
    rounding: float  # the error for each unit of the query's length, twice over
    floor: float  # what underflow may hide
    edge: float  # coordinates stop here
    horizon: float  # distances beyond this are not trusted


def _needs_float64(space: Space) -> bool:
    """Whether a sample has points so close together, and so far from the centre, that float32 would merge them."""
    n, d = space.points.shape
    if len(space.inverse_norms):
        return False
    rows = space.points[np.linspace(0, n - 1, min(n, 48)).astype(np.intp)]
    with np.errstate(over="ignore"):
        z = np.clip((rows - space.centre) * space.weights, -FAR, FAR)
    deltas = np.abs(z[:, None] - z).sum(axis=2)
    spacing = np.where(deltas > 0, deltas, np.inf).min(axis=1) * (len(z) / n) ** (1 / d)
    return int(np.count_nonzero(spacing < 4 * 2.0**-23 * np.abs(z[:, space.caps == FAR]).sum(axis=1))) > 1


def margins_for(space: Space, precise: bool) -> tuple[int, Margins]:
    """How to add deltas up, and with what margins. `precise` asks for float64."""
    n, d = space.points.shape
    # Any other p is filtered by a nearby one: two norms differ by at most the factor d ** |1/p - 1/p'|.
    power = np.inf if space.p > 32 else min(round(space.p * 64) / 64, 16.0)
    norm = {2.0: SQUARES, 1.0: SUM, np.inf: LARGEST}.get(power, POWERS)
    categories = space.caps < FAR
    many_codes = bool(n * d >= 1 << 22 and categories.any() and space.points[:, categories].max() >= 1 << 22)
    precise = precise or many_codes or 4 < power < np.inf or _needs_float64(space)
    real = np.finfo(np.float64 if precise else np.float32)
    eps, degree = float(real.eps), 2.0 if norm == LARGEST else max(power, 2.0)
    horizon = min(float(real.max) ** (1 / degree), FAR) / 1e3
    factors = space.weights.copy()
    factors[categories] = 2.0 ** np.ceil(np.log2(np.clip(space.caps[categories], 1e-300, 4 * horizon)))
    return norm, Margins(
        centre=space.centre,
        factors=factors,
        caps=np.where(categories, np.minimum(space.caps, 4 * horizon), np.inf).astype(real.dtype),
        power=power,
        stretch=(1 + (2 * d + 64) * eps + 2 * TIE + 1e-11) * d ** abs(1 / space.p - 1 / power),
        rounding=4 * eps * d ** abs(1 / space.p - 1 / power),
        floor=4 * d * (float(real.tiny) ** (1 / degree) + space.zero),
        edge=horizon * 1e9,
        horizon=horizon,
    )


@helper
def _raised(delta: Any, power: float) -> Any:
    """delta ** power by squares and square roots."""
    sixty_fourths = int(power * 64)
    result, factor, whole = splat(1, delta), delta, sixty_fourths >> 6
    while whole:
        if whole & 1:
            result = result * factor
        factor, whole = factor * factor, whole >> 1
    factor, part = delta, sixty_fourths & 63
    while part:
        factor = root(factor)
        if part & 32:
            result = result * factor
        part = (part << 1) & 63
    return result


@helper
def _add_delta(total: Any, delta: Any, j: int, margins: Margins, norm: int, capped: bool) -> Any:
    if capped or norm != SQUARES:
        delta = abs(delta)
    if capped:
        delta = vmin(delta, margins.caps[j])
    if norm == SQUARES:
        return fma(delta, delta, total)
    if norm == SUM:
        return total + delta
    if norm == LARGEST:
        return vmax(delta, total)
    return total + _raised(delta, margins.power)


@helper
def to_boxes(nodes: np.ndarray, node: int, x: np.ndarray, margins: Margins, norm: int, capped: bool) -> Any:
    total, at = splat(0, x), node * len(x) * 2 * LANES
    for j in range(len(x)):
        delta = vmin(vmax(load(nodes, at), x[j]), load(nodes, at + LANES)) - x[j]
        total = _add_delta(total, delta, j, margins, norm, capped)
        at += 2 * LANES
    return total


@helper
def to_points(leaves: np.ndarray, leaf: int, x: np.ndarray, margins: Margins, norm: int, capped: bool) -> Any:
    total, at = splat(0, x), leaf * len(x) * LANES
    for j in range(len(x)):
        delta = load(leaves, at + j * LANES) - x[j]
        total = _add_delta(total, delta, j, margins, norm, capped)
    return total


@helper
def boxes_in_window(sums: Any, boxes: Boxes, node: int, queries: Queries, i: int) -> Any:
    """NaN for each of a node's boxes whose points all lie outside query i's window."""
    first, last = load(boxes.spans, 2 * node * LANES), load(boxes.spans, (2 * node + 1) * LANES)
    return choose((last >= queries.windows[i, 0]) & (first < queries.windows[i, 1]), sums, np.nan)


@helper
def points_in_window(sums: Any, boxes: Boxes, leaf: int, queries: Queries, i: int) -> Any:
    """NaN for each of a leaf's points that lies outside query i's window."""
    point = load(boxes.point, leaf * LANES)
    return choose((point >= queries.windows[i, 0]) & (point < queries.windows[i, 1]), sums, np.nan)


def filter_radius(space: Space, queries: Queries) -> float:
    """The queries' radius in a filter's coordinates, widened for ties."""
    return float(coordinate_length(space, queries.radius * (1 + 2 * TIE)))


@helper
def limit_for(kth: float, error: float, margins: Margins, norm: int) -> float:
    """The largest sum that a neighbour can have, given that k examples have at most `kth`."""
    radius = np.sqrt(kth) if norm == SQUARES else kth ** (1 / margins.power) if norm == POWERS else kth
    return limit_at(radius, error, margins, norm)


@helper
def limit_at(radius: float, error: float, margins: Margins, norm: int) -> float:
    """The largest sum that a point within this radius can have."""
    radius = (radius + error) * margins.stretch
    if radius > margins.horizon:
        return np.inf
    return radius * radius if norm == SQUARES else radius**margins.power if norm == POWERS else radius


@helper
def to_coordinates(query: np.ndarray, margins: Margins, x: np.ndarray) -> float:
    """Put the query's coordinates in x, and return the error that rounding them and its neighbours' may cause."""
    length = 0.0
    for j in range(len(x)):
        x[j] = coordinate(query[j], margins.centre[j], margins.factors[j], margins.edge)
        length += abs(x[j]) * (margins.caps[j] == np.inf)
    return length * margins.rounding + margins.floor if length < margins.horizon else np.inf


@helper
def keep_within(near: np.ndarray, point: np.ndarray, held: int, limit: Any) -> int:
    kept = 0
    for at in range(0, held, LANES):
        values, points = load(near, at), load(point, at)
        compress_store(near, kept, values, values <= limit)
        compress_store(point, kept, points, values <= limit)
        kept += bit_count(values <= limit)
    return kept
