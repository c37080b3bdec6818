"""Gathers a model's figures and charts, and fills the page with them. The template escapes every value."""

import datetime
from collections import Counter
from dataclasses import replace
from typing import Any

import jinja2
import numpy as np

from knnsql import __version__
from knnsql.evaluation import DEFAULT_MAX_K, metrics, scores, tuning, wording
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.tuning import Candidate, Importance
from knnsql.evaluation.validation import Validation
from knnsql.report import charts
from knnsql.report.regions import regions
from knnsql.search.neighbors import TIE

# The choice of k and the features' worth take many runs, so of more rows than this they judge a sample.
MOST_JUDGED = 50_000
MOST_CLASSES, MOST_FEATURES, MOST_DOTS, MOST_THRESHOLDS = 12, 15, 5_000, 9


def page(trial: Validation, k: int, objective: str, positive: str | None = None) -> str:
    """The whole report as HTML. `positive` is the class whose threshold is shown; by default the rarest."""
    model, name = trial.model, wording.objective_name(trial, objective)
    if positive is not None:
        metrics.need_classes(trial, "--positive")
    flagged = None
    if trial.has_classes:
        flagged = metrics.rarest_class(trial) if positive is None else metrics.positive_class(trial, positive)
    found = scores.verdicts(trial.portion(0.1), k)
    rows = metrics.evaluate(trial, found, k)
    if flagged is not None and not found.is_whole:
        found = scores.verdicts(trial.portion(0), k, hold=flagged)
    overall = wording.overall(rows)
    sampled = replace(trial, most=MOST_JUDGED)
    candidates = tuning.tune(sampled.portion(0.4), objective, max(DEFAULT_MAX_K, min(2 * k, 200)))
    worth = [row for row in tuning.importance(sampled.portion(0.4), objective, k) if row.importance is not None]
    if objective == "mse":
        name, (candidates, worth) = "typical miss", _roots(candidates, worth)
    names, values = [row.feature for row in worth], [row.importance for row in worth]
    ranked = list(dict.fromkeys(names + model.definition.feature_names))
    mapped = regions(model, ranked, k, trial.workers)
    classes = model.examples.class_texts.to_pylist() if trial.has_classes else None
    parts = _of_values(trial, found) if flagged is None else _of_classes(trial, found, rows, flagged)
    return _template().render(
        version=__version__,
        today=datetime.date.today(),
        model=model,
        options=model.options,
        trial=trial,
        k=k,
        overall=overall,
        verdict=wording.against_baseline(trial, found, overall),
        beside=wording.beside_baseline(trial, found, overall),
        objective=objective,
        objective_name=name,
        direction=wording.direction(objective),
        sample=MOST_JUDGED if trial.method.name == "loo" and len(model.examples) > MOST_JUDGED else None,
        best=tuning.best_of(candidates),
        in_use=next((one for one in candidates if one[:2] == (k, model.options.weights)), None),
        at_end=tuning.is_at_end(candidates, trial),
        by_k=charts.by_k(candidates, objective, name, (k, model.options.weights)),
        worth=worth,
        most_features=MOST_FEATURES,
        importance=worth and charts.importance(names[:MOST_FEATURES], values[:MOST_FEATURES], objective, name),
        mapped=mapped,
        decision_map=mapped and charts.decision_map(mapped, classes, model.options.label),
        **parts,
    )


def _roots(candidates: list[Candidate], worth: list[Importance]) -> tuple[list[Candidate], list[Importance]]:
    """Squared errors in the label's own units, which a reader can picture."""
    pairs = ((name, without or 0.0, rise or 0.0) for name, without, rise in worth)
    return (
        [candidate._replace(score=candidate.score**0.5) for candidate in candidates],
        [Importance(name, without**0.5, without**0.5 - max(without - rise, 0) ** 0.5) for name, without, rise in pairs],
    )


def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("knnsql.report", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        amount=wording.amount,
        percent=wording.percent,
        whole=lambda count: f"{count:,.0f}",
        score=lambda value, metric: wording.shown(metric, value),
    )
    return environment.get_template("page.html")


def _of_values(trial: Validation, found: Predictions) -> dict[str, Any]:
    chances = found.weight / found.weight.sum()
    some: Any = slice(None)
    if len(chances) > MOST_DOTS:
        some = np.random.default_rng(0).choice(len(chances), MOST_DOTS, replace=False, p=chances)
    scatter = charts.predicted_against_actual(found.actual[some], found.predicted[some], trial.model.options.label)
    return {"scatter": scatter, "dots": MOST_DOTS if len(chances) > MOST_DOTS else None}


def _rounded_down(share: float) -> float:
    """To the digits that are shown, so that the threshold as printed still flags its rows."""
    scale = 10 ** max(3, 1 - np.floor(np.log10(share)))
    return float(np.floor(share * scale + 1e-6) / scale)


def _of_classes(trial: Validation, found: Predictions, rows: list[metrics.Figure], flagged: int) -> dict[str, Any]:
    cells, by_label = metrics.confusion(trial, found), wording.by_label(rows)
    sizes = Counter[str]()
    for cell in cells:
        sizes[cell.actual] += cell.rows
    thresholds = metrics.thresholds(found, flagged)
    levels = np.array([row.threshold for row in thresholds])
    # The scale ends at a round number past the highest probability, which for a rare class may be small.
    ends = [digit / 10**power for power in range(12) for digit in (5, 2, 1)][2:]
    end = min(one for one in ends if one * (1 + TIE) >= (levels[-1] or 1))
    # Where each tenth of the scale falls, or every threshold if they are few.
    tenths = end * np.arange(1, 10) / 10
    places = np.searchsorted(levels, tenths * (1 - TIE))
    picked = [(level, thresholds[at]) for level, at in zip(tenths.tolist(), places, strict=True) if at < len(levels)]
    if len(levels) <= MOST_THRESHOLDS:
        picked = [(_rounded_down(row.threshold), row) for row in thresholds if row.threshold]

    # The bound is for the plain rule that asks one nearest neighbour, taken at random from any that tie.
    plain = replace(trial.model.options, class_weights=None, ties="share")
    nearest = scores.verdicts(trial.of(trial.model.with_options(plain, trial.workers)).portion(0.1), 1, scores.OWN)
    nearest_error = float(np.average(1 - nearest.own, weights=nearest.weight))
    return {
        "by_label": by_label,
        "sizes": sizes,
        "counts": {cell[:2]: cell.rows for cell in cells} if len(by_label) <= MOST_CLASSES else None,
        "mistakes": sorted((c for c in cells if c.actual != c.predicted), key=lambda c: -c.rows)[:MOST_CLASSES],
        "positive": trial.classes[flagged],
        "thresholds": picked,
        "trade_off": charts.trade_off(thresholds, trial.classes[flagged], end),
        "nearest_error": nearest_error,
        "bound": metrics.best_possible_error(nearest_error, len(trial.classes)),
    }
