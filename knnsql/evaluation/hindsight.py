"""Whether a model owes its score to examples that are later than the rows they predict."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.evaluation import scores, splits
from knnsql.evaluation.judgement import Judgement
from knnsql.evaluation.method import Method
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import Split, Validation

# Folds in order of time have fewer examples, which alone costs something. So much worse is by this factor, and by
# this many standard errors.
FACTOR, STANDARD_ERRORS = 1.5, 3.0
# Each date takes another evaluation.
MOST_DATES = 3


class InOrder(NamedTuple):
    date: str
    metric: str
    score: float
    usual: float  # the score that ignores the order


def much_worse_in_order(judgement: Judgement) -> InOrder | None:
    """The worst score in order of a date feature, if no order of time was given and that score is much worse."""
    validation, options = judgement.validation, judgement.validation.model.options
    if validation.test or validation.method.order_by or options.order_by or options.before:
        return None
    metric, features = "error" if validation.has_classes else "mae", validation.model.definition.features
    starts = np.cumsum([0, *(feature.width for feature in features)])
    dates = [(one.name, start) for one, start in zip(features, starts, strict=False) if one.kind == "date"]
    (usual, usual_error), worse = _mean_loss(metric, judgement.found), []
    for name, column in dates[:MOST_DATES]:
        with suppress(Error):  # There may be too few dates, or too few early examples for k.
            ordered = _in_order(validation, validation.model.examples.matrix[:, column])
            score, error = _mean_loss(metric, scores.predictions(ordered, judgement.k, hold=None))
            if score > max(FACTOR * usual, usual + STANDARD_ERRORS * np.hypot(error, usual_error)):
                worse.append(InOrder(name, metric, score, usual))
    return max(worse, key=lambda one: one.score, default=None)


def _in_order(validation: Validation, times: np.ndarray) -> Validation:
    method = Method("kfold", group_by=validation.method.group_by)
    cuts = splits.cuts_at(times, np.arange(1, method.folds) / method.folds)
    parts = splits.in_order(times, validation.groups.group_of, cuts)
    ordered = replace(validation.portion(0), method=method, given_splits=[Split(*part) for part in parts])
    return ordered.choosing(ordered.choose) if ordered.choose else ordered


def _mean_loss(metric: str, found: Predictions) -> tuple[float, float]:
    """With its standard error."""
    mean = scores.score(metric, found, 0)
    variance = np.average((scores.losses(metric, found, 0) - mean) ** 2, weights=found.weight)
    return mean, float(np.sqrt(variance / found.times.sum()))
