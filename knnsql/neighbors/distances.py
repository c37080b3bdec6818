"""The distance between two lists, row by row, with no model and no scaling."""

import functools

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.native.kernel import Kernel, compiling_seconds
from knnsql.neighbors.arrays import flags, from_numpy, view
from knnsql.neighbors.columns import is_list
from knnsql.neighbors.encoding import COPIED_TYPES, Encoding
from knnsql.neighbors.features import Feature
from knnsql.neighbors.metrics import METRIC_CLASSES, Cosine, Distance, Haversine, Minkowski, power_of
from knnsql.options import MAX_FEATURES, MAX_MAGNITUDE, Options, check_width
from knnsql.parallel import Workers
from knnsql.search.brute_force import call_metric
from knnsql.search.space import MetricFunction, Space, distance, inverse_norms, pair_distances, space_of


@Kernel
def _measure_pairs(space: Space, x: np.ndarray, y: np.ndarray, query: np.ndarray, out: np.ndarray) -> bool:
    """False at the first value that is missing or of an extreme size, which the general way then deals with."""
    for i in range(len(out)):
        unusual = differing = 0
        for j in range(len(query)):
            query[j] = x[i, j]
            unusual += not abs(query[j]) + abs(y[i, j]) <= MAX_MAGNITUDE
            differing += query[j] != y[i, j]
        out[i] = distance(space, query, y[i], 1.0)
        if unusual or (differing and out[i] < 1 / MAX_MAGNITUDE):
            return False
    return True


@functools.lru_cache
def _unit_space(length: int, p: float) -> Space:
    return space_of(np.ones((1, length)), p)


def _as_matrix(lists: pa.Array) -> np.ndarray | None:
    """Lists of one length, of floats with no NULL."""
    if not isinstance(lists, pa.ListArray) or lists.null_count:
        return None
    values, offsets = lists.values, view(lists.offsets)
    length = int(offsets[1] - offsets[0])
    is_plain = not values.null_count and values.type.id in COPIED_TYPES and 0 < length <= MAX_FEATURES
    if not is_plain or not _has_step(len(offsets), offsets, length):
        return None
    matrix = view(values)[offsets[0] : offsets[-1]].reshape(-1, length)
    return matrix if matrix.dtype.kind == "f" else matrix.astype(np.float64)


@functools.partial(Kernel, holds_gil=True)
def _has_step(offsets: np.ndarray, step: int) -> bool:
    others = 0
    for i in range(len(offsets) - 1):
        others += offsets[i + 1] - offsets[i] != step
    return not others


def _between_plain(a: pa.Array, b: pa.Array, name: str, p: float) -> np.ndarray | None:
    """The usual case of a large job, in one kernel."""
    _measure_pairs.spent += len(a) * 3e-7
    if METRIC_CLASSES[name] is not Minkowski or name == "hamming" or not _measure_pairs.repays(_measure_pairs.spent):
        return None
    if (x := _as_matrix(a)) is None or (y := _as_matrix(b)) is None or x.shape != y.shape:
        return None
    out, space = np.empty(len(x)), _unit_space(x.shape[1], power_of(name, p))
    arguments = space, x, y, np.empty(x.shape[1]), out
    measure = _measure_pairs.load(arguments, may_compile=_measure_pairs.spent >= compiling_seconds())
    return out if measure and measure(*arguments) else None


def between(a: pa.Array, b: pa.Array, name: str, p: float, metric: MetricFunction | None) -> pa.Array:
    """NULL where a list is NULL, has a missing number or, under cosine, is a zero vector."""
    if not metric and METRIC_CLASSES.get(name) not in (Minkowski, Cosine, Haversine):
        raise Error(f"The metric {name!r} depends on examples, and knn_distance has none. Use knn_neighbors.")
    if not metric and (plain := _between_plain(a, b, name, p)) is not None:
        return from_numpy(plain)
    distances = np.full(len(a), np.nan)
    if len(a) in (a.null_count, b.null_count):
        return pa.nulls(len(a), pa.float64())
    if not (is_list(a.type) and is_list(b.type)):
        raise Error(f"knn_distance takes two lists, but it was given {a.type} and {b.type}. Write [x, y] for a point.")
    both = flags(a.is_valid()) & flags(b.is_valid())
    lengths, others = view(a.value_lengths()), view(b.value_lengths())
    if len(odd := np.flatnonzero(both & (lengths != others))):
        raise Error(
            f"knn_distance was given lists of length {lengths[odd[0]]:,} and {others[odd[0]]:,}. "
            "Give both the same length."
        )
    distances[both & (lengths == 0)] = 0
    for length in from_numpy(lengths[both & (lengths > 0)]).unique().to_pylist():
        check_width(length)
        rows = np.flatnonzero(both & (lengths == length))
        x, y = (lists if len(rows) == len(lists) else lists.take(from_numpy(rows)) for lists in (a, b))
        distances[rows] = _of_one_length(x, y, length, name, p, metric)
    return from_numpy(distances, ~np.isnan(distances))


def _of_one_length(
    a: pa.Array, b: pa.Array, length: int, name: str, p: float, metric: MetricFunction | None
) -> np.ndarray:
    encoding = Encoding([Feature("knn_distance's list", "category" if name == "hamming" else "number", length)])
    x, y = encoding.fit_transform([a], Workers()).astype(np.float64), encoding.transform([b], warns=False)
    usable = np.ones(len(x), bool)
    for matrix in (x, y):
        if (gaps := encoding.gaps(matrix)) is not None:
            usable &= ~gaps[:, 0]
    if name == "cosine":
        usable &= x.any(axis=1) & y.any(axis=1)
    distances = np.full(len(x), np.nan)
    x, y = x.compress(usable, axis=0), y.compress(usable, axis=0)
    if metric:
        # A metric measures every pair of rows, so ask for small squares and keep their diagonals.
        squares = (call_metric(metric, x[at : at + 16], y[at : at + 16]) for at in range(0, len(x), 16))
        distances[usable] = np.concatenate([[], *map(np.diagonal, squares)])
    elif name == "haversine":
        if length != 2:
            raise Error(f"The metric 'haversine' takes [latitude, longitude], but these lists have length {length:,}.")
        axes = (Feature("latitude", "number"), Feature("longitude", "number"))
        sphere = Haversine(Distance(axes, Options(), encoding), x, Workers())
        distances[usable] = sphere.reported(np.linalg.norm(sphere.points(x) - sphere.points(y), axis=1))
    elif len(x):
        if name == "cosine":
            x, space = x * inverse_norms(x)[:, None], space_of(y, inverse=inverse_norms(y))
        else:
            space = space_of(y, power_of(name, p), categories=np.full(length, name == "hamming"))
        distances[usable] = pair_distances(space, x, np.arange(len(y)))
    return distances
