"""An objective's score for many values of k and weightings from one search."""

import threading
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.evaluation import scores
from knnsql.evaluation.leave_one_out import HeldOut
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import Validation
from knnsql.model.vote import Voters
from knnsql.options import DEFAULT_MAX_K, KERNELS, WEIGHTS
from knnsql.search.neighbors import TIE

# AUC ranks all rows together. Past this many probabilities, candidates take turns, each turn with a search.
MOST_HELD = 1 << 25


class Candidate(NamedTuple):
    k: int
    weights: str
    score: float
    best: bool


def _trimmed(voters: Voters, ks: Sequence[int], next_group: bool) -> Iterator[Voters]:
    """For each k, from the largest down, voters with few entries that lie past the k-th place."""
    if ks[-1] * 1.4 > ks[0] or next_group:
        yield from [voters] * len(ks)
        return
    ahead, reach = voters.ahead(), ks[0]
    for k in ks:
        if k * 1.4 <= reach:
            kept, reach = np.flatnonzero(ahead < k), k
            voters, ahead = voters.take(kept, np.searchsorted(kept, voters.offsets)), ahead.take(kept)
        yield voters


def scored(validation: Validation, objective: str, candidates: Sequence[tuple[int, str]]) -> list[float]:
    """The score of each k and weighting, which come in order of k."""
    classes = validation.class_count
    turn = max(1, MOST_HELD // (len(validation.outcome) * (4 + min(classes, candidates[-1][0] + scores.SPARE))))
    if objective == "auc" and len(candidates) > turn:
        turns = [candidates[at : at + turn] for at in range(0, len(candidates), turn)]
        return [*scored(validation.portion(1 / len(turns)), objective, some) for some in turns]
    backwards, next_group = candidates[::-1], any(weights in KERNELS for _, weights in candidates)
    totals = np.zeros((len(candidates), 2, classes if objective == "balanced_error" else 1), np.longdouble)
    lock, hold = threading.Lock(), scores.HOLD.get(objective)

    def judge(block: HeldOut) -> list[Predictions]:
        factors, results = scores.class_factors(validation, validation.outcome[block.rows]), []
        trimmed = _trimmed(block.voters, [k for k, _ in backwards], next_group)
        for (k, weights), voters, total in zip(backwards, trimmed, totals[::-1], strict=True):
            validation.workers.check()
            found = Predictions.of(validation, block._replace(voters=voters), k, hold, weights)
            found = found._replace(weight=found.weight * factors)
            if objective == "auc":
                results.append(found)
                continue
            summed = scores.sums(objective, found, classes)
            with lock:
                total += summed
        return results[::-1]

    by_candidate = zip(*validation.run(candidates[-1][0], judge, next_group), strict=True)
    if objective != "auc":
        return [scores.mean_of(total) for total in totals]
    areas = [
        scores.auc(validation, Predictions.joined(blocks), *candidate)
        for candidate, blocks in zip(candidates, by_candidate, strict=True)
    ]
    if np.isnan(areas[0]):
        raise Error("The objective 'auc' needs rows of two classes or more, but these have one. Use 'error'.")
    return areas


def loss(objective: str, score: float) -> float:
    """A score as something to make small."""
    return 1 - score if objective == "auc" else score


def tune(
    validation: Validation,
    objective: str,
    max_k: int = DEFAULT_MAX_K,
    weightings: Sequence[str] | None = None,
    only: Collection[int] | None = None,
) -> list[Candidate]:
    """Of equal scores the best has the smallest k, odd if there are two classes, and then the plainest weights."""
    options = validation.model.options
    tries_all = options.metric == "learned" or options.weights in WEIGHTS[3:]
    weightings = weightings or (WEIGHTS if tries_all else WEIGHTS[:3])
    ks = range(1, max(1, min(max_k, validation.largest_k)) + 1)
    candidates = [(k, weights) for k in ks if only is None or k in only for weights in weightings]
    found = scored(validation, objective, candidates)
    least = min(loss(objective, score) for score in found)
    limit = least + TIE * (1 if objective == "auc" else least)
    equals = [pair for pair, score in zip(candidates, found, strict=True) if loss(objective, score) <= limit]
    two_classes = validation.has_classes and len(validation.model.labels.classes) == 2
    best = min(equals, key=lambda pair: two_classes and pair[0] % 2 == 0)
    return [Candidate(*pair, score, pair == best) for pair, score in zip(candidates, found, strict=True)]


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    return next(candidate for candidate in candidates if candidate.best)


def is_at_end(candidates: Sequence[Candidate], validation: Validation) -> bool:
    """Whether the best k is in the last tenth of those tried, and there are examples enough for more."""
    last = candidates[-1].k
    return best_of(candidates).k > 0.9 * last and last < validation.largest_k
