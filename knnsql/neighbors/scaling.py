"""Imputation, scaling and significance: what is measured from the examples, and applied to queries alike."""

import copy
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
# A few extreme values inflate the standard deviation, until their feature counts for nothing. So the scale auto is
# robust where the deviation is over this many times the robust scale.
ROBUST_RATIO = 10
# A scaler can be extended by this share of its examples, which moves no quartile by more than this share of them.
MOST_GROWTH = 1 / 32
GOLDEN_RATIO = (1 + 5**0.5) / 2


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
    return _merged(lows, highs, means, roots, sizes, origin)


def _merged(
    lows: np.ndarray, highs: np.ndarray, means: np.ndarray, roots: np.ndarray, sizes: np.ndarray, origin: np.ndarray
) -> Statistics:
    """From a row for each part: its mean less the origin, and the root of its sum of squared deviations."""
    low, high, count = lows.min(axis=0), highs.max(axis=0), sizes.sum(axis=0)
    mean, span = (means * sizes).sum(axis=0) / count, np.maximum(high - low, 1e-300)
    squares = ((roots / span) ** 2 + sizes * ((means - mean) / span) ** 2).sum(axis=0)
    return Statistics(low, high, origin + mean, np.sqrt(squares / count) * span)


def robust_scale(column: np.ndarray) -> tuple[float, float]:
    """The median, and the interquartile range in the units of a standard deviation, of the values that are there."""
    values = np.sort(column[np.isfinite(column)].astype(np.float64, copy=False))
    if not len(values):
        return 0.0, 0.0
    below, share = np.divmod(np.array([0.25, 0.5, 0.75]) * (len(values) - 1), 1)
    lower, upper = values[below.astype(np.intp)], values.take(below.astype(np.intp) + 1, mode="clip")
    low, median, high = (lower + (upper - lower) * share).tolist()
    return median, (high - low) / NORMAL_IQR


def _ordinary_deviation(column: np.ndarray, margin: int) -> float:
    """Up to this deviation, auto is zscore even if the quartiles lie `margin` places from where they do here."""
    values = np.sort(column[np.isfinite(column)].astype(np.float64, copy=False))
    inner, outer = len(values) // 4 + margin + 1, max(len(values) // 4 - margin - 1, 0)
    if 2 * inner >= len(values):
        return 0.0
    if values[outer] == values[-1 - outer]:  # there is no robust scale
        return np.inf
    return ROBUST_RATIO * float(values[-1 - inner] - values[inner]) / NORMAL_IQR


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
        self.categories = np.r_[per_column(features, [f.is_coded for f in features]), flags].astype(bool)

        self._scaling = per_column(features, [feature.scale for feature in features])
        self._units = per_column(features, [float(DAY) if feature.kind == "date" else 1.0 for feature in features])
        factors = np.array([float(significance.get(feature.name, 1)) for feature in features])[self.feature_of]
        self._factors = factors ** (1 / power if power < np.inf else 1)
        robust = np.flatnonzero(self._scaling == "robust").tolist()
        # The median and the robust scale of each column that is scaled by them.
        self.robust = dict(zip(robust, workers.map(robust_scale, [matrix[:, j] for j in robust]), strict=True))
        self._ordinary = np.full(len(feature_of), np.inf)  # past these deviations, auto may be robust
        measured = statistics(self.imputed(matrix), workers) if (self._scaling != "none").any() else None
        if measured:
            self._choose_robust(matrix, measured.deviation)
        self._set_scales(measured)

    def _choose_robust(self, matrix: np.ndarray, deviation: np.ndarray) -> None:
        """A sample saves sorting most columns: its 35th percentile is seven standard errors inside their quartile."""
        if not len(automatic := np.flatnonzero(self._scaling == "auto")):
            return
        # Steps of the golden ratio spread the sample evenly, and fall in with no period of the rows.
        sample = matrix[np.ix_((np.arange(1000) * GOLDEN_RATIO % 1 * len(matrix)).astype(np.intp), automatic)]
        for j, column in zip(automatic.tolist(), sample.T, strict=True):
            self._ordinary[j] = _ordinary_deviation(column, len(column) // 10)
            if deviation[j] > self._ordinary[j]:
                self._ordinary[j] = _ordinary_deviation(matrix[:, j], int(len(matrix) * MOST_GROWTH))
            if deviation[j] > self._ordinary[j]:
                median, scale = robust_scale(matrix[:, j])
                if deviation[j] > ROBUST_RATIO * scale > 0:
                    self.robust[j] = median, scale

    def scales_in_use(self) -> list[str]:
        """The scale of each number and date, once each, with what auto stands for now."""
        scales = np.where(self._scaling == "auto", "zscore", self._scaling).tolist()
        numbers = (j for j in range(len(scales)) if not self.categories[j])
        return list(dict.fromkeys("robust" if j in self.robust else scales[j] for j in numbers))

    def _set_scales(self, measured: Statistics | None) -> None:
        self.statistics, scaling, flags = measured, self._scaling, np.ones(len(self.flagged))
        origin, scale = np.zeros(len(scaling)), self._units
        if measured:
            low, high, mean, deviation = measured
            is_scaled, by_range = scaling != "none", scaling == "minmax"
            origin = np.where(is_scaled, np.where(by_range, low, mean), origin)
            scale = np.where(is_scaled, np.where(by_range, high - low, deviation), scale)
            for j, (median, size) in self.robust.items():
                if size:
                    origin[j], scale[j] = median, size
            scale[is_scaled & (low == high)] = np.inf
        self.origin = np.concatenate([origin, 0 * flags])
        with np.errstate(over="ignore", divide="ignore"):
            self.weights = np.minimum(self._factors / np.concatenate([scale, flags]), 1e300)

    def extended(self, count: int, more: np.ndarray, workers: Workers) -> Scaler | None:
        """The scaler of these `count` examples and some more. None if it may need medians, which need them all."""
        if self.imputes or self.robust or len(more) > MOST_GROWTH * count:
            return None
        other = copy.copy(self)
        if self.statistics:
            parts = np.array([self.statistics, statistics(more, workers)]).transpose(1, 0, 2)
            sizes, origin = np.array([[count], [len(more)]]), self.statistics.mean
            other._set_scales(_merged(parts[0], parts[1], parts[2] - origin, parts[3] * np.sqrt(sizes), sizes, origin))
        return None if other.statistics and (other.statistics.deviation > self._ordinary).any() else other

    def stretch_from(self, other: Scaler) -> float:
        """The most by which two distances can compare differently under this scaler and the other."""
        if ((self.weights > 0) != (active := other.weights > 0)).any():
            return np.inf
        ratios = self.weights[active] / other.weights[active]
        return float(ratios.max() / ratios.min()) if len(ratios) else 1.0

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
