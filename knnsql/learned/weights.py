"""The coordinates' weights and k, chosen by the squared error of the vote on held-out rows.

    d² = Σ exp(t_j) (q_j − x_j)²        vote = Σ w exp(-d) y / Σ w exp(-d), over the k nearest

As in neighbourhood components analysis, t follows the gradient with the neighbours fixed, and then they are searched
for again. The examples' coordinates come from a model that saw their labels and the queries' from one that did not,
as in prediction, so a score that has memorised its rows earns no weight by that.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnsql.learned.sample import Sample
from knnsql.parallel import Workers
from knnsql.search.index import Index
from knnsql.search.neighbors import Queries
from knnsql.search.space import space_of

# The choices of k. The weights exp(-d) already favour the nearest, so a smaller k gains nothing. Noisy labels need a
# large one: an average of k labels adds 1/k to the loss.
KS = (12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# A smaller k predicts faster, and is taken if its loss is within this share of the best.
K_TOLERANCE = 0.002
# The neighbours for each query while the weights are learned. Time and memory grow in proportion.
NEIGHBORS = 64
# Searches, and gradient steps after each. The second round already gains little.
ROUNDS, STEPS = 2, 10
# The precision of the Gaussian prior on the change of each t, which keeps small tables from overfitting.
PRIOR = 3.0
# The weakest coordinates are dropped, up to this share of d², because fewer dimensions are searched faster.
NEGLIGIBLE = 0.05
# A start is preferred to the default only if its loss is lower by this many standard errors.
STANDARD_ERRORS = 2.0
# A loss that comes from fewer queries than this is mostly luck.
FEW_ERRORS = 20


class Fold(NamedTuple):
    examples: Sample
    queries: Sample
    points: np.ndarray  # the examples' candidate coordinates
    query_points: np.ndarray


class HeldOutVote:
    """The nearest examples of every fold's queries under the given weights, and the loss of their vote."""

    def __init__(self, folds: list[Fold], weights: np.ndarray, k: int, workers: Workers) -> None:
        self.folds, self.weights = folds, weights
        self.found, distances = zip(*workers.map(lambda f: _nearest(f, weights, k, workers), folds), strict=True)
        self.distances = np.vstack(distances)
        pairs = list(zip(folds, self.found, strict=True))
        self.labels = np.vstack([fold.examples.labels[found] for fold, found in pairs])
        self.vote_weights = np.vstack([fold.examples.row_weights[found] for fold, found in pairs]).astype(np.float32)
        self.truth = np.concatenate([fold.queries.labels for fold in folds])
        self.query_weights = np.concatenate([fold.queries.row_weights for fold in folds])
        self.multiclass = self.labels.dtype.kind == "i" and max(self.labels.max(), self.truth.max()) > 1
        if self.multiclass:
            # Number the (query, class) pairs that occur, so that the work does not grow with the number of classes.
            keys = np.c_[self.truth, self.labels]
            keys += (keys.max() + 1) * np.arange(len(keys))[:, None]
            slots = np.unique(keys.ravel(), return_inverse=True)[1].reshape(keys.shape)
            self.truth, self.labels = slots[:, 0], slots[:, 1:]
            self.first_slots, self.slots = slots.min(axis=1), slots.max() + 1
        else:
            self.labels, self.truth = self.labels.astype(np.float32), self.truth.astype(np.float32)

    def vote(self, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each query's weighted loss, and its derivative by each distance. Fewer columns stand for a smaller k."""
        labels = self.labels[:, : distances.shape[1]]
        # The floor keeps float32 clear of subnormal numbers, which are slow.
        shares = np.exp(np.maximum(distances.min(axis=1, keepdims=True) - distances, -40))
        shares *= self.vote_weights[:, : distances.shape[1]]
        shares /= shares.sum(axis=1, keepdims=True)
        if self.multiclass:
            errors = np.bincount(labels.ravel(), shares.ravel(), self.slots)
            errors[self.truth] -= 1
            losses, by_share = np.add.reduceat(errors**2, self.first_slots), errors.astype(np.float32)[labels]
        else:
            errors = np.vecdot(shares, labels) - self.truth
            losses, by_share = errors**2, errors[:, None] * labels
        slope = shares * (np.vecdot(shares, by_share)[:, None] - by_share)
        return losses * self.query_weights, slope * (2 * self.query_weights[:, None]).astype(np.float32)

    def losses(self, scale: float = 1.0, k: int | None = None) -> np.ndarray:
        """Each query's loss, never 0, with the weights times `scale`. That leaves the neighbours as they are."""
        return self.vote(scale * self.distances[:, :k])[0] + 1e-12

    def squares(self, kept: np.ndarray, shared: int) -> np.ndarray:
        """(pairs, groups) weighted squared differences. The first `shared` of the kept coordinates form one group."""
        blocks, step = [], 32  # queries whose differences fit the cache
        for fold, found in zip(self.folds, self.found, strict=True):
            points, queries = (_weighted(p, self.weights).astype(np.float32) for p in (fold.points, fold.query_points))
            for start in range(0, len(found), step):
                differences = points.take(found[start : start + step], axis=0)
                differences -= queries[start : start + step, None]
                squares = np.square(differences, out=differences).reshape(-1, len(kept))
                blocks.append(np.c_[squares[:, :shared].sum(axis=1), squares[:, shared:]] if shared else squares)
        return np.vstack(blocks)


class Attempt(NamedTuple):
    """Weights at their best overall scale."""

    weights: np.ndarray
    losses: np.ndarray  # of each held-out row
    vote: HeldOutVote  # under the weights before scaling

    def loss(self) -> float:
        return float(self.losses.mean())


def fit_weights(
    folds: list[Fold],
    starts: list[np.ndarray],
    shared: int,
    k: int | None,
    workers: Workers,
    progress: Callable[[float], None],
) -> tuple[np.ndarray, int]:
    """Descend from one of the starts, then choose k unless it is given.

    The first start is the scaled columns alone. The first `shared` coordinates keep their proportions.
    """
    examples = min(len(fold.points) for fold in folds)
    neighbors = min(k or NEIGHBORS, KS[-1], examples)

    def attempt(weights: np.ndarray) -> Attempt:
        return _rescale(HeldOutVote(folds, weights, neighbors, workers))

    start = best = latest = _choose_start([attempt(weights) for weights in starts])
    for done in range(ROUNDS):
        progress((done + 1) / (ROUNDS + 2))
        latest = attempt(_descend(latest, start.weights, shared, workers))
        best = min(best, latest, key=Attempt.loss)
    if k is not None:
        return best.weights, k
    progress((ROUNDS + 1) / (ROUNDS + 2))
    ks = [choice for choice in KS if choice <= examples] or [examples]
    vote = HeldOutVote(folds, best.weights, ks[-1], workers)
    # More neighbours than the weights were learned with may want another scale.
    scale = min((1.0, 0.7, 1.4, 2.0), key=lambda s: min(vote.losses(s, choice).mean() for choice in ks[::-2]))
    losses = np.array([vote.losses(scale, choice).mean() for choice in ks])
    return scale * best.weights, ks[np.argmax(losses <= losses.min() * (1 + K_TOLERANCE))]


def _weighted(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    kept = np.flatnonzero(weights)
    return np.multiply(points[:, kept], weights[kept], order="C")


def _nearest(fold: Fold, weights: np.ndarray, k: int, workers: Workers) -> tuple[np.ndarray, np.ndarray]:
    """The (queries, k) nearest examples, and their distances."""
    points, queries = _weighted(fold.points, weights), _weighted(fold.query_points, weights)
    # A little noise breaks up duplicates, whose whole tie group would be returned.
    points[:, -1] += np.random.default_rng(0).uniform(-1e-3, 1e-3, len(points))
    found, distances = np.empty((len(queries), k), np.intp), np.empty((len(queries), k), np.float32)
    for rows, block in Index(space_of(points)).search(Queries(queries, k), workers):
        first = block.offsets[:-1, None] + np.arange(k)
        found[rows], distances[rows] = block.point[first], block.distance[first]
    return found, distances


def _effective_size(losses: np.ndarray) -> float:
    """The number of queries behind a loss, (Σ loss)² / Σ loss². A few errors may make up all of it."""
    return float(losses.sum() ** 2 / (losses @ losses))


def _rescale(vote: HeldOutVote) -> Attempt:
    """Double or halve the weights while the loss falls by more than half of what one typical error adds."""
    scale, best = 1.0, vote.losses()
    margin = 1 - 0.5 / _effective_size(best)
    for factor in (2.0, 0.5):
        while 1 / 64 < scale < 64 and (losses := vote.losses(scale * factor)).mean() < best.mean() * margin:
            best, scale = losses, scale * factor
    return Attempt(vote.weights * scale, best, vote)


def _choose_start(attempts: list[Attempt]) -> Attempt:
    """The best start that uses scores, unless the scaled columns alone are clearly better.

    Where those already separate several classes but for a few rows, the scores must be clearly better instead.
    """
    plain = attempts[0]
    scored = min(attempts[1:], key=Attempt.loss, default=plain)
    separable = plain.vote.multiclass and _effective_size(plain.losses) < FEW_ERRORS
    default, other = (plain, scored) if separable else (scored, plain)
    gains = default.losses - other.losses
    return other if gains.mean() > STANDARD_ERRORS * gains.std() / np.sqrt(len(gains)) else default


def _descend(attempt: Attempt, start: np.ndarray, shared: int, workers: Workers) -> np.ndarray:
    """Rprop on the loss, as a log-likelihood of its effective size, plus a Gaussian prior on t about the start."""
    vote, kept = attempt.vote, np.flatnonzero(attempt.weights)
    shared = int(np.sum(kept < shared))
    group = np.maximum(np.arange(len(kept)) - max(shared - 1, 0), 0)
    firsts = kept[np.unique(group, return_index=True)[1]]
    squares = vote.squares(kept, shared)
    t, origin = (2 * np.log(weights[firsts] / vote.weights[firsts]) for weights in (attempt.weights, start))
    steps, previous = np.full(len(t), 0.5), np.zeros(len(t))
    losses = vote.losses()
    precision = _effective_size(losses) / losses.sum()
    for _ in range(STEPS):
        workers.check()
        distances = np.sqrt(squares @ np.exp(t).astype(np.float32) + 1e-8).reshape(vote.distances.shape)
        slope = vote.vote(distances)[1]
        gradient = (slope / distances).ravel() @ squares * np.exp(t) * precision + PRIOR * (t - origin)
        # Rprop's usual factors: a step grows while the gradient keeps its sign, and is halved when that flips.
        agreement = gradient * previous
        steps = np.minimum(steps * np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1.0), 1.0)
        previous = np.where(agreement < 0, 0, gradient)
        t -= steps * np.sign(previous)
    # A coordinate that dominates has small differences between neighbours too, so its variance must also be negligible.
    variances = np.bincount(group, _weighted(vote.folds[0].points, vote.weights).var(axis=0))
    dropped = _negligible(squares.mean(axis=0) * np.exp(t)) & _negligible(variances * np.exp(t))
    weights = np.zeros(len(start))
    weights[kept] = vote.weights[kept] * (np.exp(t / 2) * ~dropped)[group]
    return weights


def _negligible(parts: np.ndarray) -> np.ndarray:
    """Marks the smallest parts, which together are a negligible share of the sum."""
    order, small = np.argsort(parts, kind="stable"), np.empty(len(parts), bool)
    small[order] = np.cumsum(parts[order]) < NEGLIGIBLE * parts.sum()
    return small
