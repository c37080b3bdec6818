"""The steps of learning: scores on each fold, the number of trees, the weights and k, then scores on all the rows."""

from collections.abc import Callable

import numpy as np

from knnsql.errors import Error
from knnsql.learned.additive import WIDE, fit_additive
from knnsql.learned.boosting import Booster
from knnsql.learned.distance import DEPTH, EFFECT, OWN, QUANTILE, SCALED, LearnedDistance, read_curves
from knnsql.learned.sample import Sample, draw
from knnsql.learned.weights import Fold, fit_weights
from knnsql.neighbors.encoding import Categories
from knnsql.parallel import Workers

# A fifth of the rows is held out at a time, until about this many have been: enough to choose some dozens of weights.
FOLDS, HELD_OUT = 5, 4_000
# With a time order, the rows are cut into this many runs of time, which are dealt out to the folds.
RUNS = 20
# With fewer rows, held-out loss says too little, and the distance is that of the scaled columns.
FEWEST_ROWS = 15
# These bound the time to predict and the size of the stored model, which has a leaf value for each output.
MOST_TREES, MOST_LEAVES = 300, 40_000
# Early stopping: trees are added in batches, until two in a row fail to cut the held-out loss by this share.
TREES_AT_ONCE, LEAST_GAIN = 20, 0.004
# The trees start from this share of the additive score. From all of it they cannot undo its errors where columns
# interact, and from none they must rebuild smooth curves out of steps.
ADDITIVE_SHARE = 0.5
# The root mean square spread of the starting coordinates: wide enough for exp(-d) to tell near from far.
START_SPREAD = 8.0
# Enough knots for the warped score to follow a logistic curve closely.
WARP_KNOTS = 33


class ScoreModel:
    """The additive model of some rows, and the trees that follow it."""

    def __init__(self, sample: Sample, workers: Workers) -> None:
        self.sample, self.workers = sample, workers
        self.curves, self.intercept = fit_additive(sample, workers)
        self.own, self.bins, self.additive = self.read(sample)
        self.booster = Booster(sample, self.bins, self.base(self.additive))

    def base(self, additive: np.ndarray) -> np.ndarray:
        """The scores that the trees start from."""
        return self.intercept[:, None] + ADDITIVE_SHARE * additive

    def read(self, rows: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' own coordinates, bins and additive scores."""
        lookups = [curve.lookup(texts) for curve, texts in zip(self.curves, rows.categories, strict=True)]
        return read_curves(self.curves, lookups, rows.matrix, np.ones(OWN * len(lookups), bool))

    def grow(self, trees: int) -> None:
        while len(self.booster.leaves) < trees:
            self.workers.check()
            self.booster.grow()

    def warp(self) -> np.ndarray:
        """The predicted mean as a function of the score or, where the two are the same, the score's quantile."""
        knots = np.unique(np.quantile(self.booster.scores[0], np.linspace(0, 1, WARP_KNOTS)).round(7))
        warped = np.linspace(0, 1, len(knots)) if self.sample.link == "identity" else self.sample.mean(knots)
        return np.array([knots, warped])

    def candidates(self, own: np.ndarray, bins: np.ndarray, additive: np.ndarray, trees: int) -> np.ndarray:
        """Every candidate coordinate, (n, m), in the order of LearnedDistance.weights."""
        boosted = self.base(additive) + self.booster.trees(0, trees).predict(bins)
        return np.vstack([own, additive, boosted, np.interp(boosted[0], *self.warp())]).T


def learn(
    matrix: np.ndarray,
    categories: Categories,
    outcome: np.ndarray,
    classes: int,
    workers: Workers,
    row_weights: np.ndarray | None = None,
    k: int | None = None,
    progress: Callable[[float], None] = lambda share: None,
    times: np.ndarray | None = None,
) -> tuple[LearnedDistance, int]:
    """A distance, and k unless it is given, for a vote weighted by exp(-d).

    `outcome` holds class codes, or values if `classes` is 0. The order of the rows and of the categories' codes
    does not matter; that of the class codes does. `progress` is told the share of the work that is done.
    """
    row_weights = np.ones(len(matrix)) if row_weights is None else row_weights
    if not matrix.size or not row_weights.any():
        raise Error("There is nothing to learn a distance from. Give it a feature, and an example of weight above 0.")
    sample = draw(matrix, categories, outcome, classes, row_weights, times)
    n, d = sample.matrix.shape
    if n < FEWEST_ROWS or not np.ptp(sample.labels):
        trees, weights, k = 0, None, k or max(min(3, n - 1), 1)
    else:
        folds, trees = _folds(sample, workers, lambda share: progress(0.4 * share))
        # A wide table's columns are too many to get a weight each.
        shared = OWN * d if d > WIDE else 0
        starts = _starts(folds[0].points, sample)
        weights, k = fit_weights(folds, starts, shared, k, workers, lambda share: progress(0.4 + 0.4 * share))
        if not weights[OWN * d + len(sample.targets) :].any():
            trees = 0
    progress(0.8)
    final = ScoreModel(sample, workers)
    final.grow(trees)
    points = final.candidates(final.own, final.bins, final.additive, trees)
    if weights is None:
        weights = _starts(points, sample)[0]
    distance = LearnedDistance(
        curves=final.curves,
        link=sample.link,
        intercept=final.intercept,
        additive_share=ADDITIVE_SHARE,
        trees=final.booster.trees(0, trees),
        warp=final.warp(),
        weights=weights,
        shares=_shares(final, (points * weights).var(axis=0)),
    )
    progress(1.0)
    return distance, k


def _runs_of_time(sample: Sample) -> list[np.ndarray]:
    """Folds of whole runs of time, the first with the latest run. Empty if there are too few times to fill them.

    A row is then predicted without the rows of its own moment, as a future one will be. Folds that see only the
    past chose worse in backtests, since they learn from fewer rows and are judged on the last seasons alone.
    """
    if sample.times is None:
        return []
    later = len(sample.times) - np.searchsorted(np.sort(sample.times), sample.times, "right")
    fold = np.unique(later * RUNS // len(later), return_inverse=True)[1] % FOLDS
    sizes = np.bincount(fold, minlength=FOLDS)
    is_even = sizes.all() and 2 * sizes.max() <= len(fold)
    return [np.flatnonzero(fold == one) for one in range(FOLDS)] if is_even else []


def _folds(sample: Sample, workers: Workers, progress: Callable[[float], None]) -> tuple[list[Fold], int]:
    """Each fold's coordinates, and the number of trees after which the held-out squared error stops falling."""
    rows = np.arange(len(sample.labels))
    parts = _runs_of_time(sample) or [part[:HELD_OUT] for part in np.array_split(rows, FOLDS)]
    parts = parts[: max(round(HELD_OUT / len(parts[0])), 1)]
    models = workers.map(lambda part: ScoreModel(sample.take(np.delete(rows, part)), workers), parts)
    queries = [sample.take(part[:HELD_OUT]) for part in parts]
    read = [model.read(held) for model, held in zip(models, queries, strict=True)]
    scores = [model.base(additive) for model, (_, _, additive) in zip(models, read, strict=True)]

    def loss(i: int) -> float:
        models[i].grow(count)
        scores[i] += models[i].booster.trees(max(count - TREES_AT_ONCE, 0), count).predict(read[i][1])
        return np.sum(queries[i].row_weights * (queries[i].targets - sample.mean(scores[i])) ** 2)

    best, trees, most = np.inf, 0, min(MOST_TREES, MOST_LEAVES // (len(sample.targets) * 2**DEPTH))
    for count in range(0, most + 1, TREES_AT_ONCE):
        progress(count / most)
        if (total := sum(workers.map(loss, range(len(parts))))) < best * (1 - LEAST_GAIN):
            best, trees = total, count
        elif count >= trees + 2 * TREES_AT_ONCE:
            break
    return [
        Fold(m.sample, held, m.candidates(m.own, m.bins, m.additive, trees), m.candidates(*columns, trees))
        for m, held, columns in zip(models, queries, read, strict=True)
    ], trees


def _starts(points: np.ndarray, sample: Sample) -> list[np.ndarray]:
    """Weights to begin with: the scaled columns alone, then the scores in various mixtures with the columns.

    The factors are shares of the variance. They need only be rough, since gradient descent refines them.
    """
    d, r = sample.matrix.shape[1], len(sample.targets)
    variances = points.var(axis=0)

    def block(places: slice, squares: np.ndarray | float = 1.0) -> np.ndarray:
        """Squared weights for some coordinates, in the given proportions, that give them a total variance of 1."""
        weights = np.zeros(len(variances))
        weights[places] = squares * (variances[places] > 1e-12)
        return weights / (weights @ variances or 1.0)

    quantiles, scaled, effects = (slice(row, OWN * d, OWN) for row in (QUANTILE, SCALED, EFFECT))
    plain, additive, boosted = block(scaled), block(slice(OWN * d, OWN * d + r)), block(slice(OWN * d + r, -1))
    if not plain.any():
        plain[SCALED] = 1.0  # every column is constant, but a distance needs a coordinate
    if d > WIDE:
        mixtures = [plain + 0.3 * (boosted + additive), 0.1 * plain + boosted + 0.3 * additive, 0.1 * plain + additive]
    elif r > 1:
        mixtures = [plain + 0.3 * (boosted + additive), 0.1 * (plain + block(effects)) + boosted + 0.3 * additive]
    else:
        numbers = np.array([texts is None for texts in sample.categories])
        sizes = np.sqrt(variances[effects])
        columns = block(effects) + block(quantiles, numbers * (sizes + 0.1 * sizes.max()))
        warped = block(slice(-1, None))
        mixtures = [boosted + warped + 0.1 * additive + 0.2 * columns, 0.3 * (additive + 0.2 * columns)]
    return [START_SPREAD * np.sqrt(squares) for squares in (plain, *mixtures) if squares.any()]


def _shares(model: ScoreModel, variances: np.ndarray) -> np.ndarray:
    """Each column's share of the coordinates' variance. The scores' is divided by effects and by the trees' gains."""
    d, booster = len(model.curves), model.booster
    by_trees = (booster.scores - model.base(model.additive)).var(axis=1).sum()
    in_scores = model.own[EFFECT::OWN].var(axis=1) + by_trees * booster.gains / (booster.gains.sum() or 1.0)
    shares = variances[: OWN * d].reshape(d, OWN).sum(axis=1)
    shares += variances[OWN * d :].sum() * in_scores / (in_scores.sum() or 1.0)
    return shares / shares.sum() if shares.any() else np.full(d, 1 / d)
