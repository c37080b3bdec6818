"""A workload as the arrays that a peer starts from, and its answers by a plain scan."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray  # class codes, or values
    q: np.ndarray
    k: int
    power: float
    regress: bool  # with weights of 1/d²
    cosine: bool
    z_scored: int  # how many of the first columns are scaled

    def scaled(self):
        """The examples and queries at knnsql's distances."""
        x, q = self.x, self.q
        if self.cosine:
            return (rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] for rows in (x, q))
        if not self.z_scored:
            return x, q
        mean = np.einsum("ij->j", x) / len(x)
        x, q = x - mean, q - mean
        factor = np.einsum("ij,ij->j", x, x) / len(x)
        factor = np.where(np.arange(len(factor)) < self.z_scored, factor**-0.5, 1)
        x *= factor
        q *= factor
        return x, q

    def exact(self, rows):
        """The answers to these queries, from every distance in float64, with tied examples sharing the last places."""
        x, q = self._replace(x=self.x.astype(float), q=self.q[rows].astype(float)).scaled()
        return np.array([self._vote(cdist(query[None], x, "minkowski", p=self.power)[0]) for query in q])

    def _vote(self, distances):
        last = np.partition(distances, self.k - 1)[self.k - 1]
        voters = np.flatnonzero(distances <= last * (1 + 1e-9))
        distances, y = distances[voters], self.y[voters]
        tied = distances >= last * (1 - 1e-9)
        shares = np.where(tied, (self.k - np.sum(~tied)) / np.sum(tied), 1.0)
        if self.regress:
            return np.average(y, weights=shares / distances**2 if distances.all() else distances == 0)
        totals = np.bincount(y, shares)
        # A drawn vote goes to the class with the nearest voter, and then to the first.
        leading = totals[y] * (1 + 1e-9) >= totals.max()
        return y[leading & (distances <= distances[leading].min() * (1 + 1e-9))].min()
