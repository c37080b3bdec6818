"""An objective's score for many values of k and weightings from one search, and for each feature left out."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.evaluation import DEFAULT_MAX_K, scores
from knnsql.evaluation.leave_one_out import Block
from knnsql.evaluation.metrics import defined
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import Validation
from knnsql.model.ballots import Voters
from knnsql.model.explanation import ignoring
from knnsql.options import WEIGHTS
from knnsql.search.kernels import preload_jit
from knnsql.search.neighbors import TIE

# AUC ranks all rows together. Past this many probabilities, candidates take turns, each turn with a search.
MOST_HELD = 1 << 25


class Candidate(NamedTuple):
    k: int
    weights: str
    score: float
    best: bool


class Importance(NamedTuple):
    feature: str
    score_without: float | None
    importance: float | None


def row_weights(trial: Validation) -> np.ndarray | None:
    """How much a row of each class counts in an objective."""
    if not trial.has_classes or trial.model.options.class_weights is None:
        return None
    known = trial.model.predictor.class_weights
    return np.concatenate([known, np.ones(len(trial.classes) - len(known))])


def _trimmed(voters: Voters, ks: Sequence[int]) -> Iterator[Voters]:
    """For each k, from the largest down, voters with few entries that lie past the k-th place."""
    if ks[-1] * 1.4 > ks[0]:
        yield from [voters] * len(ks)
        return
    count = voters.count if len(voters.count) else np.ones(len(voters.distance), np.int32)
    before = np.cumsum(count) - count
    leads = np.diff(voters.distance, prepend=-1.0) != 0
    leads[voters.offsets[:-1]] = True
    # The examples ahead of each entry's tie group.
    ahead = np.maximum.accumulate(before * leads) - np.repeat(before[voters.offsets[:-1]], np.diff(voters.offsets))
    reach = ks[0]
    for k in ks:
        if k * 1.4 <= reach:
            kept, reach = np.flatnonzero(ahead < k), k
            columns = (column.take(kept) if len(column) else column for column in voters[1:])
            voters, ahead = Voters(np.searchsorted(kept, voters.offsets), *columns), ahead.take(kept)
        yield voters


def scored(trial: Validation, objective: str, candidates: Sequence[tuple[int, str]]) -> list[float]:
    """The score of each k and weighting, which come in order of k."""
    classes = len(trial.classes) if trial.has_classes else 0
    turn = max(1, MOST_HELD // (len(trial.outcome) * (4 + min(classes, candidates[-1][0] + scores.SPARE))))
    if objective == "auc" and len(candidates) > turn:
        turns = [candidates[at : at + turn] for at in range(0, len(candidates), turn)]
        return [score for some in turns for score in scored(trial.portion(1 / len(turns)), objective, some)]
    preload_jit(2 * min(len(trial.outcome), trial.most or len(trial.outcome)) * sum(k for k, _ in candidates))
    by_class, backwards = row_weights(trial), candidates[::-1]
    totals = np.zeros((len(candidates), 2, classes if objective == "balanced_error" else 1), np.longdouble)
    lock, hold = threading.Lock(), {"auc": scores.ALL, "brier": scores.OWN}.get(objective)

    def judge(block: Block) -> list[Predictions]:
        actual, results = trial.outcome[block.rows], []
        weight = block.times if by_class is None else block.times * by_class[actual]
        trimmed = _trimmed(block.voters, [k for k, _ in backwards])
        for (k, weights), voters, total in zip(backwards, trimmed, totals[::-1], strict=True):
            trial.workers.check()
            found = Predictions.of(block._replace(voters=voters, times=weight), trial.outcome, k, hold, weights)
            if objective == "auc":
                results.append(found)
                continue
            summed = scores.sums(objective, found, classes)
            with lock:
                total += summed
        return results[::-1]

    by_candidate = zip(*trial.run(candidates[-1][0], judge), strict=True)
    if objective != "auc":
        return [scores.mean_of(total) for total in totals]
    areas = [
        scores.auc(trial, Predictions.joined(blocks), *candidate)
        for candidate, blocks in zip(candidates, by_candidate, strict=True)
    ]
    if np.isnan(areas[0]):
        raise Error("The objective 'auc' needs rows of two classes or more, but these have one. Use 'error'.")
    return areas


def loss(objective: str, score: float) -> float:
    """A score as something to make small."""
    return 1 - score if objective == "auc" else score


def tune(
    trial: Validation, objective: str, max_k: int = DEFAULT_MAX_K, weightings: Sequence[str] = WEIGHTS
) -> list[Candidate]:
    """Of equal scores the best has the smallest k, odd if there are two classes, and then the plainest weights."""
    candidates = [(k, weights) for k in range(1, max(1, min(max_k, trial.largest_k)) + 1) for weights in weightings]
    found = scored(trial, objective, candidates)
    trial.warn_of_copies()
    least = min(loss(objective, score) for score in found)
    limit = least + TIE * (1 if objective == "auc" else least)
    equals = [pair for pair, score in zip(candidates, found, strict=True) if loss(objective, score) <= limit]
    two_classes = trial.has_classes and len(trial.model.examples.classes) == 2
    best = min(equals, key=lambda pair: two_classes and pair[0] % 2 == 0)
    return [Candidate(*pair, score, pair == best) for pair, score in zip(candidates, found, strict=True)]


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    return next(candidate for candidate in candidates if candidate.best)


def is_at_end(candidates: Sequence[Candidate], trial: Validation) -> bool:
    """Whether the best k is in the last tenth of those tried, and there are examples enough for more."""
    last = candidates[-1].k
    return best_of(candidates).k > 0.9 * last and last < trial.largest_k


def importance(trial: Validation, objective: str, k: int) -> list[Importance]:
    """How much worse the score is without each feature, the most important first."""
    model = trial.model
    names, candidate = model.definition.feature_names, [(k, model.options.weights)]
    trial = trial.portion(1 / (len(names) + 1))
    (whole,), rows = scored(trial, objective, candidate), []
    for name in names:
        without = np.nan
        if (other := ignoring(model, [name], k + 1, trial.workers)) is not None:
            (without,) = scored(trial.of(other), objective, candidate)
        rows.append(Importance(name, defined(without), defined(loss(objective, without) - loss(objective, whole))))
    return sorted(rows, key=lambda row: -np.inf if row.importance is None else -row.importance)
