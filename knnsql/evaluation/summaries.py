"""The rows of knn_evaluate, knn_confusion and knn_thresholds. A figure that is not defined is None."""

import math
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.evaluation.scores import Predictions, levels_of, score
from knnsql.evaluation.validation import Validation

# A metric, its label if it has one, and its value. It is a plain tuple, as there are three for every label.
type Figure = tuple[str, str | None, float | None]


class Cell(NamedTuple):
    actual: str
    predicted: str
    rows: int


class Threshold(NamedTuple):
    threshold: float
    flagged: int
    precision: float
    recall: float | None
    false_positive_rate: float | None


def defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def need_classes(validation: Validation, what: str) -> None:
    if not validation.has_classes:
        raise Error(
            f"{what} is for classes, but model {validation.model.definition.name!r} does regression. "
            "Use knn_evaluate, or fit with task := 'classify'."
        )


def guesses(validation: Validation, found: Predictions) -> Predictions:
    """The same rows, answered with their training part's mean, or its commonest class and its classes' shares."""
    predicted, squares = np.empty_like(found.predicted), np.empty(len(found.rows))
    outcomes, weights = validation.model.outcomes, validation.model.examples.weights
    for own, trained in validation.training_parts(found.rows):
        known, weight = outcomes[trained], None if weights is None else weights[trained]
        if validation.has_classes:
            total = len(known) if weight is None else weight.sum()
            shares = np.bincount(known, weight, validation.class_count) / total
            predicted[own], squares[own] = shares.argmax(), 1 + shares @ shares - 2 * shares[found.actual[own]]
        else:
            predicted[own] = np.average(known, weights=weight)
    return found._replace(predicted=predicted, squares=squares)


def of_classes(found: Predictions, classes: int) -> dict[str, float | None]:
    error, balanced, brier = (score(name, found, classes) for name in ("error", "balanced_error", "brier"))
    return {"error": error, "accuracy": 1 - error, "balanced_error": defined(balanced), "brier": defined(brier)}


def of_values(found: Predictions) -> dict[str, float | None]:
    error, mean = score("mse", found, 0), np.average(found.actual, weights=found.weight)
    variance = score("mse", found._replace(predicted=mean), 0) if np.ptp(found.actual) else 0.0
    r2 = 1 - error / variance if variance else float(error == 0)
    r2 = 0.0 if abs(r2) < 1e-9 else r2  # as for guessing the mean, but for rounding
    mae, bias = score("mae", found, 0), float(np.average(found.predicted - found.actual, weights=found.weight))
    with np.errstate(all="ignore"):
        relative = np.abs(found.predicted / found.actual - 1)
    return {
        "mse": error,
        "rmse": math.sqrt(error),
        "mae": mae,
        "mape": defined(np.average(relative, weights=found.weight)),
        "r2": defined(r2) if found.times.sum() > 1 else None,
        "bias": 0.0 if abs(bias) < 1e-9 * mae else bias,
    }


def by_class(classes: list[str], found: Predictions) -> list[Figure]:
    actual, predicted = (np.bincount(codes, found.weight, len(classes)) for codes in (found.actual, found.predicted))
    right = np.bincount(found.actual, found.weight * (found.actual == found.predicted), len(classes))
    wholes, seen = np.array([predicted, actual, (actual + predicted) / 2]), np.flatnonzero(actual + predicted)
    values = (right / np.where(right > 0, wholes, 1)).T[seen].ravel().tolist()
    labels = np.array(classes, object)[seen].repeat(3).tolist()
    return list(zip(["precision", "recall", "f1"] * len(seen), labels, values, strict=True))


def confusion(validation: Validation, found: Predictions) -> list[Cell]:
    """The pairs that occur, in the labels' order."""
    classes = validation.classes
    pairs, pair_of = np.unique(found.actual.astype(np.int64) * len(classes) + found.predicted, return_inverse=True)
    counted = zip(pairs.tolist(), np.bincount(pair_of, found.times).tolist(), strict=True)
    return [Cell(classes[pair // len(classes)], classes[pair % len(classes)], round(count)) for pair, count in counted]


def rarest_class(validation: Validation) -> int:
    sizes = np.bincount(validation.model.labels.codes)
    return len(sizes) - 1 - int(sizes[::-1].argmin())


def positive_class(validation: Validation, positive: object) -> int:
    """The class that is named, or else the model's own positive class or, of two, the rarer."""
    positive = validation.model.options.positive if positive is None else positive
    if positive is not None:
        return validation.model.labels.code_of(positive)
    if len(validation.model.labels.classes) > 2:
        raise Error(
            f"There are {len(validation.model.labels.classes):,} classes, so name the one to flag, "
            f"as in positive := {validation.classes[0]!r}."
        )
    return rarest_class(validation)


def thresholds(found: Predictions, positive: int) -> list[Threshold]:
    """What follows from flagging the rows whose probability is at least each one that occurs, lowest first."""
    levels, level = levels_of(found.probability_of(positive))
    hits, alarms = (
        np.bincount(level, found.weight * side)[::-1].cumsum()[::-1]
        for side in (found.actual == positive, found.actual != positive)
    )
    rates = ((counts / counts[0]).tolist() if counts[0] else [None] * len(levels) for counts in (hits, alarms))
    flagged = map(round, np.bincount(level, found.times)[::-1].cumsum()[::-1].tolist())
    return list(map(Threshold, levels.tolist(), flagged, (hits / (hits + alarms)).tolist(), *rates, strict=True))


def best_possible_error(nearest_error: float, classes: int) -> tuple[float, float]:
    """The range of the Bayes error R that Cover and Hart's R <= E <= R (2 - R c / (c - 1)) gives for a 1-NN error E."""
    chance = (classes - 1) / classes
    high = min(nearest_error, chance)
    return (chance * (1 - math.sqrt(1 - high / chance)) if chance else 0.0), high
