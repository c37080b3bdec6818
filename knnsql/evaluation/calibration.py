"""The held-out predictions that a model's conformal ranges are calibrated on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from knnsql.evaluation import scores, splits, staleness
from knnsql.evaluation.autotune import chosen_again
from knnsql.evaluation.copies import copy_groups, originals
from knnsql.evaluation.leave_one_out import HeldOut
from knnsql.evaluation.method import Method
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import NothingToJudge, Split, Validation, has_time_order, last_blocks
from knnsql.model.conformal import MOST_REACH, Calibration, Votes, places
from knnsql.model.model import Model, check_label
from knnsql.neighbors.encoding import content_order
from knnsql.notices import warn
from knnsql.parallel import Workers

# A model that learned its distance learns it again for each fold, until this many examples have been held out.
FOLDS, ENOUGH = 5, 2_000
# A model with a time order holds out this many blocks of time.
BLOCKS = 3
# The searches for the class of a row that gave it no vote.
REACHES = (32, 128, MOST_REACH)

# Makes a calibration from some of a validation's predictions, which a mask or a slice picks, for a coverage.
type Calibrator = Callable[[np.ndarray | slice, float], Calibration]
_ALL = slice(None)


def learns_distance(model: Model) -> bool:
    return bool({"metric", "significance"} & set(model.definition.chosen))


def _folds(model: Model) -> list[Split]:
    """The order of the rows plays no part, and copies share a fold."""
    rows, groups = originals(model), copy_groups(model)
    order = content_order(model.examples.matrix[rows], model.encoding.categories(), model.outcomes[rows])
    fold = np.empty(len(rows), np.int64)
    fold[order[np.random.default_rng(0).permutation(len(rows))]] = np.arange(len(rows)) % FOLDS
    fold = fold if groups is None else fold[groups]
    return [Split(np.flatnonzero(fold == one)) for one in range(min(FOLDS, -(-ENOUGH * FOLDS // len(rows))))]


def _last_blocks(model: Model) -> list[Split]:
    times, starts = model.times(model.options.order_by or ""), last_blocks(model, BLOCKS)
    return [Split(*pair) for pair in splits.in_order(times, copy_groups(model), starts)]


def _validation(model: Model, workers: Workers) -> Validation:
    """The last blocks of time if there is a time order. Otherwise leave-one-out, unless the distance saw the labels."""
    if has_time_order(model):
        parts = _last_blocks(model)
    elif learns_distance(model) and len(model.examples) >= FOLDS:
        parts = _folds(model)
    else:
        return Validation(model, workers)
    validation = Validation(model, workers, Method("kfold"), given_splits=parts)
    return validation.choosing(chosen_again, model.cached("choices", dict)) if learns_distance(model) else validation


def votes_of(found: Predictions, rows: np.ndarray | slice = _ALL) -> Votes:
    return found.support[rows], found.nearest[rows], found.voter_count[rows]


def _class_scores(validation: Validation, found: Predictions, k: int | None, coverage: float) -> np.ndarray:
    """Rows whose class had no vote search further for it, until so few are left that the limit is sure to be lower."""
    beyond, ties = 2.0 + MOST_REACH, validation.model.options.ties
    by_row = np.zeros(len(validation.outcome))
    by_row[found.rows] = np.where(found.own > 0, 1 - found.own, beyond)

    def note_places(block: HeldOut) -> None:
        voters = block.voters
        is_own = voters.outcome == voters.per_entry(validation.outcome[block.rows])
        place = np.where(is_own, places(voters, ties), np.inf)
        by_row[block.rows] = np.minimum(1 + np.minimum.reduceat(place, voters.offsets[:-1]), beyond)

    for reach in REACHES:
        if np.average(by_row[found.rows] == beyond, weights=found.times) <= (1 - coverage) / 2:
            break
        replace(validation, only=by_row == beyond).portion(0).run(k, note_places, reach=reach)
    return by_row[found.rows]


def calibrator(validation: Validation, found: Predictions, k: int | None, coverage: float) -> Calibrator:
    """For coverages up to about this one."""
    if validation.has_classes:
        by_row = _class_scores(validation, found, k, coverage)
        return lambda rows, level: Calibration.for_classes(by_row[rows], found.times[rows], level)
    model, errors = validation.model, found.actual - found.predicted
    floor, may_turn = 0.0 if model.outcomes.min() >= 0 else -np.inf, bool(model.options.order_by)

    def of_values(rows: np.ndarray | slice, level: float) -> Calibration:
        calibration = Calibration.for_values(errors[rows], votes_of(found, rows), found.times[rows], level, may_turn)
        return calibration._replace(floor=floor)

    return of_values


def without_distances(found: Predictions) -> Predictions:
    """For predictions under several learned distances, each of which has a unit of its own."""
    return found._replace(nearest=np.zeros(len(found.rows)))


def with_allowance(model: Model, coverage: float, held_out: int) -> float:
    """A standard error more, as far as a bounded range allows, or half of one where the range follows the spread.

    Conformal coverage is exact only if the model that is calibrated is the one that answers, and a learned one is not.
    """
    allowance = (1.0 if model.has_classes else 0.5) * (coverage * (1 - coverage) / max(held_out, 1)) ** 0.5
    return max(coverage, min(coverage + allowance, held_out / (held_out + 1)))


def _of_learned(validation: Validation, found: staleness.Comparison, k: int | None, coverage: float) -> Calibration:
    """The stored distance has seen the labels. Those that were learned again have not, but they only resemble it.

    Either can understate the errors, so the ranges must be wide enough for both. Over time, only a distance that
    was learned before a block shows how the stored one will fare after its own last example.
    """
    (again, stored, is_stale), model = found, validation.model
    if has_time_order(model) and not is_stale:
        return calibrator(validation, without_distances(again), k, coverage)(_ALL, coverage)
    level = with_allowance(model, coverage, len(stored.rows) * len(originals(model)) // len(model.examples))
    calibration = calibrator(staleness.as_stored(validation), stored, k, level)(_ALL, level)
    if is_stale:
        return calibration
    if model.has_classes:
        return max(calibration, calibrator(validation, again, k, level)(_ALL, level))
    # Each fit has its own unit of distance and its own k, so a row's difficulty is that under the stored one.
    _, in_again, in_stored = np.intersect1d(again.rows, stored.rows, return_indices=True)
    errors = (again.actual - again.predicted)[in_again]
    return calibration.widened(errors, votes_of(stored, in_stored), again.times[in_again], level)


def _calibrated(model: Model, k: int | None, coverage: float, workers: Workers) -> tuple[Calibration, int, bool]:
    """With the number of rows that were held out, and whether the model is stale."""
    if len(model.examples) < 2:
        return Calibration(np.inf), 0, False
    validation, wanted = _validation(model, workers), int(model.ks(k)[0])
    if k is not None or "k" not in model.definition.chosen or not validation.choose:
        k = wanted if model.definition.has_conditions else min(wanted, validation.largest_k)
    if validation.choose:
        both = model.cached(("held out twice", k), lambda: staleness.compared(validation, k))
        return _of_learned(validation, both, k, coverage), len(both.stored.rows), both.is_stale
    found = model.cached(("held out", k), lambda: scores.predictions(validation, k, scores.OWN))
    return calibrator(validation, found, k, coverage)(_ALL, coverage), round(found.times.sum()), False


def calibrate(model: Model, k: int | None, coverage: float, workers: Workers) -> Calibration:
    """It is worked out once for each version of the examples."""
    check_label(model.definition)
    try:
        calibration, held_out, is_stale = model.cached(
            ("calibration", k, coverage), lambda: _calibrated(model, k, coverage, workers)
        )
    except NothingToJudge:
        calibration, held_out, is_stale = Calibration(np.inf), 0, False
    if is_stale:
        staleness.warn_of_stale(model.definition)
    if model.options.order_by and not model.cached("has time order", lambda: has_time_order(model)):
        warn(
            f"Ranges are calibrated on examples that all have the same {model.options.order_by!r}, so they allow for "
            "no change over time. Add examples of other times."
        )
    calibration.warn_if_unbounded(held_out, coverage)
    return calibration
