"""Exact search. Filters propose and `rerank` measures, so the choice of filter changes the time and nothing else.

An index starts with the NumPy scan, and builds a real filter once the scan has cost as much as that would.
Where another filter might suit the data better, it is built when its cost has become small beside the time
spent, and the two are raced on the queries at hand.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from knnsql.parallel import Workers
from knnsql.search.brute_force import BruteForce
from knnsql.search.kernels import jit_threshold
from knnsql.search.neighbors import Neighbors, rerank
from knnsql.search.space import Metric, Space, is_euclidean

# A step is short enough for Ctrl-C, and its pairs fit the cache.
STEP_SECONDS, STEP_PAIRS = 0.05, 1 << 16
# The tree always wins up to the first of these widths, and is tried first up to the second.
TREE_ONLY, TREE_FIRST = 6, 16


class Filter(Protocol):
    least_step: int

    def propose(self, queries: np.ndarray, k: int) -> Neighbors:
        """Candidates for one or more queries, from the first."""


class Candidate(NamedTuple):
    due: float  # seconds of searching after which it is worth a try
    build: Callable[[Workers], Filter]
    least: float = 0.0  # seconds that a query is sure to take it


class Throughput:
    """A filter, and the processor time that it has been taking."""

    def __init__(self, finder: Filter, seconds_each: float, known: bool) -> None:
        self.finder, self.seconds_each, self.known = finder, seconds_each, known
        self.count = 0

    def note(self, seconds: float, queries: int) -> None:
        self.seconds_each = (self.seconds_each + seconds / queries) / 2 if self.known else seconds / queries
        self.known, self.count = True, self.count + queries


_indexes: weakref.WeakSet["Index"] = weakref.WeakSet()


def _unlock_all() -> None:
    for index in _indexes:
        index.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)


class Index:
    def __init__(self, space: Space, metric: Metric | None = None) -> None:
        self.space, self.metric = space, metric
        self.lock = threading.Lock()
        self.pace: Throughput | None = None
        self.plain = True
        self.spent = 0.0
        self.rivals: list[Candidate] = []
        self.precise_rival: Candidate | None = None
        _indexes.add(self)

    def prepare(self, count: int, workers: Workers) -> float:
        """Get ready for `count` more queries, and return the seconds that each is likely to take."""
        if self.plain:
            with self.lock:
                setup, each = BruteForce.seconds(self.space)
                cost = self.spent + count * each + (0 if self.pace else setup)
                if self.plain and self.metric is None and cost >= jit_threshold():
                    self.pace, self.spent, self.plain = self._first_filter(workers), 0.0, False
                elif self.pace is None:
                    self.pace = Throughput(BruteForce(self.space, self.metric), each, True)
        assert self.pace
        return self.pace.seconds_each

    def search(self, queries: np.ndarray, k: int, workers: Workers) -> Iterator[tuple[slice, Neighbors]]:
        """Blocks of neighbours, each with the queries that it is for. Queries are float64 and finite."""
        done = 0
        self.prepare(len(queries), workers)
        while done < len(queries):
            workers.check()
            if self._due():
                self._race(queries[done:], k, workers)
            pace = self.pace
            assert pace
            step = int(STEP_SECONDS / max(pace.seconds_each, 1e-9)) if pace.known else 0
            # A few queries say little about the rest, so steps grow gradually.
            step = min(max(min(step, 8 * pace.count), pace.finder.least_step), STEP_PAIRS // k + 1)
            found = self._step(pace, queries[done : done + step], k)
            yield slice(done, done + len(found.offsets) - 1), found
            done += len(found.offsets) - 1

    def _step(self, pace: Throughput, queries: np.ndarray, k: int) -> Neighbors:
        began = time.thread_time()
        proposal = pace.finder.propose(queries, k)
        found = rerank(self.space, queries, proposal, k)
        seconds, count = time.thread_time() - began, len(found.offsets) - 1
        pace.note(seconds, count)
        self.spent += seconds
        # Far more proposed than kept: float32 cannot tell these points apart.
        if len(proposal.point) > 2 * len(found.point) + 32 * count and (rival := self.precise_rival):
            self.precise_rival = None
            self.rivals = [rival, *self.rivals]
        return found

    def _first_filter(self, workers: Workers) -> Throughput:
        from knnsql.search.sweep import Sweep
        from knnsql.search.tiles import TiledScan
        from knnsql.search.tree import Tree

        space, d = self.space, self.space.points.shape[1]
        choices = [Candidate(10 * Tree.build_seconds(space), lambda workers: Tree(space, workers))]
        if is_euclidean(space) and d > TREE_ONLY:
            due, least = 10 * TiledScan.build_seconds(space), TiledScan.least_seconds(space)
            scan = Candidate(due, lambda workers: TiledScan(space, workers), least)
            choices.insert(0 if d > TREE_FIRST else 1, scan)
        pace = self._start(choices[0], workers)
        self.rivals = choices[1:]
        if isinstance(tree := pace.finder, Tree) and not self.rivals and d > TREE_ONLY:
            due = max(STEP_SECONDS, Tree.build_seconds(space))
            self.rivals = [Candidate(due, lambda _: Sweep(tree), Sweep.least_seconds(space))]
        self.precise_rival = Candidate(Tree.build_seconds(space), lambda workers: Tree(space, workers, precise=True))
        return pace

    def _start(self, rival: Candidate, workers: Workers) -> Throughput:
        finder = rival.build(workers)
        # Load the kernels now, so that compiling is not taken for slowness.
        nothing = np.empty((0, self.space.points.shape[1]))
        rerank(self.space, nothing, finder.propose(nothing, 1), 1)
        return Throughput(finder, 2e-6, False)

    def _due(self) -> Candidate | None:
        for rival in self.rivals[:1]:
            if self.pace and self.spent > rival.due and self.pace.seconds_each > rival.least:
                return rival
        return None

    def _race(self, queries: np.ndarray, k: int, workers: Workers) -> None:
        """Try the next rival, unless another thread is doing so. The others search on meanwhile."""
        if not self.lock.acquire(blocking=False):
            return
        try:
            if (rival := self._due()) and self.pace:
                try:
                    pace = self._start(rival, workers)
                except MemoryError:
                    pace = self.pace
                self.rivals = [other for other in self.rivals if other is not rival]
                for count in (pace.finder.least_step, 64):
                    pace.known = False
                    self._step(pace, queries[:count], k)
                    if pace.seconds_each > 4 * self.pace.seconds_each:
                        return
                if pace.seconds_each < self.pace.seconds_each:
                    self.pace = pace
        finally:
            self.lock.release()
