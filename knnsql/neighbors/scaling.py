"""Imputation, scaling and significance: what is measured from the examples, and applied to queries alike."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.encoding import row_chunks
from knnsql.neighbors.features import Feature, per_column
from knnsql.parallel import Workers

# The interquartile range of a normal distribution, in standard deviations.
NORMAL_IQR = 1.349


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


def robust_scale(column: np.ndarray) -> tuple[float, float]:
    """The median, and the interquartile range in the units of a standard deviation, of the values that are there."""
    values = np.sort(column[np.isfinite(column)].astype(np.float64, copy=False))
    if not len(values):
        return 0.0, 0.0
    below, share = np.divmod(np.array([0.25, 0.5, 0.75]) * (len(values) - 1), 1)
    lower, upper = values[below.astype(np.intp)], values.take(below.astype(np.intp) + 1, mode="clip")
    low, median, high = (lower + (upper - lower) * share).tolist()
    return median, (high - low) / NORMAL_IQR


class Scaler:
    """Each array has an item for each column that `fill` gives: the features' columns, and then the flags."""

    def __init__(
        self,
        features: Sequence[Feature],
        significance: Mapping[str, float],
        power: float,
        matrix: np.ndarray,
        workers: Workers,
    ) -> None:
        feature_of, missing = per_column(features, range(len(features))), [feature.missing for feature in features]
        self.medians = np.full(len(feature_of), np.nan)
        for j in np.flatnonzero(per_column(features, missing) != "null").tolist():
            self.medians[j] = _median(features[feature_of[j]], matrix[:, j])
        self.imputes = bool(np.isfinite(self.medians).any())
        self.flagged = np.flatnonzero(per_column(features, missing) == "flag")
        self.feature_of = np.concatenate([feature_of, feature_of[self.flagged]])
        flags = np.ones(len(self.flagged))
        self.categories = np.r_[per_column(features, [f.kind == "category" for f in features]), flags].astype(bool)

        scaling = per_column(features, [feature.scale for feature in features])
        origin = np.zeros(len(scaling))
        scale = per_column(features, [DAY if feature.kind == "date" else 1.0 for feature in features]).astype(float)
        self.statistics = None
        if (scaling != "none").any():
            filled = self.imputed(matrix)
            low, high, mean, deviation = self.statistics = statistics(filled, workers)
            origin = np.select([scaling == "none", scaling == "minmax"], [origin, low], mean)
            scale = np.select([scaling == "none", scaling == "minmax"], [scale, high - low], deviation)
            robust = np.flatnonzero(scaling == "robust").tolist()
            for j, (median, size) in zip(
                robust, workers.map(robust_scale, [matrix[:, j] for j in robust]), strict=True
            ):
                if size:
                    origin[j], scale[j] = median, size
            scale[(scaling != "none") & (low == high)] = np.inf

        factors = np.array([float(significance.get(feature.name, 1)) for feature in features])[self.feature_of]
        self.origin = np.r_[origin, 0 * flags]
        with np.errstate(over="ignore", divide="ignore"):
            self.weights = np.minimum(factors ** (1 / power if power < np.inf else 1) / np.r_[scale, flags], 1e300)

    def imputed(self, matrix: np.ndarray) -> np.ndarray:
        if not self.imputes or (finite := np.isfinite(matrix)).all():
            return matrix
        return np.where(finite, matrix, self.medians)

    def fill(self, matrix: np.ndarray) -> np.ndarray:
        """The matrix with the medians in its gaps, and a column of 0 or 1 for each feature whose gaps are flagged."""
        filled = self.imputed(matrix)
        return np.hstack([filled, ~np.isfinite(matrix[:, self.flagged])]) if len(self.flagged) else filled

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        """Scaled coordinates, for metrics that cannot subtract first and scale the difference."""
        matrix = self.fill(matrix)
        if not self.origin.any() and (self.weights == 1).all():
            return matrix
        with np.errstate(over="ignore"):
            return np.clip((matrix - self.origin) * self.weights, -1e150, 1e150)


def _median(feature: Feature, column: np.ndarray) -> float:
    present = column[np.isfinite(column)].astype(np.float64, copy=False)
    if not len(present) and feature.missing == "flag":
        return 0.0
    if not len(present):
        raise Error(f"{feature.name!r} has no value in any example, so it has no median to impute. Exclude it.")
    return float(np.median(present))
