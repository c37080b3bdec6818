"""The learned distance as a metric that an index can search."""

import numpy as np

from knnsql.learned.distance import LearnedDistance
from knnsql.neighbors.encoding import Encoding
from knnsql.neighbors.metrics import Distance, Metric
from knnsql.parallel import Workers


class Learned(Metric):
    """Euclidean in the coordinates that fit learned. Until it has, there are only `inputs`."""

    takes_categories = flags_gaps = True
    scales = False

    def __init__(self, distance: Distance, matrix: np.ndarray, workers: Workers) -> None:
        super().__init__(distance, matrix, workers)
        if distance.learned:
            self.learned = LearnedDistance.from_json(distance.learned)
            self._transform = self.learned.bind(distance.encoding.categories()[: distance.width])

    def _only_weights_follow(self, encoding: Encoding) -> bool:
        """A category that is new to the table may be one that was learned, and so move a query."""
        count = len(self.distance.features)
        pairs = zip(encoding.vocabularies[:count], self.distance.encoding.vocabularies[:count], strict=True)
        return all(len(new.codes) == len(old.codes) for new, old in pairs)

    def inputs(self, matrix: np.ndarray) -> np.ndarray:
        """Raw rows as they are learned from. A gap stays NaN, as does all of a feature that is switched off."""
        scaler, width = self.scaler, self.distance.width
        filled = np.where(np.isfinite(matrix), matrix, scaler.medians).astype(np.float64, copy=False)
        filled[:, scaler.flagged] = np.where(np.isfinite(matrix), matrix, np.nan)[:, scaler.flagged]
        filled[:, scaler.weights[:width] == 0] = np.nan
        return filled

    def points(self, matrix: np.ndarray) -> np.ndarray:
        chunks = [matrix[start : start + 4096] for start in range(0, len(matrix) or 1, 4096)]
        return np.concatenate([self._transform(self.inputs(chunk)) for chunk in chunks])

    def parts(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        """A score is made from many columns. Its term goes to those that differ, by their weight in the distance."""
        terms, x, a = (self.points(x) - self.points(a)).T ** 2, self.inputs(x).T, self.inputs(a).T
        sources = self.learned.sources()
        own, shared = np.zeros(x.shape), np.zeros(x.shape[1])
        for term, columns in zip(terms, sources, strict=True):
            (own[columns[0]] if len(columns) == 1 else shared)[:] += term
        claims = ((x != a) & ~(np.isnan(x) & np.isnan(a))) * (self.learned.shares[:, None] + 1e-12)
        own += shared * claims / np.maximum(claims.sum(axis=0), 1e-300)
        by_feature = np.add.reduceat(own, [at.start for at in self.distance.slices])
        return by_feature / np.maximum(by_feature.sum(axis=0), 1e-300)
