"""What a model chooses from its examples: k, the weighting, the significance or the whole distance."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from knnsql.evaluation import feature_weights, staleness, tuning
from knnsql.evaluation.copies import copy_groups, originals
from knnsql.evaluation.external import TestSet
from knnsql.evaluation.method import Method
from knnsql.evaluation.scores import objective_of
from knnsql.evaluation.validation import Validation
from knnsql.learned.metric import Learned
from knnsql.model.model import Model, check_label
from knnsql.notices import log
from knnsql.options import DEFAULT_MAX_K, MAX_K
from knnsql.parallel import Workers
lazy from knnsql.learned.fit import learn

# Of more examples than this, a sample is judged, each still by all the others.
MOST_JUDGED = 100_000
# The k under which significance is learned when k is still to be chosen.
LEARNING_K = 10

type Progress = Callable[[float], None]


def validation_of(model: Model, method: Method, workers: Workers, test: TestSet | None = None) -> Validation:
    """A validation that never flatters: each training part makes the model's choices for itself, unless it is stale."""
    check_label(model.definition)
    return staleness.believable(Validation(model, workers, method, test, choose=chosen_again))


def chosen_again(model: Model, workers: Workers) -> Model:
    return _choose(model, workers, lambda share: None)


def chosen_at_fit(model: Model, given: Mapping[str, Any], workers: Workers, progress: Progress) -> Model:
    """The model with no `auto` in its options, and a record of what was chosen. `given` are the user's own options."""
    options, learns = model.options, isinstance(model.metric, Learned)
    chooses_k = options.k == "auto" or (learns and given.get("k") is None)
    choices = {
        "metric": learns,
        "significance": options.significance == "auto",
        "k": chooses_k,
        "weights": (learns or chooses_k) and given.get("weights") is None,
    }
    definition = replace(model.definition, chosen=tuple(name for name, is_chosen in choices.items() if is_chosen))
    if (learns or choices["significance"]) and model.examples.matrix.size > 50_000:
        log.info("Learning the %s of %d features.", "distance" if learns else "significance", len(definition.features))
    return _choose(model.redefined(definition, workers), workers, progress)


def _choose(model: Model, workers: Workers, progress: Progress) -> Model:
    chosen, objective = model.definition.chosen, objective_of(model.options)
    if "metric" in chosen:
        return _learned(model, workers, progress)
    if "significance" in chosen:
        model = model.with_options(workers, significance=None)
        model = model.with_options(workers, significance=_significance(model, objective, workers))
    if "k" not in chosen:
        return model
    if len(model.examples) == 1:
        return model.with_options(workers, k=1)
    max_k = max(DEFAULT_MAX_K, model.options.k if isinstance(model.options.k, int) else 0)
    weightings = None if "weights" in chosen else [model.options.weights]
    best = tuning.best_of(
        tuning.tune(Validation.for_choices(model, workers, MOST_JUDGED), objective, max_k, weightings)
    )
    return model.with_options(workers, k=best.k, weights=best.weights)


def _learned(model: Model, workers: Workers, progress: Progress) -> Model:
    assert isinstance(model.metric, Learned)
    definition, examples, width = model.definition, model.examples, model.metric.distance.width
    # Copies would predict each other, so it learns from one of each. They still take places among the k.
    rows, groups, weights = originals(model), copy_groups(model), examples.weights
    if groups is not None and weights is not None:
        weights = np.bincount(groups, weights) / np.bincount(groups)
    copies = len(examples) / len(rows)
    given_k = None if "k" in definition.chosen or model.options.k == "all" else math.ceil(model.options.k / copies)
    distance, k = learn(
        model.metric.inputs(examples.matrix[rows, :width]),
        model.encoding.categories()[:width],
        model.outcomes[rows],
        len(model.labels.classes) if model.has_classes else 0,
        workers,
        weights,
        given_k,
        progress,
        model.times(order_by)[rows] if (order_by := model.options.order_by) else None,
    )
    values = {"k": min(round(k * copies), len(examples), MAX_K), "weights": "exponential"}
    definition = definition.with_options(**{name: values[name] for name in values.keys() & definition.chosen})
    # What the effects are on, for explanations: the table's classes and spread may change after the fit.
    label = {"classes": model.labels.texts.to_pylist()} if model.has_classes else {"deviation": model.outcomes.std()}
    learned = json.dumps(distance.to_json() | label, separators=(",", ":"))
    return model.redefined(replace(definition, learned=learned, learned_from=len(examples)), workers)


def _significance(model: Model, objective: str, workers: Workers) -> dict[str, float]:
    """What the search finds, unless the objective itself is better with every feature alike."""
    options, alike = model.options, dict.fromkeys(model.definition.feature_names, 1.0)
    # The search draws a sample, in which copies could no longer be told from chance.
    if copy_groups(model) is not None:
        model = model.trained_on(originals(model), workers)
    k = LEARNING_K if "k" in model.definition.chosen or options.k == "all" else options.k
    k = min(k, Validation.for_choices(model, workers, MOST_JUDGED).largest_k)
    if not k or (learned := feature_weights.learn(model, k, objective, workers)) == alike:
        return alike
    before, after = (
        tuning.scored(Validation.for_choices(one, workers, MOST_JUDGED), objective, [(k, options.weights)])[0]
        for one in (model, model.with_options(workers, significance=learned))
    )
    return learned if tuning.loss(objective, after) <= tuning.loss(objective, before) else alike
