"""The steps of learning: scores on each fold, the number of trees, the weights and k, then scores on all the rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.evaluation.learning import additive, boosting
from knnsql.evaluation.learning.sample import Sample, draw
from knnsql.evaluation.learning.weights import Fold, fit_weights
from knnsql.neighbors.learned import DEPTH, EFFECT, OWN, QUANTILE, SCALED, Categories, LearnedDistance, read_curves
from knnsql.parallel import Workers

# A fifth of the rows is held out at a time, until about this many have been.
FOLDS, HELD_OUT = 5, 4_000
# With fewer rows, held-out loss says too little, and the distance is that of the scaled columns.
FEWEST_ROWS = 15
MOST_TREES, MOST_LEAVES, TREES_AT_ONCE, LEAST_GAIN = 300, 40_000, 20, 0.004
SHARE = 0.2
CARRIED = 0.5


class Learned(NamedTuple):
    distance: LearnedDistance
    k: int


class Scores:
    """The additive model of some rows, and the trees that follow it."""

    def __init__(self, sample: Sample, workers: Workers) -> None:
        self.sample, self.workers = sample, workers
        self.curves, self.intercept = additive.fit_additive(sample, workers)
        self.own, self.bins, self.additive = self.read(sample)
        self.booster = boosting.Booster(sample, self.bins, self.base(self.additive))

    def base(self, effects: np.ndarray) -> np.ndarray:
        return self.intercept[:, None] + CARRIED * effects

    def read(self, rows: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        lookups = [curve.lookup(texts) for curve, texts in zip(self.curves, rows.categories, strict=True)]
        return read_curves(self.curves, lookups, rows.matrix, np.ones(OWN * len(lookups), bool))

    def grow(self, count: int) -> None:
        while len(self.booster.leaves) < count:
            self.workers.check()
            self.booster.grow()

    def warp(self) -> np.ndarray:
        """The predicted mean as a function of the score or, where the two are the same, the score's quantile."""
        knots = np.unique(np.quantile(self.booster.scores[0], np.linspace(0, 1, 33)).round(7))
        return np.array([knots, np.linspace(0, 1, len(knots)) if self.sample.link == "identity" else self.sample.mean(knots)])

    def candidates(self, own: np.ndarray, bins: np.ndarray, scores: np.ndarray, trees: int) -> np.ndarray:
        boosted = self.base(scores) + self.booster.trees(0, trees).predict(bins)
        return np.vstack([own, scores, boosted, np.interp(boosted[0], *self.warp())]).T


def learn(
    matrix: np.ndarray,
    categories: Categories,
    outcome: np.ndarray,
    classes: int,
    workers: Workers,
    row_weights: np.ndarray | None = None,
    k: int | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Learned:
    """A distance, and k unless it is given, for a vote weighted by exp(-d).

    `outcome` holds class codes, or values if `classes` is 0. The order of the rows and of the categories' codes
    does not matter. `progress` is told the share of the work that is done.
    """
    row_weights = np.ones(len(matrix)) if row_weights is None else row_weights
    if not matrix.size or not row_weights.any():
        raise Error("There is nothing to learn a distance from. Give it a feature, and an example of weight above 0.")
    sample = draw(matrix, categories, outcome, classes, row_weights)
    n, d = sample.matrix.shape
    if n < FEWEST_ROWS or not np.ptp(sample.labels):
        trees, weights, k = 0, None, k or max(min(3, n - 1), 1)
    else:
        folds, trees = _folds(sample, workers, lambda share: progress(0.4 * share))
        shared = OWN * d if d > additive.WIDE else 0
        starts = _starts(folds[0].points, sample)
        weights, k = fit_weights(folds, starts, shared, k, workers, lambda share: progress(0.4 + 0.4 * share))
    progress(0.8)
    final = Scores(sample, workers)
    if weights is not None and not weights[OWN * d + len(sample.targets) :].any():
        trees = 0
    final.grow(trees)
    points = final.candidates(final.own, final.bins, final.additive, trees)
    weights = _starts(points, sample)[0] if weights is None else weights
    shares = _shares(final, (points * weights).var(axis=0))
    progress(1.0)
    grown = final.booster.trees(0, trees)
    return Learned(LearnedDistance(final.curves, sample.link, final.intercept, CARRIED, grown, final.warp(), weights, shares), k)


def _folds(sample: Sample, workers: Workers, progress: Callable[[float], None]) -> tuple[list[Fold], int]:
    """Each fold's coordinates, and the number of trees after which the held-out squared error stops falling."""
    rows = np.arange(len(sample.labels))
    parts = [part[:HELD_OUT] for part in np.array_split(rows, FOLDS)]
    parts = parts[: max(round(HELD_OUT / len(parts[0])), 1)]
    models = workers.map(lambda part: Scores(sample.take(np.delete(rows, part)), workers), parts)
    queries = [sample.take(part) for part in parts]
    read = [model.read(held) for model, held in zip(models, queries, strict=True)]
    scores = [model.base(effects) for model, (_, _, effects) in zip(models, read, strict=True)]

    def loss(i: int) -> float:
        models[i].grow(count)
        scores[i] += models[i].booster.trees(max(count - TREES_AT_ONCE, 0), count).predict(read[i][1])
        return np.sum(queries[i].weights * (queries[i].targets - sample.mean(scores[i])) ** 2)

    best, trees, most = np.inf, 0, min(MOST_TREES, MOST_LEAVES // len(sample.targets) >> DEPTH)
    for count in range(0, most + 1, TREES_AT_ONCE):
        progress(count / most)
        if (total := sum(workers.map(loss, range(len(parts))))) < best * (1 - LEAST_GAIN):
            best, trees = total, count
        elif count >= trees + 2 * TREES_AT_ONCE:
            break
    from knnsql.evaluation.learning import weights
    if weights.DEBUG: print("    trees", trees, "score loss", best / sum(map(len, parts)) / sample.targets.var() * sample.labels.var())
    return [
        Fold(m.sample, held, m.candidates(m.own, m.bins, m.additive, trees), m.candidates(*columns, trees))
        for m, held, columns in zip(models, queries, read, strict=True)
    ], trees


def _starts(points: np.ndarray, sample: Sample) -> list[np.ndarray]:
    """Weights to begin with: the scaled columns alone, then the scores in various mixtures with the columns."""
    d, r = sample.matrix.shape[1], len(sample.targets)
    variances = points.var(axis=0)

    def block(places: slice, squares: np.ndarray | float = 1.0) -> np.ndarray:
        """Squared weights for some coordinates, in the given proportions, that give them a total variance of 1."""
        weights = np.zeros(len(variances))
        weights[places] = squares * (variances[places] > 1e-12)
        return weights / (weights @ variances or 1.0)

    quantiles, scaled, effects = (slice(row, OWN * d, OWN) for row in (QUANTILE, SCALED, EFFECT))
    plain, boosted = block(scaled), block(slice(OWN * d + r, -1))
    if not plain.any():
        plain[SCALED] = 1.0
    if d > additive.WIDE:
        squares = [plain, plain + boosted, 0.1 * plain + boosted, boosted + plain * (not boosted.any())]
    elif r > 1:
        squares = [plain, plain + 0.3 * boosted, 0.1 * (plain + block(effects)) + boosted]
    else:
        numbers = np.array([texts is None for texts in sample.categories])
        sizes = np.sqrt(variances[effects])
        columns = block(effects) + block(quantiles, numbers * (sizes + 0.1 * sizes.max()))
        summed, warped = block(slice(OWN * d, OWN * d + 1)), block(slice(-1, None))
        squares = [plain, boosted + warped + 0.1 * summed + SHARE * columns, 0.3 * (summed + SHARE * columns)]
    return [8 * np.sqrt(weights) for weights in squares if weights.any()]


def _shares(model: Scores, variances: np.ndarray) -> np.ndarray:
    """Each column's share of the coordinates' variance. The scores' is divided by effects and by the trees' gains."""
    d, booster = len(model.curves), model.booster
    in_scores = model.own[EFFECT::OWN].var(axis=1)
    if booster.gains:
        gains = np.bincount(np.array(booster.splits)[:, 0].ravel(), np.ravel(booster.gains).clip(0), d)
        in_scores += gains / (gains.sum() or 1.0) * (booster.scores - model.base(model.additive)).var(axis=1).sum()
    shares = variances[: OWN * d].reshape(d, OWN).sum(axis=1)
    shares += variances[OWN * d :].sum() * in_scores / (in_scores.sum() or 1.0)
    return shares / shares.sum() if shares.any() else np.full(d, 1 / d)
