"""From votes to scores, as scikit-learn defines them. Probabilities stay sparse: only classes with votes are held."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from knnsql.errors import Error
from knnsql.evaluation.leaving import Block
from knnsql.evaluation.trials import Trial
from knnsql.model.ballots import Voters
from knnsql.model.options import OBJECTIVES, Options, one_of
from knnsql.model.vote import Tally


class Verdicts(NamedTuple):
    """For each judged row, and for each probability above 0 that one of them got."""

    actual: np.ndarray
    predicted: np.ndarray
    weight: np.ndarray  # the rows that it stands for, times any class weight
    sizes: np.ndarray  # how many of the probabilities are its own
    code: np.ndarray
    probability: np.ndarray

    @classmethod
    def of(cls, actual: np.ndarray, weight: np.ndarray, voters: Voters, tally: Tally, sparse: bool) -> "Verdicts":
        if not sparse:
            return cls(actual, tally.prediction, weight, *np.empty((3, 0)))
        voted = np.flatnonzero(tally.parts > 0)
        sizes = np.diff(np.searchsorted(voted, voters.offsets))
        return cls(actual, tally.prediction, weight, sizes, voters.outcome[voted], tally.parts[voted])

    @classmethod
    def joined(cls, blocks: Iterable["Verdicts"]) -> "Verdicts":
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    def probability_of(self, code: Any) -> np.ndarray:
        """Each row's probability of one class, or of the class given for that row."""
        row = np.repeat(np.arange(len(self.actual)), self.sizes)
        return np.bincount(row, self.probability * (self.code == (code[row] if np.ndim(code) else code)))


def verdicts(trial: Trial, k: int) -> Verdicts:
    """Every judged row at one k, each counting once."""
    task, ks = trial.model.options.task, np.array([k])

    def judge(block: Block) -> Verdicts:
        tally = block.predictor.tally(task, block.voters, ks)
        return Verdicts.of(trial.outcome[block.rows], block.times, block.voters, tally, trial.has_classes)

    return Verdicts.joined(trial.run(k, judge))


def objective_of(options: Options, given: object = None) -> str:
    """The objective that was asked for, or else the model's own."""
    suited = OBJECTIVES[options.task]
    if given is None:
        return options.objective or suited[0]
    objective: str = one_of(*OBJECTIVES["classify"], *OBJECTIVES["regress"])("objective", given)
    if objective not in suited:
        raise Error(
            f"The objective {objective!r} does not suit the task {options.task!r}. Choose from {', '.join(suited)}."
        )
    return objective


def losses(objective: str, found: Verdicts, classes: int) -> np.ndarray:
    """Each row's part in an objective that is a mean. The Brier score of two classes is that of one of them."""
    if objective == "mse":
        return np.square(found.predicted - found.actual)
    if objective == "mae":
        return np.abs(found.predicted - found.actual)
    if objective != "brier":
        return found.predicted != found.actual
    gaps = found.probability - (found.code == np.repeat(found.actual, found.sizes))
    squares = np.add.reduceat(gaps * gaps, np.cumsum(found.sizes) - found.sizes)
    return (squares + (found.probability_of(found.actual) == 0)) / (2 if classes <= 2 else 1)


def sums(objective: str, found: Verdicts, classes: int) -> np.ndarray:
    """Weighted losses above weights: a column for each class of a balanced error, or else one. Blocks add up."""
    lost = losses(objective, found, classes) * found.weight
    if objective == "balanced_error":
        return np.array([np.bincount(found.actual, values, classes) for values in (lost, found.weight)])
    # With spare digits, so that where the blocks happen to end does not show in the score.
    return np.array([[values.sum(dtype=np.longdouble)] for values in (lost, found.weight)])


def mean_of(summed: np.ndarray) -> float:
    lost, weight = summed[:, summed[1] > 0]
    return float((lost / weight).mean())


def auc(found: Verdicts, classes: int) -> float:
    """The chance that a row of a class outranks one of another; past two classes, the mean over each against the rest.

    It is NaN when the rows are all of one class.
    """
    sizes = np.bincount(found.actual, found.weight, classes)
    present = np.flatnonzero(sizes)
    if len(present) < 2:
        return np.nan
    present = present[1:] if classes == 2 else present
    order = np.flatnonzero(found.code == 1) if classes == 2 else np.argsort(found.code, kind="stable")
    row = np.repeat(np.arange(len(found.actual)), found.sizes)[order]
    starts = np.searchsorted(found.code[order], np.arange(classes + 1))
    areas = []
    for code in present:
        own = slice(starts[code], starts[code + 1])
        probability, weight, right = (
            found.probability[order[own]],
            found.weight[row[own]],
            found.actual[row[own]] == code,
        )
        levels = np.unique(probability)
        level = np.searchsorted(levels, probability) + 1
        hits, others = (np.bincount(level, weight * side, len(levels) + 1).astype(float) for side in (right, ~right))
        rest = sizes.sum() - sizes[code]
        hits[0], others[0] = sizes[code] - hits.sum(), rest - others.sum()  # the rows with no vote for the class
        areas.append((hits * (np.cumsum(others) - others / 2)).sum() / (sizes[code] * rest))
    return float(np.mean(areas))


def score(objective: str, found: Verdicts, classes: int) -> float:
    return auc(found, classes) if objective == "auc" else mean_of(sums(objective, found, classes))
