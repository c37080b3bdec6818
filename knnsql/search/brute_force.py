"""The NumPy scan: no index and no numba. It serves small jobs and registered metrics."""

from typing import Any

import numpy as np

from knnsql.errors import Error
from knnsql.search.neighbors import TIE, Neighbors, Queries
from knnsql.search.space import (
    FAR,
    MetricFunction,
    Space,
    coordinate_length,
    distance,
    inverse_norm,
    is_euclidean,
    pair_distances,
)

# Pairs at a time: few enough for the second-level cache.
BLOCK_PAIRS = 1 << 16


def call_metric(metric: MetricFunction, queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A registered metric's distances, checked."""
    name, shape = getattr(metric, "__name__", metric), (len(queries), len(points))
    try:
        distances = np.asarray(metric(queries, points), np.float64)
    except Exception as error:
        raise Error(f"The metric {name!r} failed with {error!r}. It gets two matrices, (m, d) and (n, d).") from error
    if distances.shape != shape:
        raise Error(
            f"The metric {name!r} returned shape {distances.shape}, but {shape} was expected. "
            "Return one distance for each row of the first matrix and each row of the second."
        )
    good = (distances >= 0) & (distances < np.inf)
    if not good.all():
        raise Error(f"The metric {name!r} returned {distances[~good][0]}. Return finite distances of 0 or more.")
    return distances


def _kth(values: np.ndarray, k: int) -> np.ndarray:
    """Each row's k-th smallest. Repeated points count once, which can only raise it."""
    if k > values.shape[1]:
        return np.full((len(values), 1), np.inf)
    return np.partition(values, k - 1, axis=1)[:, k - 1 : k]


class BruteForce:
    min_step = 1

    def __init__(self, space: Space, metric: MetricFunction | None = None) -> None:
        self.space, self.metric = space, metric
        self.by_products = metric is None and is_euclidean(space)
        if self.by_products:
            self.columns = self._centred(space.points * np.reshape(inverse_norm(space, slice(None)), (-1, 1))).T
            self.squares = np.einsum("ji,ji->i", self.columns, self.columns)
        elif metric is None:
            self.columns = np.ascontiguousarray(space.points.T, np.float64)

    @staticmethod
    def seconds(space: Space) -> tuple[float, float]:
        """Rough costs: of setting up, and of each query."""
        n, d = space.points.shape
        return n * d * 8e-9, n * (2e-9 + d * (0.05e-9 if is_euclidean(space) else 1e-9))

    def _centred(self, vectors: np.ndarray) -> np.ndarray:
        return np.clip((vectors - self.space.centre) * self.space.weights, -FAR, FAR)

    @np.errstate(over="ignore")
    def propose(self, queries: Queries) -> Neighbors:
        n, d = self.space.points.shape
        queries = queries.take(slice(max(1, BLOCK_PAIRS * (min(d, 32) if self.by_products or self.metric else 1) // n)))
        x, windows = queries.points, queries.windows
        if self.by_products:
            values = (-2 * self._centred(x)) @ self.columns
            values += self.squares
        elif self.metric:
            values = call_metric(self.metric, x.copy(), self.space.points)
        else:
            values = distance(self.space, x.T[:, :, None], self.columns, 1.0)
        eligible: Any = True
        if len(windows):
            eligible = (np.arange(n) >= windows[:, :1]) & (np.arange(n) < windows[:, 1:])
            values = np.where(eligible, values, np.inf)
        kth, radius = _kth(values, queries.k), queries.radius * (1 + TIE)
        limits = self._product_limits(x, kth, radius) if self.by_products else np.minimum(kth, radius) * (1 + 2 * TIE)
        pairs = np.flatnonzero((values <= limits) & eligible if len(windows) else values <= limits)
        query, point = np.divmod(pairs, n)
        distances = self._measured(x, query, point) if self.by_products else values.ravel()[pairs]
        return Neighbors(np.searchsorted(query, np.arange(len(x) + 1)), point.astype(np.int32), distances)

    def _measured(self, queries: np.ndarray, query: np.ndarray, point: np.ndarray) -> np.ndarray:
        step = max(1, 16 * BLOCK_PAIRS // queries.shape[1])
        pieces = [slice(at, at + step) for at in range(0, len(point), step)]
        return np.concatenate([[], *(pair_distances(self.space, queries[query[at]], point[at]) for at in pieces)])

    def _product_limits(self, queries: np.ndarray, kth: np.ndarray, radius: float) -> np.ndarray:
        """The limit that every neighbour meets on |a|² - 2 q·a, which is the squared distance D less |q|².

        Rounding moves it by at most g (|a|² + |q|²), with g = (d + 8) 2^-50, and |a|² <= 2 |q|² + 2 D.
        That error counts twice, in the k-th value and in the neighbour's: 6 g |q|², and 4 g D < TIE D.
        """
        q = self._centred(queries)
        square = np.einsum("ij,ij->i", q, q)[:, None]
        rounding = 8 * (q.shape[1] + 8) * 2.0**-50 * square + self.space.zero**2
        widest = np.square(coordinate_length(self.space, radius))
        reach = (np.clip(kth + square, 0, widest) + rounding) * (1 + 4 * TIE)
        return np.where(reach + square < FAR**2 / 16, reach - square, np.inf)
