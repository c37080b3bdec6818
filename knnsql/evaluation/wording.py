"""Scores in words, for the terminal and for the report."""

import shlex
from collections.abc import Sequence

import numpy as np

from knnsql.evaluation.hindsight import InOrder
from knnsql.evaluation.judgement import Judgement
from knnsql.evaluation.summaries import Figure, positive_class
from knnsql.evaluation.validation import Validation

NAMES = {
    "error": "error",
    "balanced_error": "balanced error",
    "brier": "Brier score",
    "auc": "AUC",
    "mse": "mean squared error",
    "mae": "mean absolute error",
}
_CHANCE = " On this many rows, that could be chance."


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
    return f"class-weighted {NAMES[objective]}" if weighted else NAMES[objective]


def direction(objective: str) -> str:
    return f"{'higher' if objective == 'auc' else 'lower'} is better"


def beside_baseline(judgement: Judgement) -> list[tuple[str, str, str]]:
    """Each score's name, its value, and the baseline's."""
    return [
        (metric.replace("_", " "), shown(metric, judgement.scores[metric]), shown(metric, value))
        for metric, value in judgement.baseline_scores.items()
    ]


def in_order(found: InOrder) -> str:
    score, usual = shown(found.metric, found.score), shown(found.metric, found.usual)
    return (
        f"Tested in order of {found.date!r}, the {NAMES[found.metric]} is {score}, not {usual}. Expect that of rows "
        f"that are later than the examples, and fit with --order-by {shlex.quote(found.date)} to be judged that way."
    )


def by_label(figures: Sequence[Figure]) -> dict[str, dict[str, float | None]]:
    found: dict[str, dict[str, float | None]] = {}
    for metric, label, value in figures:
        if label is not None:
            found.setdefault(label, {})[metric] = value
    return found


def _against_cheapest_rule(judgement: Judgement, threshold: float) -> tuple[bool, str]:
    """A threshold t is right where a miss costs 1 - t and a false alarm t, so such a model is judged by that cost."""
    found = judgement.found
    positive, shares = positive_class(judgement.validation, None), found.weight / found.weight.sum()
    actual, flagged = found.actual == positive, found.predicted == positive
    rules: dict[str, np.ndarray | bool] = {"flagging nothing": False, "flagging everything": True}
    if judgement.rival:
        rules = {repr(judgement.rival): judgement.baseline.predicted == positive}
    cost = np.where(actual, 1 - threshold, threshold)
    rule = min(rules, key=lambda name: shares @ (cost * (actual != rules[name])))
    own, guess = cost * (actual != flagged), cost * (actual != rules[rule])
    gain = shares @ (guess - own)
    given = f"If a miss costs {1 / threshold - 1:.3g} false alarms, as the threshold implies, the model"
    if gain <= 0:
        return False, f"{given} is no better than {rule}."
    # A paired test, at two standard errors.
    clear = bool(gain**2 > 4 * (shares**2 / found.times) @ (guess - own - gain) ** 2)
    doubt = "" if clear else _CHANCE
    return clear, f"{given} costs {percent(gain / (shares @ guess))} less than {rule}.{doubt}"


def against_baseline(judgement: Judgement) -> tuple[bool, str]:
    """Whether the model clearly beats the baseline, and a sentence that says by how much."""
    validation, found, scores = judgement.validation, judgement.found, judgement.scores
    if (threshold := validation.model.options.threshold) is not None and 0 < threshold < 1:
        return _against_cheapest_rule(judgement, threshold)
    own, baseline = (scores[name + ("error" if validation.has_classes else "mse")] or 0.0 for name in ("", "baseline_"))
    guess = "always guessing the " + ("commonest class" if validation.has_classes else "average")
    guess = repr(judgement.rival) if judgement.rival else guess
    auc = 0.0 if judgement.rival else scores.get("auc") or 0.0
    ranks = f" It does rank the rows (AUC {auc:.2f}), so a threshold may still serve." if auc >= 0.7 else ""
    if own >= baseline:
        return False, f"The model is no better than {guess}.{ranks}"
    guessed = judgement.baseline.predicted
    if not validation.has_classes:
        # A paired test of the squared errors, at two standard errors. They are relative so that none overflows.
        misses = ((found.actual - answer) ** 2 / baseline for answer in (guessed, found.predicted))
        gain, rows = 1 - own / baseline, found.times.sum()
        variance = np.average((np.subtract(*misses) - gain) ** 2, weights=found.weight)
        clear, smaller = bool(gain**2 * (rows - 1) > 4 * variance), percent(1 - (own / baseline) ** 0.5)
        return clear, f"The model's typical miss is {smaller} smaller than that of {guess}.{'' if clear else _CHANCE}"
    # McNemar's test, at two standard errors: only the rows where just one of the two is right count.
    decisive = (found.weight**2 / found.times)[(found.predicted == found.actual) != (found.actual == guessed)].sum()
    clear = bool((baseline - own) * found.weight.sum() > 2 * decisive**0.5)
    doubt = "" if clear else _CHANCE + ranks
    if clear and auc and validation.model.options.objective == "auc":
        doubt = f" Its objective is to rank the rows, and there its AUC is {auc:.2f}, against 0.5."
    return clear, f"The model makes {percent(1 - own / baseline)} fewer mistakes than {guess}.{doubt}"
