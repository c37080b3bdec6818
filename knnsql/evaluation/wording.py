"""Scores in words, for the terminal and for the report."""

from collections.abc import Mapping, Sequence

import numpy as np

from knnsql.evaluation.metrics import Figure, guesses, guessing
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import Validation

NAMES = {
    "error": "error",
    "balanced_error": "balanced error",
    "brier": "Brier score",
    "auc": "AUC",
    "mse": "mean squared error",
    "mae": "mean absolute error",
}


def amount(value: float | None) -> str:
    """About four digits, with no exponent at everyday sizes."""
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def percent(value: float | None) -> str:
    """A share. One that is not quite 0 or 1 is never rounded to it."""
    if value is None:
        return "n/a"
    return f"{value * 100:.2g}%" if 0 < value < 0.01 else "over 99.9%" if 0.999 < value < 1 else f"{value:.1%}"


def shown(metric: str, value: float | None) -> str:
    return percent(value) if metric.endswith(("error", "accuracy", "mape", "coverage")) else amount(value)


def objective_name(validation: Validation, objective: str) -> str:
    weighted = validation.model.options.class_weights is not None and objective in ("error", "brier")
    return "class-weighted " * weighted + NAMES[objective]


def direction(objective: str) -> str:
    return f"{'higher' if objective == 'auc' else 'lower'} is better"


def beside_baseline(
    validation: Validation, found: Predictions, scores: Mapping[str, float | None]
) -> list[tuple[str, str, str]]:
    """Each score's name, its value, and its value for a model that only guesses."""
    return [
        (metric.replace("_", " "), shown(metric, scores[metric]), shown(metric, guess))
        for metric, guess in guessing(validation, found).items()
    ]


def overall(figures: Sequence[Figure]) -> dict[str, float | None]:
    return {metric: value for metric, label, value in figures if label is None}


def by_label(figures: Sequence[Figure]) -> dict[str, dict[str, float | None]]:
    found: dict[str, dict[str, float | None]] = {}
    for metric, label, value in figures:
        if label is not None:
            found.setdefault(label, {})[metric] = value
    return found


def against_baseline(
    validation: Validation, found: Predictions, scores: Mapping[str, float | None]
) -> tuple[bool, str]:
    """Whether the model clearly beats guessing, and a sentence that says by how much."""
    own, baseline = (scores[name + ("error" if validation.has_classes else "mse")] or 0.0 for name in ("", "baseline_"))
    guess = "always guessing the " + ("commonest class" if validation.has_classes else "average")
    auc = scores.get("auc") or 0.0
    ranks = f" It does rank the rows (AUC {auc:.2f}), so a threshold may still serve." * (auc >= 0.7)
    if own >= baseline:
        return False, f"The model is no better than {guess}.{ranks}"
    chance, guessed = " On this many rows, that could be chance.", guesses(validation, found).predicted
    if not validation.has_classes:
        # A paired test of the squared errors, at two standard errors. They are relative so that none overflows.
        misses = ((found.actual - answer) ** 2 / baseline for answer in (guessed, found.predicted))
        gain, rows = 1 - own / baseline, found.times.sum()
        variance = np.average((np.subtract(*misses) - gain) ** 2, weights=found.weight)
        clear, smaller = bool(gain**2 * (rows - 1) > 4 * variance), percent(1 - (own / baseline) ** 0.5)
        return clear, f"The model's typical miss is {smaller} smaller than that of {guess}.{chance * (not clear)}"
    # McNemar's test, at two standard errors: only the rows where just one of the two is right count.
    decisive = (found.weight**2 / found.times)[(found.predicted == found.actual) != (found.actual == guessed)].sum()
    clear = bool((baseline - own) * found.weight.sum() > 2 * decisive**0.5)
    doubt = "" if clear else chance + ranks
    if clear and auc and validation.model.options.objective == "auc":
        doubt = f" Its objective is to rank the rows, and there its AUC is {auc:.2f}, against 0.5."
    return clear, f"The model makes {percent(1 - own / baseline)} fewer mistakes than {guess}.{doubt}"
