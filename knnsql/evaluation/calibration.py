"""The held-out predictions that conformal ranges are calibrated on, and the coverage that they reach."""

from dataclasses import replace

import numpy as np

from knnsql.evaluation import scores, summaries
from knnsql.evaluation.autotune import validation_of
from knnsql.evaluation.method import Method
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import NothingToJudge, Split, Validation
from knnsql.model.conformal import Calibration
from knnsql.model.model import Model
from knnsql.neighbors.encoding import content_order
from knnsql.parallel import Workers

# A model that learned its distance learns it again for each fold, until this many examples have been held out.
FOLDS, ENOUGH = 5, 2_000


def _held_out(model: Model, k: int | None, workers: Workers) -> Predictions | None:
    """By leave-one-out, unless the distance has seen the examples' labels. The order of the rows plays no part."""
    size, wanted = len(model.examples), int(model.ks(k)[0])
    validation = validation_of(model, Method(), workers)
    if {"metric", "significance"} & set(model.definition.chosen) and size >= FOLDS:
        order = content_order(model.examples.matrix, model.encoding.categories(), model.outcomes)
        order = order[np.random.default_rng(0).permutation(size)]
        folds = [Split(np.sort(order[fold::FOLDS])) for fold in range(min(FOLDS, -(-ENOUGH * FOLDS // size)))]
        validation = replace(validation, method=Method("kfold"), given_splits=folds)
    if k is not None or "k" not in model.definition.chosen or not validation.refits:
        k = wanted if model.definition.has_conditions else min(wanted, validation.largest_k)
    try:
        return scores.predictions(validation, k, scores.OWN) if size > 1 else None
    except NothingToJudge:
        return None


def calibration_from(found: Predictions, rows: np.ndarray | slice, coverage: float) -> Calibration:
    if found.actual.dtype.kind != "f":
        return Calibration.for_classes(found.own[rows], found.times[rows], coverage)
    errors = np.abs(found.actual - found.predicted)
    votes = found.support[rows], found.nearest[rows], found.voter_count[rows]
    return Calibration.for_values(errors[rows], votes, found.times[rows], coverage)


def calibrate(model: Model, k: int | None, coverage: float, workers: Workers) -> Calibration:
    """It is worked out once for each version of the examples."""
    found = model.cached(("held out", k), lambda: _held_out(model, k, workers))
    if found is None:
        calibration = Calibration(np.inf)
    else:
        calibration = model.cached(("calibration", k, coverage), lambda: calibration_from(found, slice(None), coverage))
    calibration.warn_if_unbounded(0 if found is None else round(found.times.sum()), coverage)
    return calibration


def evaluated(
    validation: Validation, k: int | None, coverage: float | None
) -> tuple[Predictions, list[summaries.Figure]]:
    """The held-out predictions, and the rows of knn_evaluate."""
    found = scores.predictions(validation, k)
    more = {} if coverage is None else coverage_scores(validation, found, k, coverage)
    return found, summaries.evaluate(validation, found, k, **more)


def coverage_scores(validation: Validation, found: Predictions, k: int | None, coverage: float) -> dict[str, float]:
    """A test set gets the model's own ranges. Otherwise each fifth of the rows gets ranges calibrated on the others."""
    covered, widths = np.zeros(len(found.rows), bool), np.zeros(len(found.rows))
    fold = np.random.default_rng(0).permutation(len(validation.outcome))[found.rows] % FOLDS
    for own in [np.ones(len(fold), bool)] if validation.test else [fold == one for one in np.unique(fold)]:
        if validation.test:
            calibration = calibrate(validation.model, k, coverage, validation.workers)
        else:
            calibration = calibration_from(found, ~own, coverage)
            calibration.warn_if_unbounded(round(found.times[~own].sum()), coverage)
        if not validation.has_classes:
            margin = calibration.margin((found.support, found.nearest, found.voter_count))[own]
            covered[own], widths[own] = np.abs(found.actual - found.predicted)[own] <= margin, 2 * margin
            continue
        least, classes = calibration.least_probability, len(validation.model.labels.classes)
        covered[own] = (((found.own >= least) & (found.actual < classes)) | (found.actual == found.predicted))[own]
        if least <= 0 or not found.is_whole:
            widths[own] = classes if least <= 0 else np.nan
        else:
            row = np.repeat(np.arange(len(fold)), found.sizes)
            widths[own] = (np.bincount(row, found.probability >= least, len(fold)) + (found.support < least))[own]
    return {
        name: float(np.average(values, weights=found.weight))
        for name, values in [("coverage", covered), ("width", widths)]
    }
