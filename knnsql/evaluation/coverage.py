"""The ranges that a validation's held-out rows get, and whether those hold their labels."""

from typing import NamedTuple

import numpy as np

from knnsql.evaluation import scores
from knnsql.evaluation.calibration import (
    FOLDS,
    calibrate,
    calibrator,
    learns_distance,
    votes_of,
    with_allowance,
    without_distances,
)
from knnsql.evaluation.copies import originals
from knnsql.evaluation.leave_one_out import HeldOut
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import Validation
from knnsql.model.conformal import Calibration

# Which rows of a validation get each calibration, as a mask.
type Ranges = list[tuple[np.ndarray, Calibration]]


def ranges_of(validation: Validation, k: int | None, coverage: float, found: Predictions | None = None) -> Ranges:
    """The ranges that the model which judges a row would give it. `found` saves predicting the rows again."""
    size, workers = len(validation.outcome), validation.workers
    if not validation.refits:
        return [(np.ones(size, bool), calibrate(validation.model, k, coverage, workers))]
    masks = [np.isin(np.arange(size), split.held_out) for split in validation.splits]
    if validation.method.name == "kfold" and not validation.method.columns:
        # Random folds are drawn as a model draws its own to calibrate, so the others can stand in for those.
        return _by_the_others(validation, found or scores.predictions(validation, k, scores.OWN), k, masks, coverage)
    models = map(validation.trained, range(len(masks)))
    return [(rows, calibrate(one, k, coverage, workers)) for rows, one in zip(masks, models, strict=True) if one]


def reach_of(validation: Validation, ranges: Ranges) -> int:
    """How many neighbours a run must list to give these ranges."""
    return max((calibration.reach for _, calibration in ranges), default=0) if validation.has_classes else 0


def _by_the_others(
    validation: Validation, found: Predictions, k: int | None, parts: list[np.ndarray], coverage: float
) -> Ranges:
    """Each part of the rows, which is a mask, is calibrated on the predictions for the others."""
    model, level, ranges = validation.model, coverage, []
    is_learned = validation.refits and learns_distance(model)
    calibrated_on = calibrator(validation, without_distances(found) if is_learned else found, k, coverage)
    for part in parts:
        others = ~part[found.rows]
        held_out = round(found.times[others].sum())
        if is_learned:
            level = with_allowance(model, coverage, min(held_out, len(originals(model))))
        calibration = calibrated_on(others, level)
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
    if validation.method.name == "loo" and not validation.method.group_by:
        # The model's own ranges would cover these predictions by construction.
        ranges = _by_the_others(validation, found, k, _fifths(validation), coverage)
    else:
        ranges = ranges_of(validation, k, coverage, found)
    low, high = np.full((2, len(found.rows)), np.nan)
    if validation.has_classes:
        covered, width = _judged_sets(validation, k, ranges)
        return JudgedRanges(covered[found.rows], width[found.rows], low, high)
    for rows, calibration in ranges:
        own = rows[found.rows]
        low[own], high[own] = calibration.ends(found.predicted[own], votes_of(found, own))
    return JudgedRanges((low <= found.actual) & (found.actual <= high), high - low, low, high)


def _judged_sets(validation: Validation, k: int | None, ranges: Ranges) -> tuple[np.ndarray, np.ndarray]:
    """For each row that a block may name, whether its set holds its class, and the set's size."""
    classes, ties = len(validation.model.labels.classes), validation.model.options.ties
    covered, width = validation.outcome < classes, np.full(len(validation.outcome), float(classes))
    listed = [(rows, calibration) for rows, calibration in ranges if not calibration.lists_every_class]

    def judge(block: HeldOut) -> None:
        tally, actual = block.predictor.tally(block.voters, np.array([block.k])), validation.outcome[block.rows]
        for rows, calibration in listed:
            if (own := rows[block.rows]).any():
                offsets, codes = calibration.plausible(block.voters, tally, classes, ties)
                holds = np.logical_or.reduceat(codes == np.repeat(actual, np.diff(offsets)), offsets[:-1])
                covered[block.rows[own]], width[block.rows[own]] = holds[own], np.diff(offsets)[own]

    validation.portion(0).run(k, judge, reach=reach_of(validation, ranges))
    return covered, width
