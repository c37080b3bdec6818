"""What a learned distance found: each feature's weight, and its additive effect on the label in a reader's units."""

from typing import Any, Literal, NamedTuple

import numpy as np

from knnsql.learned.distance import EFFECT, OUTPUTS, Curve
from knnsql.learned.metric import Learned
from knnsql.neighbors.metrics import Metric

# A feature with a smaller share of the distance is not worth showing.
LEAST_WEIGHT, MOST_SHOWN = 0.001, 12


class Scale(NamedTuple):
    """How the stored effects are read. Odds and a ratio are factors, held as logarithms; the others are differences."""

    kind: Literal["odds", "ratio", "amount", "probability", "score"]
    subjects: list[str]  # the class or the label that each effect is on
    rows: list[int]  # of a curve's table
    unit: float = 1.0

    @classmethod
    def of(cls, metric: Learned, watched: str | None) -> Scale:
        learned, stored = metric.learned, metric.distance.learned or {}
        # The classes and the deviation are those at the time of the fit, since the table may have changed.
        label, classes, outputs = metric.distance.options.label, stored.get("classes", []), len(learned.intercept)
        if learned.link == "log":
            return cls("ratio", [label], [OUTPUTS])
        if "deviation" in stored:
            return cls("amount", [label], [OUTPUTS], stored["deviation"])
        if learned.link == "logit" and len(classes) == 2:
            is_first = watched == classes[0]
            return cls("odds", [classes[not is_first]], [OUTPUTS], -1.0 if is_first else 1.0)
        if len(classes) == outputs > 2:
            return cls("probability", classes, list(range(OUTPUTS, OUTPUTS + outputs)))
        # Classes share the outputs, so only the combination that varies most is shown.
        return cls("score", [label], [EFFECT])

    @property
    def is_factor(self) -> bool:
        return self.kind in ("odds", "ratio")

    def subject(self, watched: str) -> str:
        return watched if self.kind == "probability" else self.subjects[0]

    def heading(self, subject: str) -> str:
        of = {"odds": "the odds of ", "probability": "the probability of ", "score": "a score for "}
        return f"effect on {of.get(self.kind, '')}{subject}"

    def text(self, effect: float) -> str:
        if self.is_factor:
            return f"x{np.exp(effect):,.2f}" if effect > -3 else f"x{np.exp(effect):.2g}"
        if self.kind == "probability":
            return f"{round(100 * effect, 1) + 0.0:+.1f} points"
        return f"{effect:+,.0f}" if 1000 <= abs(effect) < 1e15 else f"{effect + 0.0:+.3g}"


class FeatureEffect(NamedTuple):
    feature: str
    weight: float
    effect: float | None  # None where the scale has no effect for the class in question


class Effects(NamedTuple):
    metric: Learned
    scale: Scale
    weights: dict[str, float]  # each feature's share of the distance, the largest first

    @classmethod
    def of(cls, metric: Metric, watched: str | None = None) -> Effects | None:
        """None unless the distance is learned. Of two classes, the effects are on `watched`."""
        if not isinstance(metric, Learned):
            return None
        shares = (float(metric.learned.shares[at].sum()) for at in metric.distance.slices)
        weights = sorted(zip(metric.distance.names, shares, strict=True), key=lambda pair: -pair[1])
        return cls(metric, Scale.of(metric, watched), dict(weights))

    @property
    def main(self) -> list[str]:
        return [name for name, weight in self.weights.items() if weight >= LEAST_WEIGHT][:MOST_SHOWN]

    def columns(self, name: str) -> slice:
        return self.metric.distance.slices[self.metric.distance.names.index(name)]

    def curve(self, column: int) -> Curve:
        return self.metric.learned.curves[column]

    def at(self, column: int, values: np.ndarray) -> np.ndarray:
        """(subjects, n) effects of a column's values, as the matrix holds them. NaN is a gap."""
        curve, texts = self.curve(column), self.metric.distance.encoding.categories()[column]
        return curve.read(values, curve.lookup(texts))[self.scale.rows] * self.scale.unit

    def of_row(self, row: np.ndarray, subject: str | None) -> list[FeatureEffect]:
        """For a matrix of one row. A list's effect is the sum of its elements'. `subject` picks one of many classes."""
        inputs, subjects = self.metric.inputs(row[:, : self.metric.distance.width]), self.scale.subjects
        which = 0 if len(subjects) == 1 else subjects.index(subject) if subject in subjects else None
        found = []
        for name, weight in self.weights.items():
            total = np.sum([self.at(j, inputs[:, j]) for j in range(inputs.shape[1])[self.columns(name)]], axis=0)
            found.append(FeatureEffect(name, weight, None if which is None else float(total[which, 0])))
        return found

    def records(self, of_row: list[FeatureEffect], watched: str) -> list[dict[str, Any]]:
        """A row's effects for a program to read, with a factor as itself and not as its logarithm."""
        scale = self.scale
        return [
            {
                "feature": name,
                "weight": weight,
                "effect": float(np.exp(effect)) if scale.is_factor and effect is not None else effect,
                "scale": scale.kind,
                "subject": scale.subject(watched),
            }
            for name, weight, effect in of_row
        ]
