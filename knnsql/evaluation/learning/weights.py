"""The coordinates' weights and k, chosen by the squared error of the vote on held-out rows.

    d² = Σ exp(t_j) gap_j²        vote = Σ w exp(-d) y / Σ w exp(-d), over the k nearest

As in neighbourhood components analysis, t follows the gradient with the neighbours fixed, and then they are searched
for again. The examples' coordinates come from a model that saw their labels and the queries' from one that did not,
as in prediction, so a score that has memorised its rows earns no weight by that.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnsql.evaluation.learning.sample import Sample
from knnsql.parallel import Workers
from knnsql.search.index import Index
from knnsql.search.space import space_of

KS = (5, 8, 12, 16, 24, 32, 48, 64, 96, 128)
ROUNDS, STEPS, CANDIDATES = 2, 10, 64
PRIOR, IDLE, K_TOLERANCE = 3.0, 0.05, 0.002
DEBUG = False
MARGIN = 0.5


class Fold(NamedTuple):
    examples: Sample
    queries: Sample
    points: np.ndarray  # the examples' candidate coordinates
    query_points: np.ndarray


class Ballots:
    """The nearest examples of every fold's queries under the given weights, and the loss of their vote."""

    def __init__(self, folds: list[Fold], weights: np.ndarray, k: int, workers: Workers) -> None:
        self.folds, self.weights = folds, weights
        self.found, distances = zip(*workers.map(lambda f: _nearest(f, weights, k, workers), folds), strict=True)
        self.distances = np.vstack(distances)
        pairs = list(zip(folds, self.found, strict=True))
        self.labels = np.vstack([fold.examples.labels[found] for fold, found in pairs])
        self.factors = np.vstack([fold.examples.weights[found] for fold, found in pairs]).astype(np.float32)
        self.truth = np.concatenate([fold.queries.labels for fold in folds])
        self.counts = np.concatenate([fold.queries.weights for fold in folds])
        self.many = self.labels.dtype.kind == "i" and max(self.labels.max(), self.truth.max()) > 1
        if self.many:
            # Number each query's classes from 0, so that the work does not grow with the number of classes.
            keys = np.c_[self.truth, self.labels]
            slots = np.unique(keys + (keys.max() + 1) * np.arange(len(keys))[:, None], return_inverse=True)[1]
            self.truth, self.labels = slots[:, 0], slots[:, 1:]
            self.firsts, self.slots = slots.min(axis=1), slots.max() + 1
        else:
            self.labels, self.truth = self.labels.astype(np.float32), self.truth.astype(np.float32)

    def vote(self, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each query's weighted loss, and its derivative by the distance of each of the first neighbours."""
        labels = self.labels[:, : distances.shape[1]]
        shares = np.exp(np.maximum(distances.min(axis=1, keepdims=True) - distances, -40))
        shares *= self.factors[:, : distances.shape[1]]
        shares /= shares.sum(axis=1, keepdims=True)
        if self.many:
            errors = np.bincount(labels.ravel(), shares.ravel(), self.slots)
            errors[self.truth] -= 1
            losses, pull = np.add.reduceat(errors**2, self.firsts), errors.astype(np.float32)[labels]
        else:
            errors = np.vecdot(shares, labels) - self.truth
            losses, pull = errors**2, errors[:, None] * labels
        slope = shares * (np.vecdot(shares, pull)[:, None] - pull)
        return losses * self.counts, slope * (2 * self.counts[:, None]).astype(np.float32)

    def loss(self, k: int, scale: float = 1.0) -> float:
        return float(self.vote(scale * self.distances[:, :k])[0].mean()) + 1e-12

    def evidence(self, k: int) -> float:
        """The effective number of queries behind the loss, (Σ loss)² / Σ loss². A few errors may make up all of it."""
        losses = self.vote(self.distances[:, :k])[0] + 1e-12
        return float(losses.sum() ** 2 / (losses @ losses))

    def rescaled(self) -> tuple[float, np.ndarray]:
        """The least loss among multiples of the weights, which all have these neighbours, and that multiple."""
        scale, k = 1.0, self.distances.shape[1]
        best, margin = self.loss(k), 1 - MARGIN / self.evidence(k)
        for factor in (2.0, 0.5):
            while 1 / 64 < scale < 64 and (loss := self.loss(k, scale * factor)) < best * margin:
                best, scale = loss, scale * factor
        return best, self.weights * scale

    def gaps(self, kept: np.ndarray, shared: int) -> np.ndarray:
        """(pairs, groups) weighted squared gaps. The first `shared` of the kept coordinates form one group."""
        blocks = []
        for fold, found in zip(self.folds, self.found, strict=True):
            points, queries = ((p[:, kept] * self.weights[kept]).astype("f4", "C") for p in fold[2:])
            for start in range(0, len(found), 32):
                gaps = points.take(found[start : start + 32], axis=0)
                gaps -= queries[start : start + 32, None]
                gaps = np.square(gaps, out=gaps).reshape(-1, len(kept))
                blocks.append(np.c_[gaps[:, :shared].sum(axis=1), gaps[:, shared:]] if shared else gaps)
        return np.vstack(blocks)


def _nearest(fold: Fold, weights: np.ndarray, k: int, workers: Workers) -> tuple[np.ndarray, np.ndarray]:
    kept = np.flatnonzero(weights)
    points, queries = (np.multiply(p[:, kept], weights[kept], order="C") for p in fold[2:])
    # A little noise breaks up duplicates, whose whole tie group would be returned.
    points[:, -1] += np.random.default_rng(0).uniform(-1e-3, 1e-3, len(points))
    found, distances = np.empty((len(queries), k), np.intp), np.empty((len(queries), k), np.float32)
    for rows, block in Index(space_of(points)).search(queries, k, workers):
        first = block.offsets[:-1, None] + np.arange(k)
        found[rows], distances[rows] = block.point[first], block.distance[first]
    return found, distances


def _descend(ballots: Ballots, weights: np.ndarray, start: np.ndarray, shared: int, workers: Workers) -> np.ndarray:
    """Rprop on Σ loss / (2 mean loss) + a Gaussian prior on the change of t. Idle weights become 0."""
    kept = np.flatnonzero(weights)
    shared = int(np.sum(kept < shared))
    group = np.maximum(np.arange(len(kept)) - max(shared - 1, 0), 0)
    leaders = kept[np.unique(group, return_index=True)[1]]
    gaps = ballots.gaps(kept, shared)
    t, origin = (2 * np.log(w[leaders] / ballots.weights[leaders]) for w in (weights, start))
    steps, previous = np.full(len(t), 0.5), np.zeros(len(t))
    precision = ballots.evidence(ballots.distances.shape[1]) / len(ballots.truth) / ballots.loss(ballots.distances.shape[1])
    for _ in range(STEPS):
        workers.check()
        distances = np.sqrt(gaps @ np.exp(t).astype(np.float32) + 1e-8).reshape(ballots.distances.shape)
        slope = ballots.vote(distances)[1]
        gradient = (slope / distances).ravel() @ gaps * np.exp(t) * precision
        gradient += PRIOR * (t - origin)
        steps = np.minimum(steps * np.where(gradient * previous > 0, 1.2, np.where(gradient * previous < 0, 0.5, 1)), 1)
        previous = np.where(gradient * previous < 0, 0, gradient)
        t -= steps * np.sign(previous)
    parts = gaps.mean(axis=0) * np.exp(t)
    order = np.argsort(parts, kind="stable")
    spread = np.bincount(group, (ballots.folds[0].points[:2000, kept] * ballots.weights[kept]).var(axis=0)) * np.exp(t)
    idle = np.zeros(len(t), bool)
    idle[order] = np.cumsum(parts[order]) < IDLE * parts.sum()
    order = np.argsort(spread, kind="stable")
    idle[order] &= np.cumsum(spread[order]) < IDLE * spread.sum()
    learned = np.zeros(len(weights))
    learned[kept] = ballots.weights[kept] * (np.exp(t / 2) * ~idle)[group]
    return learned


def fit_weights(
    folds: list[Fold],
    starts: list[np.ndarray],
    shared: int,
    k: int | None,
    workers: Workers,
    progress: Callable[[float], None],
) -> tuple[np.ndarray, int]:
    """Descend from the best of the starts. The first `shared` coordinates keep their proportions."""
    most = min(len(fold.points) for fold in folds)
    candidates = min(k or CANDIDATES, KS[-1], most)

    def attempt(weights: np.ndarray) -> tuple[float, np.ndarray, Ballots]:
        ballots = Ballots(folds, weights, candidates, workers)
        result = ballots.rescaled()
        if DEBUG: print("   ", round(result[0], 5), np.count_nonzero(weights), round(result[1].max() / weights.max(), 2))
        return *result, ballots

    best = latest = min(map(attempt, starts), key=lambda found: found[0])
    start = best[1]
    for done in range(ROUNDS):
        progress((done + 1) / (ROUNDS + 2))
        latest = attempt(_descend(latest[2], latest[1], start, shared, workers))
        best = min(best, latest, key=lambda found: found[0])
    if k is None:
        ballots = Ballots(folds, best[1], min(KS[-1], most), workers)
        losses = {k: ballots.loss(k) for k in KS if k <= most and k >= min(12, most // 2)}
        if DEBUG: print("   ", {k: round(v, 5) for k, v in losses.items() if k > 10})
        k = min(k for k, loss in losses.items() if loss <= min(losses.values()) * (1 + K_TOLERANCE))
    return best[1], k
