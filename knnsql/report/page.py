"""Gathers a model's figures and charts, and fills the page with them. The template escapes every value."""

import datetime
from collections import Counter
from dataclasses import replace
from typing import Any

import jinja2
import numpy as np

from knnsql import __version__
from knnsql.evaluation import autotune, importance, scores, summaries, tuning, wording
from knnsql.evaluation.hindsight import much_worse_in_order
from knnsql.evaluation.importance import Importance
from knnsql.evaluation.judgement import Judgement
from knnsql.evaluation.method import Method
from knnsql.evaluation.rival import Rival
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.tuning import Candidate
from knnsql.evaluation.validation import Split, Validation
from knnsql.learned.effects import Effects
from knnsql.model.model import Model
from knnsql.options import DEFAULT_MAX_K
from knnsql.report import charts, timeline
from knnsql.report.curves import panels
from knnsql.report.regions import regions
from knnsql.report.reliability import reliability
from knnsql.search.neighbors import TIE

# The choice of k and the features' worth take many runs, so of more rows than this they judge a sample.
# A learned distance has some hundreds of voters and six weightings, so its sample is smaller.
MOST_JUDGED, MOST_JUDGED_LEARNED = 50_000, 8_000
# The chart of k goes to twice the k in use, but no farther than the largest that a learned distance chooses.
LARGEST_K = 256
MOST_CLASSES, MOST_FEATURES, MOST_DOTS, MOST_THRESHOLDS = 12, 15, 5_000, 9
# Of the range that a chart over time draws, unless another is asked for.
COVERAGE = 0.9


def page(
    validation: Validation,
    given_k: int | None,
    given_objective: object,
    positive: str | None = None,
    coverage: float | None = None,
    rival: Rival | None = None,
) -> str:
    """The whole report as HTML. `positive` is the class whose threshold is shown; by default the rarest."""
    model = validation.model
    objective, k = scores.objective_of(model.options, given_objective), int(model.ks(given_k)[0])
    smooth = importance.default_objective(model.options, given_objective)
    if model.definition.learned or model.options.threshold is not None:
        # A learned k is chosen by this score. Under a threshold, counting errors favours k = 1, which ignores it.
        objective = smooth
    name, smooth_name = (wording.objective_name(validation, one) for one in (objective, smooth))
    flagged = _flagged_class(validation, model.options.positive if positive is None else positive)
    time_column = timeline.time_column(validation)
    if time_column and not validation.has_classes:
        coverage = coverage or COVERAGE
    judgement = Judgement.of(validation.portion(0.1), given_k, coverage, rival)
    overall = {"rows": judgement.size, "unscored": validation.unscored(judgement.size) - judgement.earliest}
    in_order = much_worse_in_order(judgement)
    most = MOST_JUDGED_LEARNED if model.definition.learned else MOST_JUDGED
    sampled = _sampled(validation, most)
    tuned = _on_own_examples(validation, most) if validation.test else sampled
    candidates = _candidates(tuned, objective, k)
    worth = [row for row in importance.importance(sampled.portion(0.4), smooth, given_k) if row.importance is not None]
    if objective == "mse":
        name = smooth_name = "typical miss"
        candidates, worth = _roots(candidates, worth)
    ranked = list(dict.fromkeys([row.feature for row in worth] + model.definition.feature_names))
    mapped = regions(model, ranked, k, validation.workers)
    classes = model.labels.texts.to_pylist() if validation.has_classes else None
    parts = _of_values(validation, judgement.found) if flagged is None else _of_classes(validation, judgement, flagged)
    return _template().render(
        version=__version__,
        today=datetime.date.today(),
        model=model,
        options=model.options,
        validation=validation,
        k=given_k or model.options.k,
        tuned=tuned,
        smooth=smooth,
        smooth_name=smooth_name,
        overall=overall | judgement.scores,
        earliest=judgement.earliest,
        rival=judgement.rival,
        baseline_r2=judgement.baseline_scores.get("r2"),
        coverage=coverage,
        in_order=in_order and wording.in_order(in_order),
        over_time=time_column and timeline.over_time(judgement, time_column, flagged),
        verdict=wording.against_baseline(judgement),
        beside=(beside := wording.beside_baseline(judgement)),
        guessing={name: guess for name, _, guess in beside},
        objective=objective,
        objective_name=name,
        direction=wording.direction(objective),
        sample=most if tuned.most or tuned.given_splits else None,
        best=tuning.best_of(candidates),
        in_use=next((one for one in candidates if one[:2] == (k, model.options.weights)), None),
        at_end=tuning.is_at_end(candidates, tuned),
        by_k=charts.by_k(candidates, objective, name, (k, model.options.weights)),
        worth=worth,
        most_features=MOST_FEATURES,
        importance=worth and charts.importance(worth[:MOST_FEATURES], smooth, smooth_name),
        mapped=mapped,
        decision_map=mapped and charts.decision_map(mapped, classes, model.options.label),
        learned=(effects := Effects.of(model.metric, parts.get("positive"))) and _of_effects(model, effects),
        **parts,
    )


def _flagged_class(validation: Validation, positive: str | None) -> int | None:
    """The code of the class whose threshold is shown. A regression has none."""
    if positive is None:
        return summaries.rarest_class(validation) if validation.has_classes else None
    summaries.need_classes(validation, "--positive")
    return summaries.positive_class(validation, positive)


def _sampled(validation: Validation, most: int) -> Validation:
    """One that judges about `most` rows at most. Its training parts are the same, and so is what they have learned."""
    held_out, outcome = sum(len(split.held_out) for split in validation.splits), validation.outcome
    if held_out <= most or validation.test:
        return validation
    if not validation.refits:
        return replace(validation, most=most)
    splits = []
    for split in validation.splits:
        # Evenly spaced in order of the label, so that each class keeps its share.
        rows = np.random.default_rng(0).permutation(split.held_out)
        rows = rows[np.argsort(outcome[rows], kind="stable")]
        places = np.linspace(0, len(rows) - 1, max(2, len(rows) * most // held_out)).round().astype(np.intp)
        splits.append(Split(np.unique(rows[places]), split.training(len(outcome))))
    return replace(validation, given_splits=splits)


def _on_own_examples(validation: Validation, most: int) -> Validation:
    """For choosing k, which would flatter itself if it were chosen on the test rows."""
    model = validation.model
    own = autotune.validation_of(model, Method.checked({}, model.definition), validation.workers)
    return _sampled(replace(own, advance=validation.advance), most)


def _candidates(validation: Validation, objective: str, k: int) -> list[Candidate]:
    """The points of the chart of k, around the `k` that is in use."""
    max_k, only = max(DEFAULT_MAX_K, min(2 * k, LARGEST_K)), None
    if validation.model.definition.learned:
        # The score changes slowly with a large k, so a learned distance tries a few, evenly spaced in their logarithm.
        only = {k, *np.geomspace(1, max_k, 20).round().astype(int).tolist()}
    return tuning.tune(validation.portion(0.4), objective, max_k, only=only)


def _of_effects(model: Model, effects: Effects) -> dict[str, Any]:
    """All curves have one scale, so that a small effect looks small."""
    found = panels(model, effects)
    drawn = np.concatenate([[0.0], *(np.ravel(part) for p in found for part in (p.effects, p.gap) if part is not None)])
    margin = np.ptp(drawn) / 12 or 0.1
    ends = drawn.min() - margin, drawn.max() + margin
    charted = effects.main or list(effects.weights)[:1]
    return {
        "weights": effects.weights,
        "main": effects.main,
        "chart": charts.feature_weights({name: effects.weights[name] for name in charted}),
        "scale": effects.scale,
        "colours": charts.PALETTE,
        "curves": [(panel, charts.effect_curve(panel, effects.scale, ends)) for panel in found],
    }


def _roots(candidates: list[Candidate], worth: list[Importance]) -> tuple[list[Candidate], list[Importance]]:
    """Squared errors in the label's own units, which a reader can picture."""
    rooted = []
    for name, without, rise, error in worth:
        root, root_with = (without or 0.0) ** 0.5, max((without or 0.0) - (rise or 0.0), 0) ** 0.5
        rooted.append(Importance(name, root, root - root_with, error and error / (2 * root or 1)))
    return [candidate._replace(score=candidate.score**0.5) for candidate in candidates], rooted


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


def _of_values(validation: Validation, found: Predictions) -> dict[str, Any]:
    chances = found.weight / found.weight.sum()
    some: Any = slice(None)
    if len(chances) > MOST_DOTS:
        some = np.random.default_rng(0).choice(len(chances), MOST_DOTS, replace=False, p=chances)
    scatter = charts.predicted_against_actual(found.actual[some], found.predicted[some], validation.model.options.label)
    return {"scatter": scatter, "dots": MOST_DOTS if len(chances) > MOST_DOTS else None}


def _rounded_down(share: float) -> float:
    """To the digits that are shown, so that the threshold as printed still flags its rows."""
    scale = 10 ** max(3, 1 - np.floor(np.log10(share)))
    return float(np.floor(share * scale + 1e-6) / scale)


def _with_probabilities(judgement: Judgement, flagged: int) -> Predictions:
    """The judged rows, searched again if the probabilities of the `flagged` class were not held."""
    found = judgement.found
    if found.is_whole:
        return found
    again = scores.predictions(judgement.validation.portion(0), judgement.k, hold=flagged)
    # A rival may have left some rows out.
    order = np.argsort(again.rows)
    at = order[np.searchsorted(again.rows, found.rows, sorter=order)]
    return again.take(at)._replace(times=found.times, weight=found.weight)


def _of_classes(validation: Validation, judgement: Judgement, flagged: int) -> dict[str, Any]:
    found = _with_probabilities(judgement, flagged)
    cells, by_label = summaries.confusion(validation, found), wording.by_label(judgement.figures())
    sizes = Counter[str]()
    for cell in cells:
        sizes[cell.actual] += cell.rows
    thresholds = summaries.thresholds(found, flagged)
    levels = np.array([row.threshold for row in thresholds])
    options, label = validation.model.options, validation.classes[flagged]
    is_stored = options.threshold is not None and flagged == summaries.positive_class(validation, None)
    stored = options.threshold if is_stored else None
    # The scale ends at a round number past the highest probability, which for a rare class may be small.
    ends = [digit / 10**power for power in range(12) for digit in (5, 2, 1)][2:]
    end = min(one for one in ends if one * (1 + TIE) >= (max(levels[-1], stored or 0) or 1))
    # Where each tenth of the scale falls, or every threshold if they are few.
    tenths = end * np.arange(1, 10) / 10
    places = np.searchsorted(levels, tenths * (1 - TIE))
    picked = [(level, thresholds[at]) for level, at in zip(tenths.tolist(), places, strict=True) if at < len(levels)]
    if len(levels) <= MOST_THRESHOLDS:
        picked = [(_rounded_down(row.threshold), row) for row in thresholds if row.threshold]
    if stored is not None:
        at = np.searchsorted(levels, stored - TIE)
        in_use = thresholds[at] if at < len(levels) else summaries.Threshold(stored, 0, np.nan, 0.0, 0.0)
        picked = sorted([*(pair for pair in picked if abs(pair[0] - stored) > TIE), (stored, in_use)])

    # The bound is for the plain rule that asks one nearest neighbour, taken at random from any that tie.
    plain = validation.changed(lambda model: model.with_options(validation.workers, class_weights=None, ties="share"))
    assert plain
    nearest = scores.predictions(plain.portion(0.1), 1, scores.OWN)
    nearest_error = float(np.average(1 - nearest.own, weights=nearest.weight))
    return {
        "by_label": by_label,
        "sizes": sizes,
        "counts": {cell[:2]: cell.rows for cell in cells} if len(by_label) <= MOST_CLASSES else None,
        "mistakes": sorted((c for c in cells if c.actual != c.predicted), key=lambda c: -c.rows)[:MOST_CLASSES],
        "positive": label,
        "stored": stored,
        "thresholds": picked,
        "trade_off": charts.trade_off(thresholds, label, end, stored),
        "calibration": charts.calibration(reliability(found, flagged, end), label, end),
        "nearest_error": nearest_error,
        "bound": summaries.best_possible_error(nearest_error, len(validation.classes)),
    }
