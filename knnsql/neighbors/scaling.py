"""From raw values to the space that is searched: imputation, scaling and significance."""

from typing import NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.model.options import METRICS, Options
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.encoding import Encoding, row_chunks
from knnsql.parallel import Workers
from knnsql.search.space import Space, inverse_lengths, space_of


class Statistics(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


def statistics(matrix: np.ndarray, workers: Workers) -> Statistics:
    """Of each column, with no loss to a large offset and no underflow on tiny values."""
    origin = matrix[0].astype(np.float64)

    def of_chunk(rows: slice) -> tuple[np.ndarray, ...]:
        # NumPy reduces a long axis far faster than a short one.
        values = np.array(matrix[rows].T, np.float64, order="C" if matrix.shape[1] < 64 else "K")
        low, high = values.min(axis=1), values.max(axis=1)
        values -= origin[:, None]
        mean = values.mean(axis=1)
        values -= mean[:, None]
        span = np.maximum(high - low, 1e-300)
        values *= 1 / span[:, None]
        root_of_squares = np.sqrt(np.einsum("ji,ji->j", values, values)) * span
        return low, high, mean, root_of_squares * (high > low), np.full(len(low), values.shape[1])

    lows, highs, means, roots, sizes = np.array(workers.map(of_chunk, row_chunks(matrix))).transpose(1, 0, 2)
    low, high, mean = lows.min(axis=0), highs.max(axis=0), (means * sizes).sum(axis=0) / len(matrix)
    span = np.maximum(high - low, 1e-300)
    squares = ((roots / span) ** 2 + sizes * ((means - mean) / span) ** 2).sum(axis=0)
    return Statistics(low, high, origin + mean, np.sqrt(squares / len(matrix)) * span)


def power_of(metric: str, p: float) -> float:
    """The Minkowski power behind a metric. Hamming is Manhattan on categories; the rest take √s, as Euclid does."""
    return {"manhattan": 1.0, "hamming": 1.0, "chebyshev": np.inf, "minkowski": p}.get(metric, 2.0)


class Scaler:
    """What is learnt from the examples' features. `place` applies it to examples and queries alike."""

    def __init__(self, encoding: Encoding, options: Options, matrix: np.ndarray, workers: Workers) -> None:
        features = encoding.features
        self.cosine, self.power = options.metric == "cosine", power_of(options.metric, options.p)
        self.categories = encoding.spread([feature.kind == "category" for feature in features])
        self.medians = self._medians(encoding, matrix) if options.missing == "impute" else None

        scaling = encoding.spread([feature.scale for feature in features])
        self.origin = np.zeros(len(scaling))
        scale = encoding.spread([DAY if feature.kind == "date" else 1.0 for feature in features]).astype(float)
        if (scaling != "none").any():
            low, high, mean, deviation = statistics(self.imputed(matrix), workers)
            self.origin = np.select([scaling == "zscore", scaling == "minmax"], [mean, low], 0.0)
            scale = np.select([scaling == "zscore", scaling == "minmax"], [deviation, high - low], scale)
            scale[(scaling != "none") & (low == high)] = np.inf

        significance = options.significance if isinstance(options.significance, dict) else {}
        stretch = encoding.spread([float(significance.get(feature.name, 1)) for feature in features])
        with np.errstate(over="ignore", divide="ignore"):
            self.weights = np.minimum(stretch ** (1 / self.power if self.power < np.inf else 1) / scale, 1e300)
        self.registered = options.metric not in METRICS
        # Features that count for nothing are dropped, so that points which differ only there are one.
        idle = not self.registered and not self.weights.all()
        self.active = np.flatnonzero(self.weights) if idle else None
        if self.active is not None and not len(self.active):
            self.active = np.zeros(1, np.intp)
        # Cosine and registered metrics need coordinates. The others subtract first, and weight the gap.
        self.transforms = (self.cosine or self.registered) and bool(self.origin.any() or (self.weights != 1).any())

    @staticmethod
    def _medians(encoding: Encoding, matrix: np.ndarray) -> np.ndarray:
        medians = np.empty(matrix.shape[1])
        for j, column in enumerate(matrix.T):
            present = column[np.isfinite(column)].astype(np.float64, copy=False)
            if not len(present):
                name = encoding.features[encoding.feature_of[j]].name
                raise Error(f"{name!r} has no value in any example, so it has no median to impute. Exclude it.")
            medians[j] = np.median(present)
        return medians

    def imputed(self, matrix: np.ndarray) -> np.ndarray:
        if self.medians is None or (finite := np.isfinite(matrix)).all():
            return matrix
        return np.where(finite, matrix, self.medians)

    def place(self, matrix: np.ndarray) -> np.ndarray:
        points = self._placed(self.imputed(matrix))
        if self.cosine and self.medians is not None and not (directed := points.any(axis=1, keepdims=True)).all():
            return np.where(directed, points, self._placed(self.medians[None]))  # a zero vector is missing
        return points

    def _placed(self, matrix: np.ndarray) -> np.ndarray:
        if self.transforms:
            with np.errstate(over="ignore"):
                matrix = np.clip((matrix - self.origin) * self.weights, -1e150, 1e150)
        elif self.registered:
            matrix = matrix.astype(np.float64, copy=False)
        if self.active is None:
            return matrix
        return matrix.take(self.active, axis=1) * (self.weights[self.active] != 0)

    def shrink(self, points: np.ndarray, workers: Workers) -> np.ndarray | None:
        """Under cosine, 1 / the length of each placed point, or 0 for a zero vector."""
        if not self.cosine:
            return None
        return np.concatenate([[], *workers.map(lambda rows: inverse_lengths(points[rows]), row_chunks(points))])

    def space(self, points: np.ndarray, counts: np.ndarray | None, shrink: np.ndarray | None) -> Space:
        if self.cosine or self.registered:
            return space_of(points, counts=counts, shrink=shrink)
        active = slice(None) if self.active is None else self.active
        return space_of(points, self.power, self.weights[active], self.categories[active], counts)
