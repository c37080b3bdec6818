"""The vote. A voter's vote is share x weight x class weight; class, probabilities and explanation all come from it."""

from typing import NamedTuple

import numpy as np

from knnsql.model.ballots import Voters
from knnsql.options import TIES, WEIGHTS, Options
from knnsql.search.kernels import Kernel, helper
from knnsql.search.neighbors import TIE, sort_by_key
from knnsql.search.space import count_of

ALL, FIRST = TIES.index("all"), TIES.index("first")


class Rules(NamedTuple):
    ties: int
    power: int  # a neighbour's weight is 1 / distance ** power
    median: bool

    @classmethod
    def of(cls, options: Options) -> "Rules":
        return cls(TIES.index(options.ties), WEIGHTS.index(options.weights), options.average == "median")


class Tally(NamedTuple):
    """The result for each query, and the votes behind it for each entry of the voters."""

    prediction: np.ndarray  # a class code or a value; -1 or NaN with no voter
    support: np.ndarray  # the winner's probability, or the voters' standard deviation
    nearest: np.ndarray  # the nearest voter's distance
    votes: np.ndarray  # by entry, times nearest ** power, so that no weight overflows
    parts: np.ndarray  # by entry: its class's probability at the class's first entry, and 0 at the others


@helper
def _weigh(voters: Voters, i: int, k: int, rules: Rules, votes: np.ndarray) -> float:
    """Give query i's entries count x share x weight, and return the nearest voter's distance."""
    at, stop, left, nearest = voters.offsets[i], voters.offsets[i + 1], k, np.nan
    if stop - at == k and not len(voters.count) and not rules.power:  # the usual case: k voters, all alike
        for entry in range(at, stop):
            votes[entry] = 1.0
        return voters.distance[at]
    while at < stop:
        distance, end, tied = voters.distance[at], at + 1, count_of(voters.count, at)
        while rules.ties != FIRST and end < stop and voters.distance[end] == distance:
            tied += count_of(voters.count, end)
            end += 1
        if left == k and tied:
            nearest = distance
        vote = 0.0 if left <= 0 else 1.0 if tied <= left or rules.ties == ALL else left / tied
        if rules.power and distance > nearest:
            vote *= nearest / distance if rules.power == 1 else (nearest / distance) * (nearest / distance)
        for entry in range(at, end):
            votes[entry] = vote * count_of(voters.count, entry)
        at, left = end, left - tied
    return nearest


@helper
def _settle_draw(voters: Voters, i: int, rules: Rules, votes: np.ndarray, totals: np.ndarray, most: float) -> int:
    """Of the classes with the most votes: the one with the nearest voter, then the one that sorts first."""
    winner, nearest = len(totals), np.inf
    for at in range(voters.offsets[i], voters.offsets[i + 1]):
        drawn = votes[at] > 0 and totals[voters.outcome[at]] * (1 + TIE) >= most
        if drawn and (rules.ties == FIRST or voters.distance[at] <= nearest):
            winner, nearest = min(winner, voters.outcome[at]), voters.distance[at]
    return winner


@Kernel
def _classify(
    voters: Voters, ks: np.ndarray, rules: Rules, class_weights: np.ndarray, totals: np.ndarray, tally: Tally
) -> None:
    votes, code = tally.votes, voters.outcome
    for i in range(len(voters.offsets) - 1):
        tally.nearest[i] = _weigh(voters, i, ks[i] if len(ks) > 1 else ks[0], rules, votes)
        # Unsigned, so that compiled code has no negative index to wrap around.
        entries = range(np.uintp(voters.offsets[i]), np.uintp(voters.offsets[i + 1]))
        everything = most = 0.0
        for at in entries:
            label = np.uintp(code[at])
            votes[at] *= class_weights[label]
            totals[label] += votes[at]
            everything += votes[at]
            most = max(most, totals[label])
        # The first and the last class with the most votes are the same, unless the vote is drawn.
        winner, last = len(totals), -1
        for at in entries:
            behind = -int(totals[np.uintp(code[at])] * (1 + TIE) < most)
            winner, last = min(winner, code[at] | (behind & 0x7FFFFFFF)), max(last, code[at] | behind)
        if everything and winner != last:
            winner = _settle_draw(voters, i, rules, votes, totals, most)
        tally.prediction[i] = winner if everything else -1
        tally.support[i] = totals[winner] / everything if everything else np.nan
        for at in entries:
            label = np.uintp(code[at])
            tally.parts[at] = totals[label] / everything if everything else 0.0
            totals[label] = 0.0


@helper
def _median(voters: Voters, start: int, stop: int, total: float, tally: Tally, order: np.ndarray) -> float:
    """The value where the votes split in half, or the midpoint of the two on either side of the split."""
    values, size = tally.parts, start
    for at in range(start, stop):
        if tally.votes[at] > 0:
            values[size], order[size] = voters.outcome[at], at
            size += 1
    sort_by_key(values, order, start, size)
    below = 0.0
    for at in range(start, size - 1):
        below += tally.votes[order[at]]
        if below * (1 + TIE) >= total - below:
            return values[at] if below > (total - below) * (1 + TIE) else (values[at] + values[at + 1]) / 2
    return values[size - 1]


@Kernel
def _regress(voters: Voters, ks: np.ndarray, rules: Rules, order: np.ndarray, tally: Tally) -> None:
    votes, value = tally.votes, voters.outcome
    for i in range(len(voters.offsets) - 1):
        tally.nearest[i] = _weigh(voters, i, ks[i] if len(ks) > 1 else ks[0], rules, votes)
        start, stop = voters.offsets[i], voters.offsets[i + 1]
        while start < stop and votes[start] == 0:
            start += 1
        if start == stop:
            tally.prediction[i] = tally.support[i] = np.nan
            continue
        total = weighted = squares = 0.0
        alike = True
        for at in range(start, stop):
            total += votes[at]
            weighted += votes[at] * value[at]
            alike &= (value[at] == value[start]) | (votes[at] == 0)
        mean = value[start] if alike else weighted / total
        for at in range(start, stop):
            within = voters.variance[at] if len(voters.variance) else 0.0
            squares += votes[at] * ((value[at] - mean) * (value[at] - mean) + within)
        tally.support[i] = np.sqrt(squares / total)
        tally.prediction[i] = _median(voters, start, stop, total, tally, order) if rules.median else mean


def _blank(voters: Voters, prediction: type) -> Tally:
    queries, entries = len(voters.offsets) - 1, len(voters.distance)
    return Tally(np.empty(queries, prediction), np.empty(queries), np.empty(queries), *np.empty((2, entries)))


def classify(voters: Voters, ks: np.ndarray, rules: Rules, class_weights: np.ndarray) -> Tally:
    """`ks` is int64, one for each query or one for all. Voters beyond a query's k-th place get no vote."""
    tally = _blank(voters, np.int32)
    _classify(2 * len(voters.distance), voters, ks, rules, class_weights, np.zeros(len(class_weights)), tally)
    return tally


def regress(voters: Voters, ks: np.ndarray, rules: Rules) -> Tally:
    tally = _blank(voters, np.float64)
    _regress(2 * len(voters.distance), voters, ks, rules, np.empty(len(voters.distance), np.int32), tally)
    return tally


def probabilities(voters: Voters, tally: Tally, classes: int) -> np.ndarray:
    """A row for each query and a column for each class."""
    queries = len(voters.offsets) - 1
    cells = np.repeat(np.arange(queries) * classes, np.diff(voters.offsets)) + voters.outcome
    return np.bincount(cells, tally.parts, queries * classes).reshape(queries, classes)
