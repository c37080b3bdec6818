"""The vote, from which every answer and explanation comes. A voter's is share × weight × row weight × class weight."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.neighbors.arrays import from_numpy, starts_of
from knnsql.neighbors.entries import NO_COUNTS, Entries
from knnsql.options import TIES, WEIGHTS, Options
from knnsql.search.neighbors import TIE, sort_by_key
from knnsql.search.space import count_of

ALL_TIES, FIRST = TIES.index("all"), TIES.index("first")
UNIFORM, DISTANCE, INVERSE_SQUARE, EXPONENTIAL, TRIANGULAR, GAUSSIAN = range(len(WEIGHTS))


class Rules(NamedTuple):
    ties: int
    weights: int
    median: bool
    positive: int = -1  # the class that the threshold is for, or -1
    threshold: float = 0.0

    @classmethod
    def of(cls, options: Options) -> Rules:
        return cls(TIES.index(options.ties), WEIGHTS.index(options.weights), options.average == "median")


class Voters(NamedTuple):
    """Query i has the entries offsets[i]:offsets[i + 1], nearest first. An entry is one example, or a pool of them."""

    offsets: np.ndarray
    distance: np.ndarray
    outcome: np.ndarray  # a class code, or a value
    counts: np.ndarray  # examples in the entry, or 0 if they are excluded; empty when each has one
    mass: np.ndarray  # the sum of their row weights; empty when there are none
    variance: np.ndarray  # of the values that `outcome` is the mean of; empty when each entry has one

    def per_entry(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, np.diff(self.offsets))

    def examples(self) -> np.ndarray:
        """How many examples each query has."""
        return np.diff(starts_of(self.counts)[self.offsets] if len(self.counts) else self.offsets)

    def ahead(self, by_tie_group: bool = True) -> np.ndarray:
        """How many of its query's examples come before each entry, or before the entry's tie group."""
        before = starts_of(self.counts if len(self.counts) else np.ones(len(self.distance), np.int32))
        earlier_queries = self.per_entry(before[self.offsets[:-1]])
        leads = (np.diff(self.distance, prepend=-1.0) != 0) | (not by_tie_group)
        return np.maximum(np.maximum.accumulate(before[:-1] * leads) - earlier_queries, 0)

    def take(self, entries: np.ndarray, offsets: np.ndarray) -> Voters:
        return Voters(offsets, *(column.take(entries) if len(column) else column for column in self[1:]))


class Ballots(NamedTuple):
    """From a point to its entries, and from an entry to what it brings to a vote. An empty array is not needed."""

    starts: np.ndarray
    examples: np.ndarray
    counts: np.ndarray
    outcome: np.ndarray
    mass: np.ndarray
    variance: np.ndarray
    class_weights: np.ndarray

    @classmethod
    def of(cls, entries: Entries, *others: np.ndarray) -> Ballots:
        starts = np.empty(0, np.int64) if entries.starts is None else entries.starts
        return cls(starts, NO_COUNTS if entries.examples is None else entries.examples, entries.counts, *others)


class Tally(NamedTuple):
    """The result for each query, and the votes behind it for each entry of the voters."""

    prediction: np.ndarray  # a class code or a value; -1 or NaN with no voter
    support: np.ndarray  # the prediction's probability, or the voters' standard deviation
    nearest: np.ndarray  # the nearest voter's distance
    voter_count: np.ndarray
    votes: np.ndarray  # by entry; weights of 1/d and 1/d² are relative to the nearest voter's, so that none overflows
    parts: np.ndarray  # by entry: its class's probability at the class's first entry, and 0 at the others


@helper
def _next_distance(voters: Voters, start: int, stop: int, k: int) -> float:
    """Of the nearest example beyond the tie group of the k-th, or infinity."""
    seen, last = 0, -1.0
    for at in range(start, stop):
        if count_of(voters.counts, at):
            if seen >= k and voters.distance[at] > last:
                return voters.distance[at]
            seen, last = seen + count_of(voters.counts, at), voters.distance[at]
    return np.inf


@helper
def _weight(weights: int, distance: float, nearest: float, beyond: float) -> float:
    if weights >= TRIANGULAR:
        u = distance / beyond
        return 1 - u if weights == TRIANGULAR else math.exp(-2 * u * u)
    if weights == UNIFORM or distance <= nearest:
        return 1.0
    if weights == EXPONENTIAL:
        return math.exp(nearest - distance)
    return nearest / distance if weights == DISTANCE else (nearest / distance) * (nearest / distance)


@helper
def _weigh(voters: Voters, i: int, k: int, rules: Rules, tally: Tally) -> None:
    """Give each of query i's entries share × weight × mass, and note the nearest voter and the number of voters."""
    at, stop, left, nearest, votes = voters.offsets[i], voters.offsets[i + 1], k, np.nan, tally.votes
    if 0 < stop - at <= k and not len(voters.counts) + len(voters.mass) and rules.weights == UNIFORM:  # the usual case
        for entry in range(at, stop):
            votes[entry] = 1.0
        tally.nearest[i], tally.voter_count[i] = voters.distance[at], stop - at
        return
    beyond, voted = _next_distance(voters, at, stop, k) if rules.weights >= TRIANGULAR else np.inf, 0
    while at < stop:
        distance, end, tied = voters.distance[at], at + 1, count_of(voters.counts, at)
        while rules.ties != FIRST and end < stop and voters.distance[end] == distance:
            tied += count_of(voters.counts, end)
            end += 1
        vote = 0.0
        if left > 0 and tied:
            nearest = distance if left == k else nearest
            vote = 1.0 if tied <= left or rules.ties == ALL_TIES else left / tied
            vote *= _weight(rules.weights, distance, nearest, beyond)
            voted += tied * (vote > 0)
        for entry in range(at, end):
            count = count_of(voters.counts, entry)
            votes[entry] = vote * (voters.mass[entry] if len(voters.mass) and count else count)
        at, left = end, left - tied
    tally.nearest[i], tally.voter_count[i] = nearest, voted


@helper
def _settle_draw(voters: Voters, i: int, rules: Rules, votes: np.ndarray, totals: np.ndarray, most: float) -> int:
    """Of the classes with the most votes: the one with the nearest voter, then the one that sorts first."""
    winner, nearest = len(totals), np.inf
    for at in range(voters.offsets[i], voters.offsets[i + 1]):
        drawn = votes[at] > 0 and totals[voters.outcome[at]] * (1 + TIE) >= most
        if drawn and (rules.ties == FIRST or voters.distance[at] <= nearest):
            winner, nearest = min(winner, voters.outcome[at]), voters.distance[at]
    return winner


@helper
def _by_threshold(
    voters: Voters, i: int, rules: Rules, votes: np.ndarray, totals: np.ndarray, everything: float
) -> int:
    """The positive class if its probability reaches the threshold, or else the likeliest other."""
    own, most = totals[rules.positive], 0.0
    if own / everything >= rules.threshold - TIE:
        return rules.positive
    totals[rules.positive] = -1.0
    for at in range(voters.offsets[i], voters.offsets[i + 1]):
        most = max(most, totals[voters.outcome[at]])
    winner = _settle_draw(voters, i, rules, votes, totals, most)
    totals[rules.positive] = own
    return winner


@helper
def count_classes(
    voters: Voters, ks: np.ndarray, rules: Rules, class_weights: np.ndarray, totals: np.ndarray, tally: Tally
) -> None:
    """`totals` is scratch space: a zero for each class."""
    votes, code = tally.votes, voters.outcome
    for i in range(len(voters.offsets) - 1):
        _weigh(voters, i, ks[i] if len(ks) > 1 else ks[0], rules, tally)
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
        if everything and rules.positive >= 0:
            winner = _by_threshold(voters, i, rules, votes, totals, everything)
        elif everything and winner != last:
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


@helper
def average_values(voters: Voters, ks: np.ndarray, rules: Rules, order: np.ndarray, tally: Tally) -> None:
    """`order` is scratch space: an integer for each entry."""
    votes, value = tally.votes, voters.outcome
    for i in range(len(voters.offsets) - 1):
        _weigh(voters, i, ks[i] if len(ks) > 1 else ks[0], rules, tally)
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


_count_classes, _average_values = Kernel(count_classes), Kernel(average_values)


def empty_tally(queries: int, entries: int, prediction: type) -> Tally:
    by_entry = np.empty(entries), np.empty(entries)
    return Tally(
        np.empty(queries, prediction), np.empty(queries), np.empty(queries), np.empty(queries, np.int64), *by_entry
    )


def classify(voters: Voters, ks: np.ndarray, rules: Rules, class_weights: np.ndarray) -> Tally:
    """`ks` is int64, one for each query or one for all. Voters beyond a query's k-th place get no vote."""
    tally = empty_tally(len(voters.offsets) - 1, len(voters.distance), np.int32)
    _count_classes(2 * len(voters.distance), voters, ks, rules, class_weights, np.zeros(len(class_weights)), tally)
    return tally


def regress(voters: Voters, ks: np.ndarray, rules: Rules) -> Tally:
    tally = empty_tally(len(voters.offsets) - 1, len(voters.distance), np.float64)
    _average_values(2 * len(voters.distance), voters, ks, rules, np.empty(len(voters.distance), np.int32), tally)
    return tally


def voted(tally: Tally, values: np.ndarray) -> pa.Array:
    """A value for each query, or NULL where nobody voted."""
    return from_numpy(values, None if np.count_nonzero(tally.voter_count) == len(values) else tally.voter_count > 0)


def probabilities(voters: Voters, tally: Tally, classes: int) -> np.ndarray:
    """A row for each query, and a column for each class."""
    queries = len(voters.offsets) - 1
    cells = voters.per_entry(np.arange(queries) * classes) + voters.outcome
    return np.bincount(cells, tally.parts, queries * classes).astype(float, copy=False).reshape(queries, classes)
