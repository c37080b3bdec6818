"""Settles k := 'auto' and significance := 'auto'."""

import logging
from dataclasses import replace

from knnsql.evaluation import feature_weights, tuning
from knnsql.evaluation.scores import objective_of
from knnsql.evaluation.validation import Validation
from knnsql.model.model import Model
from knnsql.options import WEIGHTS
from knnsql.parallel import Workers

# Of more examples than this, a sample is judged, each still by all the others.
MOST_JUDGED = 100_000
# The k under which significance is learnt when k is still to be chosen.
LEARNING_K = 10


def settled(model: Model, workers: Workers, choose_weights: bool = False) -> Model:
    """The model with no `auto` in its options. With `choose_weights`, the weighting is chosen along with k."""
    options, objective = model.options, objective_of(model.options)
    if options.significance == "auto":
        model = model.with_options(replace(options, significance=_significance(model, objective, workers)), workers)
    if options.k != "auto":
        return model
    if len(model.examples) == 1:
        return model.with_options(replace(model.options, k=1), workers)
    trial = Validation(model, workers, most=MOST_JUDGED)
    candidates = tuning.tune(trial, objective, weightings=WEIGHTS if choose_weights else [options.weights])
    best = tuning.best_of(candidates)
    return model.with_options(replace(model.options, k=best.k, weights=best.weights), workers)


def _significance(model: Model, objective: str, workers: Workers) -> dict[str, float]:
    """What the search finds, unless the objective itself is better with every feature alike."""
    options, alike = model.options, dict.fromkeys(model.definition.feature_names, 1.0)
    k = min(LEARNING_K if options.k == "auto" else options.k, len(model.examples) - 1)
    if not k:
        return alike
    if model.examples.matrix.size > 50_000:
        logging.getLogger("knnsql").info("Learning the significance of %d features.", len(alike))
    learnt = feature_weights.learn(model, k, objective, workers)
    if learnt == alike:
        return alike
    before, after = (
        tuning.scored(Validation(one, workers, most=MOST_JUDGED), objective, [(k, options.weights)])[0]
        for one in (model, model.with_options(replace(options, significance=learnt), workers))
    )
    return learnt if tuning.loss(objective, after) <= tuning.loss(objective, before) else alike
