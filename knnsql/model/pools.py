"""Examples at one point vote as a pool. This is what a pool brings to the vote, whole or without one of its parts.

What is left of a pool is summed from its other parts. Subtracting would lose it, where the part's weight or value is
far greater than the rest.
"""

from typing import NamedTuple

import numpy as np

from knnsql.model.vote import Tally, Voters
from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.neighbors.arrays import starts_of
from knnsql.neighbors.entries import Entries, Groups, Parts
from knnsql.neighbors.index import Block
from knnsql.search.neighbors import TIE


def moments(pool_of: np.ndarray, values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Three rows: each pool's mass, and the weighted mean and variance of its values."""
    mass = np.bincount(pool_of, weights)
    shares = (1 if weights is None else weights) / mass[pool_of]
    mean = np.bincount(pool_of, values * shares)
    mean += np.bincount(pool_of, (values - mean[pool_of]) * shares)  # what rounding lost
    return np.array([mass, mean, np.bincount(pool_of, (values - mean[pool_of]) ** 2 * shares)])


@helper
def _merge(one: np.ndarray, i: int, other: np.ndarray, j: int, out: np.ndarray, at: int) -> None:
    """The moments of two sets together. The mean moves from the heavier one's, so equal means stay exact."""
    mass = one[0, i] + other[0, j]
    first, second, gap = one[0, i] / mass, other[0, j] / mass, other[1, j] - one[1, i]
    mean = one[1, i] + second * gap if first >= second else other[1, j] - first * gap
    variance = first * one[2, i] + second * other[2, j] + (first * gap) * (second * gap)
    out[0, at], out[1, at], out[2, at] = mass, mean, variance


@Kernel
def _sum_others(pool: np.ndarray, own: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    """Both start as zeros. `after` ends as the moments of all the other parts of each part's pool."""
    for part in range(len(pool) - 2, -1, -1):
        if pool[part] == pool[part + 1]:
            _merge(after, part + 1, own, part + 1, after, part)
    for part in range(1, len(pool)):
        if pool[part] == pool[part - 1]:
            _merge(before, part - 1, own, part - 1, before, part)
            _merge(before, part, after, part, after, part)


def moments_without(parts: Parts, values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """For each part, the `moments` of the rest of its pool."""
    own = moments(parts.part_of, values, weights)
    rest = np.zeros_like(own)
    _sum_others(own.size, parts.pool, own, np.zeros_like(own), rest)
    return rest


class Runs(NamedTuple):
    """Sets of examples, each sorted by value, so that a median among pools needs no list of their examples."""

    starts: np.ndarray
    values: np.ndarray
    mass: np.ndarray  # of the run's examples up to and including this one
    distinct: np.ndarray  # all the values, in order
    everyone: int = -1  # a run of all examples, which votes without those that the query lists before it

    @classmethod
    def of(cls, run_of: np.ndarray, values: np.ndarray, weights: np.ndarray | None) -> Runs:
        order, starts = np.lexsort((values, run_of)), starts_of(np.bincount(run_of))
        mass = np.ones(len(order)) if weights is None else weights[order].astype(np.float64)
        _accumulate(len(mass), starts, mass)
        return cls(starts, values[order], mass, np.unique(values))

    def medians(self, voters: Voters, tally: Tally, runs: np.ndarray, lower: bool = False) -> np.ndarray:
        """`runs` has two rows: each voter's run, and the run that is taken out of it or -1.

        Where the votes split in half, the median is the midpoint of the values on either side, or else the `lower`.
        """
        out = np.full(len(voters.offsets) - 1, np.nan)
        _medians(len(tally.votes) * 8 * len(self.distinct).bit_length(), self, voters, tally.votes, runs, lower, out)
        return out


@Kernel
def _accumulate(starts: np.ndarray, mass: np.ndarray) -> None:
    for run in range(len(starts) - 1):
        for at in range(starts[run] + 1, starts[run + 1]):
            mass[at] += mass[at - 1]


@helper
def _up_to(table: Runs, run: int, value: float) -> tuple[int, float]:
    """How many of a run's examples have at most this value, and their mass."""
    if run < 0:
        return 0, 0.0
    low, high = table.starts[run], table.starts[run + 1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if table.values[middle] <= value else (low, middle)
    return low - table.starts[run], table.mass[low - 1] if low > table.starts[run] else 0.0


@helper
def _votes_up_to(
    table: Runs, voters: Voters, votes: np.ndarray, runs: np.ndarray, i: int, value: float
) -> tuple[int, float]:
    """How many of query i's voters have at most this value, and their votes."""
    examples, total = 0, 0.0
    for at in range(voters.offsets[i], voters.offsets[i + 1]):
        if votes[at] > 0:
            (count, mass), (gone, lost) = _up_to(table, runs[0, at], value), _up_to(table, runs[1, at], value)
            if runs[0, at] == table.everyone:  # it comes last, and each example has a mass of 1
                gone, lost = gone + examples, lost + examples
            whole = voters.mass[at] if len(voters.mass) else voters.counts[at] if len(voters.counts) else 1
            examples, total = examples + count - gone, total + votes[at] * ((mass - lost) / whole)
    return examples, total


@helper
def _first_with(
    table: Runs, voters: Voters, votes: np.ndarray, runs: np.ndarray, i: int, examples: int, total: float
) -> float:
    """The least value up to which query i has so many voters, with so many votes."""
    low, high = 0, len(table.distinct) - 1
    while low < high:
        middle = (low + high) // 2
        count, below = _votes_up_to(table, voters, votes, runs, i, table.distinct[middle])
        low, high = (low, middle) if count >= examples and below >= total else (middle + 1, high)
    return table.distinct[low]


@Kernel
def _medians(table: Runs, voters: Voters, votes: np.ndarray, runs: np.ndarray, lower: bool, out: np.ndarray) -> None:
    for i in range(len(out)):
        examples, total = _votes_up_to(table, voters, votes, runs, i, np.inf)
        if examples:
            out[i] = _first_with(table, voters, votes, runs, i, 1, total / (2 + TIE))
            count, below = _votes_up_to(table, voters, votes, runs, i, out[i])
            if not lower and below <= (total - below) * (1 + TIE):
                out[i] = (out[i] + _first_with(table, voters, votes, runs, i, count + 1, 0.0)) / 2


class SortedPools:
    """The runs of some pools, and of what a query may exclude from them."""

    def __init__(
        self,
        entries: Entries,
        values: np.ndarray,
        weights: np.ndarray | None,
        groups: Groups | None,
        has_farthest: bool,
    ) -> None:
        """With `has_farthest`, which takes no weights, there is also a run of all examples and one of each group."""
        everyone = np.arange(len(values))
        runs, examples, self._count = list[np.ndarray](), list[np.ndarray](), 0

        def add(run_of: np.ndarray, members: np.ndarray = everyone) -> int:
            """Returns the number of the first new run."""
            runs.append(self._count + run_of[members].astype(np.int64))
            examples.append(members)
            first, self._count = self._count, self._count + int(run_of.max()) + 1
            return first

        add(pool_of := everyone if entries.pool_of is None else entries.pool_of)
        self.excludes = groups is not None
        self.without = np.empty((2, 0), np.int64)  # for each part, the `runs` of the rest of its pool
        if groups and entries.pool_of is not None:
            parts = entries.parts(groups)
            # A part that is most of its pool's mass cannot be subtracted safely, so the rest gets a run of its own.
            is_most = np.bincount(parts.part_of, weights) > 0.75 * np.bincount(pool_of, weights)[parts.pool]
            rest = add(pool_of, np.flatnonzero(np.isin(pool_of, parts.pool[is_most]) & ~is_most[parts.part_of]))
            taken_out = np.where(is_most, -1, add(parts.part_of) + np.arange(len(is_most)))
            self.without = np.array([np.where(is_most, rest + parts.pool, parts.pool), taken_out])
        of_all = add(np.zeros_like(everyone)) if has_farthest else -1
        if groups and has_farthest:
            self.first_group = add(everyone if groups.group_of is None else groups.group_of)
        members = np.concatenate(examples)
        table = Runs.of(np.concatenate(runs), values[members], None if weights is None else weights[members])
        self.table = table._replace(everyone=of_all)

    def voters(self, voters: Voters, block: Block, excluded: np.ndarray | None) -> SortedVoters:
        """A query that has one more voter than the block lists has the farthest examples last."""
        runs = whole_runs(block.listing.entry)
        runs[:, block.removed_at] = self.without[:, block.removed]
        if len(short := np.flatnonzero(np.diff(voters.offsets - block.listing.offsets))):
            farthest = whole_runs(np.full(len(short), self.table.everyone))
            if excluded is not None:
                groups = excluded[block.rows[short]]
                farthest[1] = np.where(groups >= 0, self.first_group + groups, -1)
            runs = np.insert(runs, block.listing.offsets[short + 1], farthest, axis=1)
        return SortedVoters.of(voters, self.table, np.ascontiguousarray(runs))


def whole_runs(entry: np.ndarray) -> np.ndarray:
    """The `runs` of pools from which nothing is taken out."""
    return np.array([entry, np.full(len(entry), -1)], np.int64)


class SortedVoters(Voters):
    """Pools that vote on a median, with their runs."""

    table: Runs
    runs: np.ndarray

    @classmethod
    def of(cls, voters: Voters, table: Runs, runs: np.ndarray) -> SortedVoters:
        made = cls(*voters)
        made.table, made.runs = table, runs
        return made

    def take(self, entries: np.ndarray, offsets: np.ndarray) -> Voters:
        return self.of(super().take(entries, offsets), self.table, self.runs.take(entries, axis=1))
