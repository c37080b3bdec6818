"""The rows to learn from, in an order that depends only on their content, and the targets that the scores fit."""

from typing import NamedTuple

import numpy as np

from knnsql.neighbors.encoding import Categories, content_order

# Learning takes at most this many rows, and fewer of a wide table, so its time stops growing. Every row still votes.
MOST_ROWS, MOST_CELLS, ROWS_AT_ANY_WIDTH = 50_000, 3_000_000, 2_000
# Each output adds two coordinates and a value to every leaf, so more classes than this share outputs.
MOST_OUTPUTS = 10
# Numbers are clipped here, so that their differences stay finite.
LARGEST = 1e300


class Sample(NamedTuple):
    matrix: np.ndarray  # (n, d); a category's codes follow the order of its texts
    categories: Categories
    labels: np.ndarray  # what the vote averages: class codes, or values of variance 1
    row_weights: np.ndarray  # of mean 1
    targets: np.ndarray  # (r, n): what the scores fit, one row for each output
    link: str  # 'logit', 'log' or 'identity'
    times: np.ndarray | None = None  # if the model has a time order

    def take(self, rows: np.ndarray) -> Sample:
        return self._replace(
            matrix=np.asfortranarray(self.matrix[rows]),
            labels=self.labels[rows],
            row_weights=self.row_weights[rows],
            targets=self.targets.take(rows, axis=1),
            times=None if self.times is None else self.times[rows],
        )

    def mean(self, scores: np.ndarray) -> np.ndarray:
        """The inverse link. Scores are clipped, so that a wild one gives a finite loss."""
        if self.link == "identity":
            return scores
        grown = np.exp(np.clip(scores, -30, 30 if self.link == "logit" else np.log(self.targets.max() + 1) + 1))
        return grown / (1 + grown) if self.link == "logit" else grown

    def derivatives(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihood's (r, n) gradient, w (y - mean), and its (n,) curvature, w Var(y)."""
        mean = self.mean(scores)
        variance = 1.0 if self.link == "identity" else mean[0] * (1 - mean[0]) if self.link == "logit" else mean[0]
        return self.row_weights * (self.targets - mean), self.row_weights * np.maximum(variance, 1e-4)


def draw(
    matrix: np.ndarray,
    categories: Categories,
    outcome: np.ndarray,
    classes: int,
    weights: np.ndarray,
    times: np.ndarray | None = None,
) -> Sample:
    """Sort the rows of positive weight by a hash of their content, then draw a seeded random sample."""
    order = content_order(matrix, categories, outcome, weights, *(() if times is None else [times]))
    order = order[weights[order] > 0]
    size = min(len(order), MOST_ROWS, max(MOST_CELLS // matrix.shape[1], ROWS_AT_ANY_WIDTH))
    rows = order[np.random.default_rng(0).choice(len(order), size, replace=False)]

    matrix, sorted_texts = np.asfortranarray(matrix[rows].clip(-LARGEST, LARGEST) + 0.0), list(categories)
    for j, texts in enumerate(categories):
        if texts is not None:
            codes = matrix[:, j].astype(np.intp)
            used = sorted(np.unique(codes[codes >= 0]).tolist(), key=lambda code: ascii(texts[code]))
            recoded = np.full(len(texts) + 1, -1)
            recoded[used] = np.arange(len(used))
            matrix[:, j], sorted_texts[j] = recoded[codes], [texts[code] for code in used]
    weights = weights[rows] / weights.max()
    labels, targets, link = _class_targets(matrix, outcome[rows]) if classes else _value_targets(outcome[rows])
    weights = np.maximum(weights / weights.mean(), 1e-12)
    return Sample(matrix, sorted_texts, labels, weights, targets, link, None if times is None else times[rows])


def _value_targets(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, str]:
    """A skewed label that is never negative, such as a price or a count, gets the log link of Poisson regression."""
    values = values / (np.abs(values).max() or 1.0)
    labels = (values - values.mean()) / (values.std() or 1.0)
    if values.min() >= 0 and np.mean(labels**3) > 1:
        return labels, values[None] / values.mean(), "log"
    return labels, labels[None], "identity"


def _class_targets(matrix: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, str]:
    """Each class's indicator or, with many classes, the combinations of them that the columns separate best."""
    present, labels = np.unique(codes, return_inverse=True)
    if len(present) <= 2:
        return labels, labels[None].astype(float), "logit"
    if len(present) <= MOST_OUTPUTS:
        return labels, np.eye(len(present))[:, labels], "identity"
    # Random features of the class centroids give near classes near targets, however few the columns are.
    rng, counts = np.random.default_rng(0), np.bincount(labels)
    ranks = (np.searchsorted(np.sort(column), column) / len(column) for column in matrix.T)
    centroids = np.array([np.bincount(labels, rank - rank.mean()) / counts for rank in ranks]).T
    angles = centroids @ rng.normal(size=(matrix.shape[1], 64)) / (np.sqrt(centroids.var(axis=0).sum()) or 1.0)
    features = np.c_[np.cos(angles), np.sin(angles)]
    features -= counts @ features / len(labels)
    directions = np.linalg.svd(features * np.sqrt(counts)[:, None], full_matrices=False)[2][:MOST_OUTPUTS]
    targets = (directions @ features.T)[:, labels]
    return labels, targets / (np.sqrt(targets.var(axis=1).sum()) + 1e-9), "identity"
