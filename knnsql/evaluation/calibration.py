"""The held-out predictions that conformal ranges are calibrated on, and the coverage that they reach."""

from typing import NamedTuple

import numpy as np

from knnsql.evaluation import scores, staleness
from knnsql.evaluation.autotune import chosen_again
from knnsql.evaluation.copies import copy_groups, originals
from knnsql.evaluation.method import Method
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.staleness import Comparison
from knnsql.evaluation.validation import NothingToJudge, Split, Validation
from knnsql.model.conformal import Calibration, Votes
from knnsql.model.model import Model, check_label
from knnsql.neighbors.encoding import content_order
from knnsql.parallel import Workers

# A model that learned its distance learns it again for each fold, until this many examples have been held out.
FOLDS, ENOUGH = 5, 2_000

# Which rows of a validation get each calibration, as a mask.
type Ranges = list[tuple[np.ndarray, Calibration]]


def _learns_distance(model: Model) -> bool:
    return bool({"metric", "significance"} & set(model.definition.chosen))


def _folds(model: Model) -> list[Split]:
    """The order of the rows plays no part, and copies share a fold."""
    rows, groups = originals(model), copy_groups(model)
    order = content_order(model.examples.matrix[rows], model.encoding.categories(), model.outcomes[rows])
    fold = np.empty(len(rows), np.int64)
    fold[order[np.random.default_rng(0).permutation(len(rows))]] = np.arange(len(rows)) % FOLDS
    fold = fold if groups is None else fold[groups]
    return [Split(np.flatnonzero(fold == one)) for one in range(min(FOLDS, -(-ENOUGH * FOLDS // len(rows))))]


def _held_out(model: Model, k: int | None, workers: Workers) -> Predictions | Comparison | None:
    """By leave-one-out, unless the distance has seen the examples' labels."""
    check_label(model.definition)
    size, wanted, validation = len(model.examples), int(model.ks(k)[0]), Validation(model, workers)
    if _learns_distance(model) and size >= FOLDS:
        validation = Validation(model, workers, Method("kfold"), choose=chosen_again, given_splits=_folds(model))
    if k is not None or "k" not in model.definition.chosen or not validation.refits:
        k = wanted if model.definition.has_conditions else min(wanted, validation.largest_k)
    try:
        if validation.refits:
            return staleness.compared(validation, k)
        return scores.predictions(validation, k, scores.OWN) if size > 1 else None
    except NothingToJudge:
        return None


def _votes(found: Predictions, rows: np.ndarray | slice = slice(None)) -> Votes:
    return found.support[rows], found.nearest[rows], found.voter_count[rows]


def calibration_from(found: Predictions, rows: np.ndarray | slice, coverage: float) -> Calibration:
    if found.actual.dtype.kind != "f":
        return Calibration.for_classes(found.own[rows], found.times[rows], coverage)
    errors = np.abs(found.actual - found.predicted)
    return Calibration.for_values(errors[rows], _votes(found, rows), found.times[rows], coverage)


def _with_allowance(model: Model, coverage: float, held_out: int) -> float:
    """A standard error more, as far as a bounded range allows, or half of one where the range follows the spread.

    Conformal coverage is exact only if the model that is calibrated is the one that answers, and a learned one is not.
    """
    allowance = (1.0 if model.has_classes else 0.5) * (coverage * (1 - coverage) / max(held_out, 1)) ** 0.5
    return max(coverage, min(coverage + allowance, held_out / (held_out + 1)))


def _of_learned(found: Comparison, coverage: float) -> Calibration:
    """The stored distance has seen the labels. Those that were learned again have not, but they only resemble it.

    Either can understate the errors, so the ranges must be wide enough for both.
    """
    again, stored, is_stale = found
    calibration = calibration_from(stored, slice(None), coverage)
    if is_stale:
        return calibration
    if again.actual.dtype.kind != "f":
        return max(calibration, calibration_from(again, slice(None), coverage))
    # Each fit has its own unit of distance and its own k, so a row's difficulty is that under the stored one.
    _, in_again, in_stored = np.intersect1d(again.rows, stored.rows, return_indices=True)
    errors = np.abs(again.actual - again.predicted)[in_again]
    return calibration.widened(errors, _votes(stored, in_stored), again.times[in_again], coverage)


def calibrate(model: Model, k: int | None, coverage: float, workers: Workers) -> Calibration:
    """It is worked out once for each version of the examples."""
    found = model.cached(("held out", k), lambda: _held_out(model, k, workers))
    key = ("calibration", k, coverage)
    if found is None:
        calibration, held_out = Calibration(np.inf), 0
    elif isinstance(found, Comparison):
        held_out = len(found.stored.rows)
        level = _with_allowance(model, coverage, held_out * len(originals(model)) // len(model.examples))
        calibration = model.cached(key, lambda: _of_learned(found, level))
        if found.is_stale:
            staleness.warn_of_stale(model.definition)
    else:
        calibration = model.cached(key, lambda: calibration_from(found, slice(None), coverage))
        held_out = round(found.times.sum())
    calibration.warn_if_unbounded(held_out, coverage)
    return calibration


def ranges_of(validation: Validation, k: int | None, coverage: float, found: Predictions | None = None) -> Ranges:
    """The ranges that the model which judges a row would give it. `found` saves predicting the rows again."""
    size, workers = len(validation.outcome), validation.workers
    if not validation.refits:
        return [(np.ones(size, bool), calibrate(validation.model, k, coverage, workers))]
    masks = [np.isin(np.arange(size), split.held_out) for split in validation.splits]
    if validation.method.name == "kfold" and not validation.method.columns:
        # Random folds are drawn as a model draws its own to calibrate, so the others can stand in for those.
        return _by_the_others(validation, found or scores.predictions(validation, k, scores.OWN), masks, coverage)
    models = map(validation.trained, range(len(masks)))
    return [(rows, calibrate(one, k, coverage, workers)) for rows, one in zip(masks, models, strict=True) if one]


def _by_the_others(validation: Validation, found: Predictions, parts: list[np.ndarray], coverage: float) -> Ranges:
    """Each part of the rows, which is a mask, is calibrated on the predictions for the others."""
    level, ranges = coverage, []
    is_learned = validation.refits and _learns_distance(validation.model)
    if is_learned:
        # The folds' distances have different units.
        found = found._replace(nearest=np.zeros(len(found.rows)))
    for part in parts:
        others = ~part[found.rows]
        held_out = round(found.times[others].sum())
        if is_learned:
            level = _with_allowance(validation.model, coverage, min(held_out, len(originals(validation.model))))
        calibration = calibration_from(found, others, level)
        calibration.warn_if_unbounded(held_out, coverage)
        ranges.append((part, calibration))
    return ranges


def _fifths(validation: Validation) -> list[np.ndarray]:
    fifth, groups = np.random.default_rng(0).permutation(len(validation.outcome)) % FOLDS, validation.groups.group_of
    fifth = fifth if groups is None else fifth[groups]
    return [fifth == one for one in np.unique(fifth)]


class JudgedRanges(NamedTuple):
    """For each row of some predictions."""

    coverage: np.ndarray  # whether its range held its label
    width: np.ndarray  # the range's length, or the number of plausible classes
    low: np.ndarray  # the range's ends; NaN for classes
    high: np.ndarray


def judged_ranges(validation: Validation, found: Predictions, k: int | None, coverage: float) -> JudgedRanges:
    covered, (widths, low, high) = np.zeros(len(found.rows), bool), np.full((3, len(found.rows)), np.nan)
    if validation.method.name == "loo" and not validation.method.group_by:
        # The model's own ranges would cover these predictions by construction.
        ranges = _by_the_others(validation, found, _fifths(validation), coverage)
    else:
        ranges = ranges_of(validation, k, coverage, found)
    for rows, calibration in ranges:
        own = rows[found.rows]
        if not validation.has_classes:
            margin = calibration.margin(_votes(found, own))
            covered[own], widths[own] = np.abs(found.actual - found.predicted)[own] <= margin, 2 * margin
            low[own], high[own] = found.predicted[own] - margin, found.predicted[own] + margin
            continue
        least, classes = calibration.least_probability, len(validation.model.labels.classes)
        covered[own] = (((found.own >= least) & (found.actual < classes)) | (found.actual == found.predicted))[own]
        if least <= 0 or not found.is_whole:
            widths[own] = classes if least <= 0 else np.nan
        else:
            row = np.repeat(np.arange(len(own)), found.sizes)
            widths[own] = (np.bincount(row, found.probability >= least, len(own)) + (found.support < least))[own]
    return JudgedRanges(covered, widths, low, high)
