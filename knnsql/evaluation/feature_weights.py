"""Learns each feature's significance: a search along one axis at a time, judged by leave-one-out.

Wrong answers change in jumps and are few, so classes are guided by the Brier score. A step is taken only when it
gains more than chance would give, which keeps the search from fitting the sample.
"""

from dataclasses import replace

import numpy as np

from knnsql.evaluation import scores, splits
from knnsql.evaluation.leave_one_out import Block, Leaving
from knnsql.evaluation.scores import Predictions
from knnsql.model.model import Model
from knnsql.model.predictor import Predictor
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.scaling import statistics
from knnsql.parallel import Workers
from knnsql.search.neighbors import TIE

# The sample: examples, values in their matrix, and examples that are judged by the others.
MOST_EXAMPLES, MOST_VALUES, MOST_JUDGED = 25_000, 1_000_000, 4_000
# The factors that each round tries on each feature. A leap finds what is only seen at close range.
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
        self.model, self.workers, self.has_classes = model, workers, model.options.task == "classify"
        outcome, width = splits.outcomes(model), model.examples.matrix.shape[1]
        rows, _ = splits.sample(outcome, max(min(MOST_EXAMPLES, MOST_VALUES // width), 1000, 4 * k))
        self.examples, self.outcome = model.examples.take(rows, self.has_classes), outcome[rows]
        self.rows, self.times = splits.sample(self.outcome, MOST_JUDGED, favour_rare=True)
        self.k, self.guide = k, "brier" if self.has_classes else objective
        self.weight = self.times
        if self.has_classes:
            option = "balanced" if objective == "balanced_error" else model.options.class_weights
            self.weight = self.times * self.examples.class_weights(option)[self.outcome[self.rows]]
        self.tried: set[bytes] = set()
        self.stretch = np.ones(len(model.definition.features))
        self.evidence = max(EVIDENCE, np.sqrt(2 * np.log(len(self.stretch) * sum(map(len, ROUNDS)))))
        self.losses = self._losses(self.stretch)

    def _losses(self, stretch: np.ndarray) -> np.ndarray:
        """Each judged row's weighted loss. They are infinite if cosine would lose examples as zero vectors."""
        model = self.model
        options = replace(model.options, significance=dict(zip(model.definition.feature_names, stretch, strict=True)))
        predictor = Predictor(model.encoding, options, self.examples, model.metric, self.workers)
        lost = np.full(len(self.outcome), np.inf)
        if len(predictor.examples) < len(self.examples):
            return lost[self.rows]

        def judge(block: Block) -> None:
            found = Predictions.of(block, self.outcome, self.k, scores.OWN)
            lost[block.rows] = scores.losses(self.guide, found, 0)

        leaving = Leaving(predictor)
        leaving.judge(self.rows, self.times, self.k, judge, self.workers)
        return lost[leaving.stand_ins(self.rows)] * self.weight

    def step(self, stretch: np.ndarray, simpler: bool = False) -> bool:
        """Move to this stretching if it clearly gains or, when it is simpler, if it loses next to nothing."""
        if not stretch.any() or (stretch.tobytes() in self.tried and not simpler):
            return False
        self.tried.add(stretch.tobytes())
        losses = self._losses(stretch)
        if np.isinf(losses).any():
            return False
        if np.isfinite(self.losses).all():
            unit = max(self.losses.mean(), losses.mean()) or 1
            gains = (self.losses - losses) / unit
            error = gains.std() / len(gains) ** 0.5
            if gains.mean() <= (-max(error, TOLERANCE / len(stretch)) if simpler else self.evidence * error + TIE):
                return False
        self.stretch, self.losses = stretch, losses
        return True

    def times_by(self, feature: int, factor: float) -> np.ndarray:
        stretch = self.stretch.copy()
        stretch[feature] = factor and np.clip(stretch[feature] * factor, 1 / LIMIT, LIMIT)
        return stretch

    def standardising(self) -> np.ndarray:
        """The powers of two that put unscaled numbers on one scale."""
        geometry, features = self.model.predictor.geometry, self.model.definition.features
        deviation = statistics(geometry.imputed(self.examples.matrix), self.workers).deviation
        stretch = np.ones(len(features))
        for j, (feature, place) in enumerate(zip(features, self.model.encoding.places, strict=True)):
            spread = deviation[place].mean() / (DAY if feature.kind == "date" else 1)
            if feature.scale == "none" and feature.kind != "category" and spread > 0:
                power = 1 if geometry.power == np.inf else geometry.power
                stretch[j] = 2.0 ** np.clip(np.round(-power * np.log2(spread)), -200, 200)
        return stretch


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
                if search.step(search.times_by(j, factor)):
                    while search.step(search.times_by(j, factor)):
                        pass
                    break
    for j in np.argsort(search.stretch, kind="stable").tolist():
        search.step(search.times_by(j, 0), simpler=search.stretch[j] * 16 <= search.stretch.max())
    return dict(zip(names, search.stretch.tolist(), strict=True))
