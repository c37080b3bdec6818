"""Learns each feature's significance: a search along one axis at a time, judged on held-out examples.

Wrong answers change in jumps and are few, so classes are guided by the Brier score. A step is taken only when it
gains more than chance would give, which keeps the search from fitting the sample.
"""

import numpy as np

from knnsql.errors import Error
from knnsql.evaluation import scores, splits
from knnsql.evaluation.validation import Validation
from knnsql.model.model import Model
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.scaling import statistics
from knnsql.parallel import Workers
from knnsql.search.neighbors import TIE

# The sample: examples, values in their matrix, and examples that are judged by the others.
MOST_EXAMPLES, MOST_VALUES, MOST_JUDGED = 25_000, 1_000_000, 4_000
# The factors that each round tries on each feature. Large factors come first: a feature may help only once it
# dominates the distance.
ROUNDS = ((1024, 16, 1 / 16, 4), (4, 1 / 4), (4, 1 / 4), (2, 1 / 2))
# No new round begins after this many tries.
MOST_TRIES = 400
# The fewest standard errors that a step must gain. The luckiest of n tries gains about sqrt(2 log n) by chance.
EVIDENCE = 2.0
# The share of the loss that may be given up in all, to switch off features that have fallen far behind.
TOLERANCE = 0.03
LIMIT = 2.0**200


class _Search:
    def __init__(self, model: Model, k: int, objective: str, workers: Workers) -> None:
        width = model.examples.matrix.shape[1]
        rows, _ = splits.sample(model.outcomes, max(min(MOST_EXAMPLES, MOST_VALUES // width), 1000, 4 * k))
        self.model, self.workers = model.trained_on(rows, workers), workers
        self.k, self.guide = k, "brier" if model.has_classes else objective
        self.by_class = np.ones(len(self.model.examples))
        if model.has_classes:
            option = "balanced" if objective == "balanced_error" else model.options.class_weights
            self.by_class = self.model.labels.class_weights(option)[self.model.outcomes]
        self.tried: set[bytes] = set()
        self.values = np.ones(len(model.definition.features))
        self.evidence = max(EVIDENCE, np.sqrt(2 * np.log(len(self.values) * sum(map(len, ROUNDS)))))
        self.losses = self._losses(self.values)

    def _losses(self, values: np.ndarray) -> np.ndarray:
        """Each judged row's weighted loss. They are infinite if cosine would lose examples as zero vectors."""
        significance = dict(zip(self.model.definition.feature_names, values, strict=True))
        try:
            model = self.model.with_options(self.workers, significance=significance)
        except Error:
            return np.array([np.inf])
        if len(model.examples) != len(self.model.examples):
            return np.array([np.inf])
        validation = Validation.for_choices(model, self.workers, MOST_JUDGED)
        found, lost = (
            scores.predictions(validation, min(self.k, validation.largest_k), scores.OWN),
            np.zeros(len(model.examples)),
        )
        lost[found.rows] = scores.losses(self.guide, found, 0) * found.weight / found.times
        rows, stand_ins, times = validation.represented()
        return lost[stand_ins] * times * self.by_class[rows]

    def step(self, values: np.ndarray, simpler: bool = False) -> bool:
        """Move to this significance if it clearly gains or, when it is simpler, if it loses next to nothing."""
        if not values.any() or (values.tobytes() in self.tried and not simpler):
            return False
        self.tried.add(values.tobytes())
        losses = self._losses(values)
        if np.isinf(losses).any():
            return False
        if np.isfinite(self.losses).all():
            unit = max(self.losses.mean(), losses.mean()) or 1
            gains = (self.losses - losses) / unit
            error = gains.std() / len(gains) ** 0.5
            if gains.mean() <= (-max(error, TOLERANCE / len(values)) if simpler else self.evidence * error + TIE):
                return False
        self.values, self.losses = values, losses
        return True

    def multiplied(self, feature: int, factor: float) -> np.ndarray:
        values = self.values.copy()
        values[feature] = factor and np.clip(values[feature] * factor, 1 / LIMIT, LIMIT)
        return values

    def standardising(self) -> np.ndarray:
        """The powers of two that put unscaled numbers on one scale."""
        metric, features = self.model.metric, self.model.definition.features
        matrix = metric.scaler.imputed(self.model.examples.matrix[:, : metric.distance.width])
        deviation = statistics(matrix, self.workers).deviation
        values = np.ones(len(features))
        for j, (feature, at) in enumerate(zip(features, metric.distance.slices, strict=True)):
            spread = deviation[at].mean() / (DAY if feature.kind == "date" else 1)
            if feature.scale == "none" and not feature.is_coded and spread > 0:
                power = 1 if metric.power == np.inf else metric.power
                values[j] = 2.0 ** np.clip(np.round(-power * np.log2(spread)), -200, 200)
        return values


def learn(model: Model, k: int, objective: str, workers: Workers) -> dict[str, float]:
    """The significance of each feature, for a model that has none set. The same examples give the same answer."""
    names = model.definition.feature_names
    if len(names) == 1:
        return {names[0]: 1.0}
    search = _Search(model, k, objective, workers)
    search.step(search.standardising())
    for factors in ROUNDS:
        if len(search.tried) > MOST_TRIES:
            break
        for j in range(len(names)):
            for factor in factors:
                if search.step(search.multiplied(j, factor)):
                    while search.step(search.multiplied(j, factor)):
                        pass
                    break
    for j in np.argsort(search.values, kind="stable").tolist():
        search.step(search.multiplied(j, 0), simpler=search.values[j] * 16 <= search.values.max())
    return dict(zip(names, search.values.tolist(), strict=True))
