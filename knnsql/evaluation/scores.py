"""From votes to scores, as scikit-learn defines them. Probabilities stay sparse: only classes with votes are held."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from knnsql.evaluation.leave_one_out import HeldOut
from knnsql.evaluation.validation import Validation
from knnsql.options import KERNELS, OBJECTIVES, Options, checked_objective
from knnsql.search.neighbors import TIE

# Ties can give a row votes for any number of classes. Past k and this many more a row, a block holds none of them.
SPARE = 32
# Which probabilities to hold, besides those of one class: each row's of its actual class, or all of them.
OWN, ALL = -1, -2
HOLD = {"auc": ALL, "brier": OWN}
_EMPTY = np.empty(0, np.int32)


class Predictions(NamedTuple):
    """For each held-out row, and for each probability above 0 that is held. What was not asked for is empty."""

    rows: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray
    support: np.ndarray
    nearest: np.ndarray
    voter_count: np.ndarray
    times: np.ndarray  # how many rows it stands for
    weight: np.ndarray  # that, times any row weight and class weight
    own: np.ndarray = _EMPTY  # the probability of its actual class
    squares: np.ndarray = _EMPTY  # the squared errors of its probabilities, summed over the classes
    sizes: np.ndarray = _EMPTY  # how many of the held probabilities are its
    code: np.ndarray = _EMPTY
    probability: np.ndarray = _EMPTY

    @classmethod
    def of(
        cls, validation: Validation, block: HeldOut, k: int, hold: int | None = None, weights: str | None = None
    ) -> Predictions:
        """A block's vote at one k. `hold` is a class, OWN or ALL; with None there are only predictions."""
        voters, actual = block.voters, validation.outcome[block.rows]
        tally, row_weights = block.predictor.tally(voters, np.array([k]), weights), validation.row_weights
        weight = block.times if row_weights is None else block.times * row_weights[block.rows]
        vote = tally.prediction, tally.support, tally.nearest, tally.voter_count
        found = cls(block.rows, actual, *vote, block.times, weight)
        if hold is None or not validation.has_classes:
            return found
        voted = np.flatnonzero(tally.parts > 0)
        starts = np.searchsorted(voted, voters.offsets)
        sizes, code, probability = np.diff(starts), voters.outcome[voted], tally.parts[voted]
        right = code == np.repeat(actual, sizes)
        own = np.add.reduceat(probability * right, starts[:-1])
        found = found._replace(own=own, squares=np.add.reduceat((probability - right) ** 2, starts[:-1]) + (own == 0))
        if hold >= 0:
            kept = np.flatnonzero(code == hold)
            sizes, code, probability = np.diff(np.searchsorted(kept, starts)), code[kept], probability[kept]
        elif hold == OWN or len(voted) > len(actual) * (k + SPARE):
            return found
        return found._replace(sizes=sizes, code=code, probability=probability)

    @classmethod
    def joined(cls, blocks: Iterable[Predictions]) -> Predictions:
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    def take(self, at: np.ndarray) -> Predictions:
        """Some of the rows, in any order and any number of times."""
        held = {"sizes": _EMPTY, "code": _EMPTY, "probability": _EMPTY}
        if self.is_whole:
            sizes = self.sizes[at]
            entries = np.repeat(np.cumsum(self.sizes)[at] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
            held = {"sizes": sizes, "code": self.code[entries], "probability": self.probability[entries]}
        by_row = {name: column[at] for name, column in self._asdict().items() if name not in held and len(column)}
        return self._replace(**by_row, **held)

    @property
    def is_whole(self) -> bool:
        """Whether every block held its probabilities."""
        return len(self.sizes) == len(self.rows)

    def probability_of(self, code: int) -> np.ndarray:
        """Each row's probability of one class."""
        row = np.repeat(np.arange(len(self.rows)), self.sizes)
        return np.bincount(row, self.probability * (self.code == code), len(self.rows))


def predictions(validation: Validation, k: int | None, hold: int | None = ALL) -> Predictions:
    """Every held-out row at one k, or at the trained model's own."""
    return Predictions.joined(validation.run(k, lambda block: Predictions.of(validation, block, block.k, hold)))


def class_factors(validation: Validation, actual: np.ndarray) -> np.ndarray | float:
    """In an objective, a row counts by its class's weight."""
    if not validation.has_classes or validation.model.options.class_weights is None:
        return 1.0
    known = validation.model.class_weights
    return np.concatenate([known, np.ones(len(validation.classes) - len(known))])[actual]


def levels_of(probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities that differ by more than rounding, lowest first, and each one's index among them."""
    levels = np.unique(probability)
    levels = levels[np.diff(levels, prepend=-1) > levels * TIE]
    return levels, np.searchsorted(levels, probability, "right") - 1


def objective_of(options: Options, given: object = None) -> str:
    """The objective that was asked for, or else the model's own."""
    if given is None:
        return options.objective or OBJECTIVES[options.task][0]
    return checked_objective(options.task, given)


def losses(objective: str, found: Predictions, classes: int) -> np.ndarray:
    """Each row's part in an objective that is a mean. The Brier score of two classes is that of one of them."""
    if objective == "mse":
        return np.square(found.predicted - found.actual)
    if objective == "mae":
        return np.abs(found.predicted - found.actual)
    if objective != "brier":
        return found.predicted != found.actual
    return found.squares / (2 if classes <= 2 else 1)


def sums(objective: str, found: Predictions, classes: int) -> np.ndarray:
    """Weighted losses above weights: a column for each class of a balanced error, or else one. Blocks add up."""
    lost = losses(objective, found, classes) * found.weight
    if objective == "balanced_error":
        return np.array([np.bincount(found.actual, values, classes) for values in (lost, found.weight)])
    # With spare digits, so that where the blocks happen to end does not show in the score.
    return np.array([[values.sum(dtype=np.longdouble)] for values in (lost, found.weight)])


def mean_of(summed: np.ndarray) -> float:
    lost, weight = summed[:, summed[1] > 0]
    return float((lost / weight).mean())


def auc(validation: Validation, found: Predictions, k: int | None, weights: str | None = None) -> float:
    """The chance that a row of a class outranks one of another; past two classes, the mean over each against the rest.

    It is NaN when the rows are all of one class.
    """
    classes = validation.class_count
    sizes = np.bincount(found.actual, found.weight, classes)
    present = np.flatnonzero(sizes)
    if len(present) < 2:
        return np.nan
    pairs = sizes * (sizes.sum() - sizes)
    if not found.is_whole:
        return 1 - float((_outranked(validation, found, k, weights)[present] / pairs[present]).mean())
    present = present[1:] if classes == 2 else present
    return float((_outranking(found, sizes)[present] / pairs[present]).mean())


def _outranking(found: Predictions, sizes: np.ndarray) -> np.ndarray:
    """For each class, the weight of the pairs in which a row of its own outranks another's. A tie is half.

    Of two classes, only the second is worked out.
    """
    held = np.flatnonzero(found.code == 1) if len(sizes) == 2 else slice(None)
    row, code = np.repeat(np.arange(len(found.actual)), found.sizes)[held], found.code[held]
    levels, level = levels_of(found.probability[held])
    # A cell is one class at one probability, and they come in that order.
    cells, cell = np.unique(code.astype(np.int64) * len(levels) + level, return_inverse=True)
    owner, right = cells // max(len(levels), 1), found.actual[row] == code
    hits, others = (np.bincount(cell, found.weight[row] * side, len(cells)) for side in (right, ~right))
    voted_hits, voted_others = (np.bincount(owner, side, len(sizes)) for side in (hits, others))
    unvoted_others = sizes.sum() - sizes - voted_others
    below = np.cumsum(others) - others / 2 + (unvoted_others + voted_others - np.cumsum(voted_others))[owner]
    return np.bincount(owner, hits * below, len(sizes)) + (sizes - voted_hits) * unvoted_others / 2


def _outranked(validation: Validation, found: Predictions, k: int | None, weights: str | None) -> np.ndarray:
    """For each class, the weight of the pairs in which a row of another class outranks one of its own. A tie is half.

    A second search sets each block's probabilities against the rows' own, so that none has to be held.
    """
    classes = validation.class_count
    keys = found.actual + 1j * found.own  # complex numbers sort by class, and then by probability
    order = np.argsort(keys)
    keys, below = keys[order], np.concatenate([[0], np.cumsum(found.weight[order])])
    sizes, unvoted = (np.bincount(found.actual, found.weight * some, classes) for some in (1, found.own == 0))
    # Every row of another class ties with the unvoted rows. One with votes for the class does better than that.
    pairs, floor = (sizes.sum() - sizes) * unvoted / 2, np.cumsum(sizes) - sizes + unvoted / 2
    weight, lock = np.bincount(found.rows, found.weight, len(validation.outcome)), threading.Lock()

    def count(block: HeldOut) -> None:
        parts = block.predictor.tally(block.voters, np.array([block.k]), weights).parts
        row, code = np.repeat(block.rows, np.diff(block.voters.offsets)), block.voters.outcome
        at = np.flatnonzero((parts > 0) & (code != validation.outcome[row]))
        low, high = (below[np.searchsorted(keys, code[at] + 1j * parts[at] * end)] for end in (1 - TIE, 1 + TIE))
        more = np.bincount(code[at], weight[row[at]] * ((low + high) / 2 - floor[code[at]]), classes)
        with lock:
            pairs[:] += more

    validation.portion(0).run(k, count, next_group=weights in KERNELS)
    return pairs


def score(objective: str, found: Predictions, classes: int) -> float:
    """Any objective but AUC."""
    return mean_of(sums(objective, found, classes))
