"""How much worse a model scores when each feature in turn is switched off."""

from functools import partial
from typing import NamedTuple

import numpy as np

from knnsql.evaluation import scores
from knnsql.evaluation.summaries import defined
from knnsql.evaluation.tuning import loss
from knnsql.evaluation.validation import Validation
from knnsql.model.explanation import ignoring
from knnsql.options import Options


class Importance(NamedTuple):
    feature: str
    score_without: float | None
    importance: float | None
    standard_error: float | None


def default_objective(options: Options, given: object = None) -> str:
    """A count of errors moves in jumps, and so is mostly noise on a small table. The Brier score does not."""
    objective = scores.objective_of(options, given)
    return "brier" if objective == "error" and given is None else objective


class _Scored(NamedTuple):
    score: float
    losses: np.ndarray | None = None  # of each row of the source, for an objective that is their weighted mean
    weights: np.ndarray | None = None


def _scored(validation: Validation | None, objective: str, k: int | None) -> _Scored:
    if validation is None:
        return _Scored(np.nan)
    found = scores.predictions(validation, k, scores.HOLD.get(objective))
    found = found._replace(weight=found.weight * scores.class_factors(validation, found.actual))
    if objective == "auc":
        return _Scored(scores.auc(validation, found, k))
    score = scores.score(objective, found, validation.class_count)
    if objective == "balanced_error":
        return _Scored(score)
    by_row = np.zeros((2, len(validation.outcome)))
    by_row[:, found.rows] = scores.losses(objective, found, validation.class_count), found.weight / found.times
    rows, stand_ins, times = validation.represented()
    losses, weights = np.zeros((2, validation.source_size))
    losses[validation.source_rows(rows)], weights[validation.source_rows(rows)] = by_row[:, stand_ins]
    weights[validation.source_rows(rows)] *= times
    return _Scored(score, losses, weights)


def _standard_error(whole: _Scored, without: _Scored) -> float | None:
    """Of the mean of the paired differences."""
    if whole.losses is None or without.losses is None or whole.weights is None or without.weights is None:
        return None
    weights, differences = np.minimum(whole.weights, without.weights), without.losses - whole.losses
    if (count := np.count_nonzero(weights)) < 2:
        return None
    shares = weights / weights.sum()
    return defined(np.hypot.reduce(shares * (differences - shares @ differences)) * (count / (count - 1)) ** 0.5)


def importance(validation: Validation, objective: str, k: int | None) -> list[Importance]:
    """The most important feature first."""
    model, rows = validation.model, []
    names, least = model.definition.feature_names, int(model.ks(k)[0]) + 1
    validation = validation.portion(1 / (len(names) + 1))
    whole = _scored(validation, objective, k)
    for name in names:
        change = partial(ignoring, names=[name], least=least, workers=validation.workers)
        without = _scored(validation.changed(change), objective, k)
        rise = loss(objective, without.score) - loss(objective, whole.score)
        rows.append(Importance(name, defined(without.score), defined(rise), _standard_error(whole, without)))
    return sorted(rows, key=lambda row: -np.inf if row.importance is None else -row.importance)
