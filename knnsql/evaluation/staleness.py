"""Whether what a model chose at its fit still suits its examples, which may have changed since.

Training parts that keep the stored choices can only flatter them, since those may have seen the held-out labels. So
where they do clearly worse than parts that choose again, theirs is the figure to believe.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from knnsql.evaluation import scores
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import NothingToJudge, Split, Validation
from knnsql.model.definition import Definition
from knnsql.model.model import Model
from knnsql.notices import warn
from knnsql.parallel import Workers

# Clearly worse is by this many standard errors of the paired losses, and by this share of the loss.
STANDARD_ERRORS, LEAST_SHARE = 3.0, 0.05
# About this many held-out rows of each split settle it.
MOST_COMPARED = 2_000


class Comparison(NamedTuple):
    """The same held-out rows, predicted under choices that are made again and under the stored ones."""

    again: Predictions
    stored: Predictions
    is_stale: bool


def _with_stored_choices(model: Model, workers: Workers) -> Model:
    """A training part may have fewer examples than the stored k."""
    k = model.options.k
    return model.with_options(workers, k=min(k, len(model.examples))) if isinstance(k, int) else model


def as_stored(validation: Validation) -> Validation:
    """The same validation, whose training parts keep the stored choices."""
    return validation.choosing(_with_stored_choices)


def compared(validation: Validation, k: int | None) -> Comparison:
    again, stored = (scores.predictions(one, k, scores.OWN) for one in (validation, as_stored(validation)))
    # Under `within`, the two may answer different rows.
    _, in_again, in_stored = np.intersect1d(again.rows, stored.rows, return_indices=True)
    if len(in_again) < 2:
        return Comparison(again, stored, False)
    objective = "brier" if validation.has_classes else scores.objective_of(validation.model.options)
    weights = (again.weight * scores.class_factors(validation, again.actual))[in_again]
    lost = scores.losses(objective, again, validation.class_count)[in_again] * weights
    rises = scores.losses(objective, stored, validation.class_count)[in_stored] * weights - lost
    error = np.hypot.reduce(rises - rises.mean()) / len(rises)
    return Comparison(again, stored, bool(rises.mean() > max(STANDARD_ERRORS * error, LEAST_SHARE * lost.mean())))


def believable(validation: Validation) -> Validation:
    """The validation itself or, if the model is stale, one whose training parts keep the stored choices."""
    model = validation.model
    if not (validation.refits and model.definition.chosen):
        return validation
    thinned = [
        Split(split.held_out[:: -(-len(split.held_out) // MOST_COMPARED)], split.training(len(model.examples)))
        for split in validation.splits
    ]
    own_k = model.options.k
    k = min(own_k, validation.largest_k) if isinstance(own_k, int) and "k" not in model.definition.chosen else None
    try:
        if not compared(replace(validation, given_splits=thinned), k).is_stale:
            return validation
    except NothingToJudge:
        return validation
    warn_of_stale(model.definition)
    return as_stored(validation)


def warn_of_stale(definition: Definition) -> None:
    warn(
        f"Model {definition.name!r} chose its {', '.join(definition.chosen)} earlier, and a new fit does clearly "
        "better on the present examples. Scores and ranges are those of the stored model. "
        "Fit it again with replace := true (--replace), if they have changed since."
    )
