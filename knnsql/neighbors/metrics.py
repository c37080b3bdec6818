"""Each metric turns raw rows into points, in a space that `search` can search."""

import copy
from typing import Any, NamedTuple

import numpy as np

from knnsql.errors import Error, listed
from knnsql.neighbors.coordinates import latitude_among
from knnsql.neighbors.encoding import Encoding, row_chunks
from knnsql.neighbors.features import Feature
from knnsql.neighbors.scaling import Scaler, statistics
from knnsql.options import Options
from knnsql.parallel import Workers
from knnsql.search.neighbors import TIE
from knnsql.search.space import FAR, MetricFunction, Space, inverse_norms, space_of
lazy from knnsql.search.inverted import SparseDistance

EARTH_RADIUS = 6371.0


class Distance(NamedTuple):
    """All that says how rows are compared. The encoding's first columns are the features."""

    features: tuple[Feature, ...]
    options: Options
    encoding: Encoding
    function: MetricFunction | None = None  # of a registered metric
    learned: Any = None  # what a learned metric stored

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def slices(self) -> list[slice]:
        """Each feature's columns in a matrix."""
        return self.encoding.slices[: len(self.features)]

    @property
    def width(self) -> int:
        """How many columns of a matrix are features."""
        return sum(feature.width for feature in self.features)


class Metric:
    """A distance fitted to some examples. Unless a subclass says otherwise, it is Euclidean between its points."""

    takes_categories = False
    scales = True  # whether `scale` and `significance` apply
    flags_gaps = False  # whether missing := 'auto' keeps the rows with gaps
    may_be_undefined = False
    is_searched_as_reported = True
    power = 2.0
    unrelated = np.inf  # the distance of any two rows that share no term, where nothing but terms is compared

    def __init__(self, distance: Distance, matrix: np.ndarray, workers: Workers) -> None:
        self.distance, significance = distance, distance.options.significance
        significance = significance if isinstance(significance, dict) else {}
        self.scaler = Scaler(distance.features, significance, self.power, matrix, workers)

    def extended(self, encoding: Encoding, count: int, more: np.ndarray, workers: Workers) -> Metric | None:
        """This metric of `count` examples, fitted to some more. None unless at most its features' weights change."""
        scaler = self.scaler.extended(count, more, workers) if self._only_weights_follow(encoding) else None
        if scaler is None:
            return None
        other = copy.copy(self)
        other.scaler, other.distance = scaler, self.distance._replace(encoding=encoding)
        return other

    def _only_weights_follow(self, encoding: Encoding) -> bool:
        return self.scaler.statistics is None and self.distance.function is None

    @property
    def measure(self) -> MetricFunction | SparseDistance | None:
        """What measures the points, where their space alone cannot."""
        return self.distance.function

    @property
    def related_radius(self) -> float:
        """A radius that leaves out only the unrelated rows, with room for the ties that a search adds."""
        return self.unrelated * (1 - 8 * TIE)

    def points(self, matrix: np.ndarray) -> np.ndarray:
        return self.scaler.transform(matrix).astype(np.float64, copy=False)

    def undefined(self, points: np.ndarray) -> np.ndarray | None:
        """Which points have no distance to anything, or None if all have."""
        return None

    def queries(self, points: np.ndarray) -> np.ndarray:
        return points

    def space(self, points: np.ndarray, workers: Workers, **more: Any) -> Space:
        return space_of(points, **more)

    def reported(self, distances: np.ndarray) -> np.ndarray:
        """Distances in the space as the user sees them."""
        return distances

    def searched(self, radius: float) -> float:
        """The inverse of `reported`."""
        return radius

    def differences(self, x: np.ndarray, a: np.ndarray) -> np.ndarray | None:
        """For pairs of rows, the size of the difference in each of the scaler's columns, if the metric has such."""
        return None

    def parts(self, x: np.ndarray, a: np.ndarray) -> np.ndarray | None:
        """Each feature's share of the sum inside each pair's distance, with a row for each feature."""
        if (differences := self.differences(x, a)) is None:
            return None
        widest = differences.max(axis=0)
        terms = (differences / np.where(widest > 0, widest, 1)) ** self.power
        if len(terms) > len(self.distance.features):
            feature_of = self.scaler.feature_of
            terms = np.array([terms[feature_of == j].sum(axis=0) for j in range(len(self.distance.features))])
        return terms / np.maximum(terms.sum(axis=0), 1)


def power_of(metric: str, p: float) -> float:
    """The Minkowski power behind a metric. Hamming is Manhattan on categories."""
    return {"manhattan": 1.0, "hamming": 1.0, "chebyshev": np.inf, "minkowski": p}.get(metric, 2.0)


class Minkowski(Metric):
    """(Σ s·δᵖ)^(1/p). Points stay in raw units and their differences are scaled, so a large offset loses nothing."""

    takes_categories = flags_gaps = True

    def __init__(self, distance: Distance, matrix: np.ndarray, workers: Workers) -> None:
        self.power = power_of(distance.options.metric, distance.options.p)
        super().__init__(distance, matrix, workers)

    def _only_weights_follow(self, encoding: Encoding) -> bool:
        return True

    def points(self, matrix: np.ndarray) -> np.ndarray:
        return _active(self.scaler.fill(matrix), self.scaler.weights)

    def space(self, points: np.ndarray, workers: Workers, **more: Any) -> Space:
        active = _active_columns(self.scaler.weights)
        return space_of(points, self.power, self.scaler.weights[active], self.scaler.categories[active], **more)

    def differences(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        scaler = self.scaler
        with np.errstate(over="ignore"):
            # NumPy works along long rows far faster than along short ones.
            differences = np.abs(np.subtract(scaler.fill(x), scaler.fill(a), dtype=np.float64).T, order="C")
            differences[scaler.categories] = differences[scaler.categories] > 0
            return np.minimum(differences * scaler.weights[:, None], FAR)


def _active_columns(weights: np.ndarray) -> np.ndarray:
    return np.flatnonzero(weights) if weights.any() else np.zeros(1, np.intp)


def _active(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Without the columns that count for nothing, so that points which differ only there are one."""
    return points if weights.all() else points.take(_active_columns(weights), axis=1) * weights.any()


class Cosine(Metric):
    """1 − cos of the scaled vectors. A zero vector is missing."""

    may_be_undefined = True

    def points(self, matrix: np.ndarray) -> np.ndarray:
        scaler = self.scaler
        points = _active(scaler.transform(matrix), scaler.weights)
        if scaler.imputes and (zero := self.undefined(points)) is not None:
            return np.where(zero[:, None], _active(scaler.transform(scaler.medians[None]), scaler.weights), points)
        return points

    def undefined(self, points: np.ndarray) -> np.ndarray | None:
        suspects = np.flatnonzero(np.abs(points[:, 0].astype(np.float64)) < 1e-290)
        zero = np.zeros(len(points), bool)
        zero[suspects] = inverse_norms(points[suspects]) == 0
        return zero if zero.any() else None

    def queries(self, points: np.ndarray) -> np.ndarray:
        return points * inverse_norms(points)[:, None]

    def space(self, points: np.ndarray, workers: Workers, **more: Any) -> Space:
        inverse = np.concatenate(workers.map(lambda rows: inverse_norms(points[rows]), row_chunks(points)))
        return space_of(points, inverse=inverse, **more)

    def differences(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        x, a = (self.queries(self.scaler.transform(rows)) for rows in (x, a))
        return np.abs((x - a).T, order="C")


class Haversine(Metric):
    """Kilometres on a sphere. Points are unit vectors, whose Euclidean distance is the chord of the arc."""

    scales = is_searched_as_reported = False

    def __init__(self, distance: Distance, matrix: np.ndarray, workers: Workers) -> None:
        super().__init__(distance, matrix, workers)
        names = distance.names
        plain = all(feature.kind == "number" and not feature.length for feature in distance.features)
        if not (plain and len(names) == 2):
            raise Error(
                f"The metric 'haversine' takes a latitude and a longitude in degrees, but the features are "
                f"{listed(names)}. Name just those two in features, with the latitude first."
            )
        self.latitude = names.index(latitude_among(*names) or names[0])
        self._degrees(matrix)

    def _degrees(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matrix = self.scaler.fill(matrix) * self.scaler.weights
        latitude, longitude = matrix[:, self.latitude], matrix[:, 1 - self.latitude]
        if len(matrix) and abs(worst := latitude[np.abs(latitude).argmax()]) > 90:
            raise Error(
                f"{self.distance.features[self.latitude].name!r} has the value {worst:g}, but a latitude is at most 90 "
                "in size. Check that the two columns are not exchanged, or choose metric := 'euclidean'."
            )
        if len(matrix) and abs(worst := longitude[np.abs(longitude).argmax()]) > 360:
            raise Error(
                f"{self.distance.features[1 - self.latitude].name!r} has the value {worst:g}, but a longitude is at "
                "most 360 in size. If that marks a gap, name it in missing_values, or else choose another metric."
            )
        return latitude, longitude

    def points(self, matrix: np.ndarray) -> np.ndarray:
        latitude, longitude = self._degrees(matrix)
        # One place gets one point: at a pole every longitude is the same, and 180 is -180.
        ring = np.where(np.abs(latitude) == 90, 0.0, np.cos(np.radians(latitude)))
        angle = np.radians(longitude - 360 * np.floor((longitude + 180) / 360))
        return np.column_stack([ring * np.cos(angle), ring * np.sin(angle), np.sin(np.radians(latitude))])

    def reported(self, distances: np.ndarray) -> np.ndarray:
        return 2 * EARTH_RADIUS * np.arcsin(np.minimum(distances / 2, 1))

    def searched(self, radius: float) -> float:
        return 2 * float(np.sin(radius / EARTH_RADIUS / 2)) if radius < np.pi * EARTH_RADIUS else np.inf


class Mahalanobis(Metric):
    """√(δᵀ C⁺ δ), where C⁺ is the pseudo-inverse of the examples' covariance. Points are whitened."""

    scales = False

    def __init__(self, distance: Distance, matrix: np.ndarray, workers: Workers) -> None:
        super().__init__(distance, matrix, workers)
        matrix = self.scaler.fill(matrix) * (self.scaler.weights > 0)
        _, _, self.mean, deviation = statistics(matrix, workers)
        # The rank is judged on the correlations, so that a feature's unit does not decide whether it counts.
        deviation = np.where(deviation > 0, deviation, 1.0)
        standard = (matrix - self.mean) / deviation
        values, vectors = np.linalg.eigh(standard.T @ standard / len(matrix))
        kept = values > values[-1] * len(values) * 1e-14
        self.whitening = vectors[:, kept] / np.sqrt(values[kept]) / deviation[:, None]
        # The pseudo-inverse ignores the part of a difference along which the examples do not vary.
        flat = np.linalg.qr(vectors[:, ~kept] / deviation[:, None]).Q
        self.whitening = self.whitening - flat @ (flat.T @ self.whitening) if kept.any() else np.zeros((len(kept), 1))

    def _only_weights_follow(self, encoding: Encoding) -> bool:
        return False

    def points(self, matrix: np.ndarray) -> np.ndarray:
        # Not a BLAS product, whose rounding depends on the batch: equal rows must get equal points.
        return np.clip(np.einsum("ij,jk->ik", self.scaler.fill(matrix) - self.mean, self.whitening), -1e150, 1e150)


METRIC_CLASSES: dict[str, type[Metric]] = {
    **dict.fromkeys(["euclidean", "manhattan", "chebyshev", "minkowski", "hamming"], Minkowski),
    "cosine": Cosine,
    "haversine": Haversine,
    "mahalanobis": Mahalanobis,
}
