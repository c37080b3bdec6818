"""Leave-one-out from one search: ask for more neighbours than k, then take the row or its group out of the voters."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from knnsql.model import vote
from knnsql.model.ballots import Ballots, UniquePoints, Voters
from knnsql.model.predictor import Predictor
from knnsql.neighbors.arrays import distinct_rows
from knnsql.parallel import Workers
from knnsql.search.index import Index
from knnsql.search.neighbors import Neighbors

Result = TypeVar("Result")

# Neighbors repeated at once for the rows that share a point.
BLOCK_NEIGHBOURS = 1 << 16


class Block(NamedTuple):
    """Some judged rows with their voters. A row may stand for others whose voters and outcome are the same."""

    predictor: Predictor
    voters: Voters
    rows: np.ndarray
    times: np.ndarray


def _ballots(predictor: Predictor) -> Ballots:
    return predictor.ballots("classify" if predictor.options.task == "classify" else "regress")


def _voters(predictor: Predictor, found: Neighbors, k: int) -> Iterator[tuple[slice, Voters]]:
    ballots = _ballots(predictor)
    return ballots.voters(found, k if ballots.in_row_order else None)


def strangers(
    predictor: Predictor,
    matrix: np.ndarray,
    rows: np.ndarray,
    times: np.ndarray,
    k: int,
    use: Callable[[Block], Result],
    workers: Workers,
) -> list[Result]:
    """Judge rows of a matrix that are not among the examples. Those that cannot be answered are in no block."""
    queries, complete = predictor.queries(matrix.take(rows, axis=0))
    if complete is not None:
        rows, times = rows[complete], times[complete]

    def blocks(among: slice, found: Neighbors) -> list[Result]:
        listed = _voters(predictor, found, k)
        return [use(Block(predictor, voters, rows[among][some], times[among][some])) for some, voters in listed]

    return _searched(predictor, queries, k, blocks, workers)


def _searched(
    predictor: Predictor,
    queries: np.ndarray,
    k: int,
    blocks: Callable[[slice, Neighbors], list[Result]],
    workers: Workers,
) -> list[Result]:
    if not len(queries):
        return []
    return [result for results in predictor.search(queries, k, blocks, workers) for result in results]


def _repeated(found: Neighbors, queries: np.ndarray) -> Iterator[tuple[slice, Neighbors]]:
    """The neighbours of each of `queries`, which may repeat, in blocks of a bounded size."""
    sizes = np.diff(found.offsets)[queries]
    ends, start = np.concatenate([[0], np.cumsum(sizes)]), 0
    while start < len(queries):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + BLOCK_NEIGHBOURS, "right")) - 1)
        some, offsets = slice(start, stop), ends[start : stop + 1] - ends[start]
        at = np.arange(offsets[-1]) + np.repeat(found.offsets[queries[some]] - offsets[:-1], sizes[some])
        yield some, Neighbors(offsets, found.point[at], found.distance[at])
        start = stop


class Leaving:
    """Judges examples by the other examples, or by those of other groups, under the whole table's scaling."""

    def __init__(self, predictor: Predictor, groups: np.ndarray | None = None) -> None:
        self.predictor, self.groups = predictor, groups
        self.has_classes = predictor.options.task == "classify"
        examples, point_of = predictor.examples, predictor.places.point_of
        self.outcome = examples.codes if self.has_classes else examples.values
        ballots = _ballots(predictor)
        self.entries = len(ballots.outcome)
        # Each example's entry in the ballots, or None when each has its own.
        self.entry_of = point_of if len(ballots.count) else None
        if self.entry_of is not None and ballots.starts is not None:
            pools = np.repeat(np.arange(len(ballots.starts) - 1), np.diff(ballots.starts))
            width = len(examples.classes)
            keys = self.entry_of.astype(np.int64) * width + self.outcome
            self.entry_of = np.searchsorted(pools * width + ballots.outcome, keys)
        if groups is not None and self.entry_of is not None:
            self.shares, share_of = np.unique(groups * self.entries + self.entry_of, return_inverse=True)
            self.share_sizes = np.bincount(share_of)
            self.share_means = np.bincount(share_of, self.outcome) / self.share_sizes

    def judge(
        self, rows: np.ndarray, times: np.ndarray, k: int, use: Callable[[Block], Result], workers: Workers
    ) -> list[Result]:
        if self.groups is None:
            return self._by_removal(rows, times, k + 1, use, workers)
        group, everyone, results = self.groups[rows], len(self.groups), []
        size = np.bincount(self.groups)[group]
        # Searching past a group costs the square of its size, so a large one gets an index of the others.
        large = size > max(16, everyone**0.5)
        for one in np.unique(group[large]):
            others, own = self._only(np.flatnonzero(self.groups != one), workers), group == one
            results += strangers(others, self.predictor.examples.matrix, rows[own], times[own], k, use, workers)
        band = np.ceil(np.log2(size))
        for one in np.unique(band[~large]):
            alike = ~large & (band == one)
            results += self._by_removal(rows[alike], times[alike], k + int(size[alike].max()), use, workers)
        return results

    def _only(self, rows: np.ndarray, workers: Workers) -> Predictor:
        """A predictor on some of the examples that keeps the scaling and class weights of all."""
        whole, geometry = self.predictor, self.predictor.geometry
        part = whole.with_vote(whole.options)
        part.examples = whole.examples.take(rows, same_classes=self.has_classes)
        places = part.places = UniquePoints(geometry.place(part.examples.matrix))
        space = geometry.space(places.points, places.counts, geometry.shrink(places.points, workers))
        part.index = Index(space, whole.metric)
        if self.has_classes:
            part.class_weights = whole.class_weights
        return part

    def _by_removal(
        self, rows: np.ndarray, times: np.ndarray, wanted: int, use: Callable[[Block], Result], workers: Workers
    ) -> list[Result]:
        predictor, point_of = self.predictor, self.predictor.places.point_of
        starts = None
        if point_of is not None:
            rows, kind_of = self._kinds(rows)
            order = np.argsort(point_of[rows])
            rows, times = rows[order], np.bincount(kind_of, times)[order]
            starts = np.flatnonzero(np.diff(point_of[rows], prepend=-1, append=-1))
        queries, _ = predictor.queries(predictor.examples.matrix.take(rows if starts is None else rows[starts[:-1]], 0))

        def blocks(points: slice, found: Neighbors) -> list[Result]:
            first, results = points.start, []
            pieces: Iterator[tuple[slice, Neighbors]] = iter([(slice(0, None), found)])
            if starts is not None:
                first, sizes = starts[points.start], np.diff(starts[points.start : points.stop + 1])
                pieces = _repeated(found, np.repeat(np.arange(len(sizes)), sizes))
            for piece, neighbours in pieces:
                for some, voters in _voters(predictor, neighbours, wanted):
                    workers.check()
                    at = slice(first + piece.start + some.start, first + piece.start + some.stop)
                    results.append(use(Block(predictor, self._without(voters, rows[at]), rows[at], times[at])))
            return results

        return _searched(predictor, queries, wanted, blocks, workers)

    def _kinds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One of each set of rows that must fare alike, and each row's place among those."""
        point_of = self.predictor.places.point_of
        if point_of is None or self.predictor.rules.ties == vote.FIRST:
            return rows, np.arange(len(rows))
        traits = [point_of, self.outcome, *([] if self.groups is None else [self.groups])]
        kinds, kind_of = distinct_rows(np.stack([trait[rows] for trait in traits], axis=1))
        chosen = np.empty(len(kinds), rows.dtype)
        chosen[kind_of] = rows
        return chosen, kind_of

    def stand_ins(self, rows: np.ndarray) -> np.ndarray:
        """For each of the rows judged, the one that blocks name in its place."""
        chosen, kind_of = self._kinds(rows)
        return chosen[kind_of]

    def _without(self, voters: Voters, rows: np.ndarray) -> Voters:
        """Each row's voters, less itself or its group."""
        sizes = np.diff(voters.offsets)
        if self.entry_of is None:
            own, theirs = (
                (rows, voters.entry) if self.groups is None else (self.groups[rows], self.groups[voters.entry])
            )
            return voters._replace(count=(np.repeat(own, sizes) != theirs).astype(np.int32))
        if self.groups is None:
            at = np.flatnonzero(np.repeat(self.entry_of[rows], sizes) == voters.entry)
            gone = np.ones(len(at), np.int32)
            mean = self.outcome[rows[np.searchsorted(voters.offsets, at, "right") - 1]]
        else:
            keys = np.repeat(self.groups[rows], sizes) * self.entries + voters.entry
            share = np.minimum(np.searchsorted(self.shares, keys), len(self.shares) - 1)
            at = np.flatnonzero(self.shares[share] == keys)
            gone, mean = self.share_sizes[share[at]], self.share_means[share[at]]
        voters.count[at] -= gone
        if not self.has_classes:
            # The entry's variance is left as it was: no score uses the voters' spread.
            voters.outcome[at] += (voters.outcome[at] - mean) * gone / np.maximum(voters.count[at], 1)
        return voters
