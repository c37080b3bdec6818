"""Exact search. A filter proposes candidates and `rerank` measures them, so the filter affects only the time.

An index starts with the NumPy scan, and builds a real filter once the scan has cost as much as that would.
Where another filter might suit the data better, it is built when its cost has become small beside the time
spent, and the two are timed on the queries at hand. KNNSQL_FILTER names one filter to use in place of all this.
Points with sparse vectors have just one filter, the inverted index.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from knnsql.errors import unknown
from knnsql.native.kernel import Kernel, loading_seconds
from knnsql.parallel import Workers
from knnsql.search.brute_force import BruteForce
from knnsql.search.neighbors import Neighbors, Queries, load_rerank, rerank
from knnsql.search.space import MetricFunction, Space, coordinate_length, is_euclidean, pair_distances
from knnsql.search.split import Split, widest_category
lazy from knnsql.search.inverted import InvertedIndex, SparseDistance
lazy from knnsql.search.sweep import Sweep
lazy from knnsql.search.tiles import TiledScan
lazy from knnsql.search.tree import Tree

# A step is short enough for Ctrl-C, and its pairs fit the cache.
STEP_SECONDS, STEP_PAIRS = 0.05, 1 << 16
# The tree always wins up to the first of these widths, and is tried first up to the second.
TREE_ONLY, TREE_FIRST = 6, 16
# A query that takes longer than this is not fused with its vote: a thread's rows at a time would take too long.
QUICK_SECONDS = 2e-4
# A tree is not worth a try where the nearest point is further than this share of a typical one's distance.
LEAST_CONTRAST = 0.45
FILTERS = ("brute_force", "tree", "precise_tree", "sweep", "tiles", "split")


class Filter(Protocol):
    min_step: int

    def propose(self, queries: Queries) -> Neighbors:
        """Candidates for one or more queries, from the first."""


class Challenger(NamedTuple):
    """A filter that has not been built, and might be quicker than the one in use."""

    due: float  # seconds of searching after which it is worth a try
    build: Callable[[Workers], Filter]
    min_seconds: float = 0.0  # a lower bound on its time per query
    needs_contrast: bool = False
    kernel: Kernel | None = None  # that it needs, which may have to be compiled


class Throughput:
    """A filter, and the processor time that it has been taking for each query."""

    def __init__(self, filter: Filter, seconds_each: float, measured: bool) -> None:
        self.filter, self.seconds_each, self.measured = filter, seconds_each, measured
        self.count = 0

    def record(self, seconds: float, queries: int) -> None:
        self.seconds_each = (self.seconds_each + seconds / queries) / 2 if self.measured else seconds / queries
        self.measured, self.count = True, self.count + queries


_indexes: weakref.WeakSet[Index] = weakref.WeakSet()


def _unlock_all() -> None:
    for index in _indexes:
        index.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)


class Index:
    def __init__(self, space: Space, metric: MetricFunction | SparseDistance | None = None) -> None:
        self.space, self.metric = space, metric
        self.lock = threading.Lock()
        self.current: Throughput | None = None
        self.is_built = False  # whether a real filter has taken over from the NumPy scan
        self.spent = 0.0
        self.challengers: list[Challenger] = []
        self._precise_tree: Challenger | None = None
        _indexes.add(self)

    def prepare(self, count: int, workers: Workers) -> float:
        """Get ready for `count` more queries, and return the seconds that each is likely to take."""
        if self.metric is not None and not callable(self.metric):
            with self.lock:
                self.current = self.current or Throughput(InvertedIndex(self.space, self.metric), 2e-5, False)
        elif not self.is_built:
            with self.lock:
                (setup, each), forced = BruteForce.seconds(self.space), os.environ.get("KNNSQL_FILTER")
                cost = self.spent + count * each + (0 if self.current else setup)
                build = forced != "brute_force" if forced else cost >= loading_seconds() and self._repays(cost)
                if not self.is_built and self.metric is None and build:
                    self.current, self.spent, self.is_built = self._first_filter(forced, workers), 0.0, True
                elif self.current is None:
                    self.current = Throughput(BruteForce(self.space, self.metric), each, True)
        assert self.current
        return self.current.seconds_each

    def _repays(self, seconds: float) -> bool:
        return (TiledScan if self._starts_with_tiles() else Tree).kernel.repays(seconds)

    def _starts_with_tiles(self) -> bool:
        return is_euclidean(self.space) and self.space.points.shape[1] > TREE_FIRST and not len(self.space.groups)

    def quick_tree(self) -> Tree | None:
        """The filter, if it is a tree that has proved quick and no challenger is due."""
        current = self.current  # Another thread's race may replace it at any moment.
        if not (self.is_built and current and current.measured and current.seconds_each < QUICK_SECONDS):
            return None
        return current.filter if isinstance(current.filter, Tree) and not self.due() else None

    def search(self, queries: Queries, workers: Workers) -> Iterator[tuple[slice, Neighbors]]:
        """Blocks of neighbours, each with the queries that it is for."""
        done = 0
        self.prepare(len(queries.points), workers)
        while done < len(queries.points):
            workers.check()
            if self.due():
                self._race(queries.take(slice(done, None)), workers)
            current = self.current
            assert current
            step = int(STEP_SECONDS / max(current.seconds_each, 1e-9)) if current.measured else 0
            # A few queries say little about the rest, so steps grow gradually.
            step = min(max(min(step, 8 * current.count), current.filter.min_step), STEP_PAIRS // queries.expected + 1)
            found = self._step(current, queries.take(slice(done, done + step)))
            yield slice(done, done + len(found.offsets) - 1), found
            done += len(found.offsets) - 1

    def _step(self, timed: Throughput, queries: Queries) -> Neighbors:
        began = time.thread_time()
        proposal = timed.filter.propose(queries)
        found = rerank(self.space, queries, proposal)
        if (
            not timed.count
            and any(other.needs_contrast for other in self.challengers)
            and self._lacks_contrast(queries, found)
        ):
            self.challengers = [other for other in self.challengers if not other.needs_contrast]
        self.record(timed, time.thread_time() - began, len(found.offsets) - 1, len(proposal.point), len(found.point))
        return found

    def _lacks_contrast(self, queries: Queries, found: Neighbors) -> bool:
        """Whether neighbours are hardly nearer than any other point, so that no box of a tree could be skipped."""
        space, count = self.space, len(found.offsets) - 1
        if len(queries.windows) or queries.radius < np.inf or count < 16:
            return False
        anywhere = np.linspace(0, len(space.points) - 1, count).astype(np.intp)
        typical = np.median(pair_distances(space, queries.points[:count], anywhere))
        nearest = np.median(found.distance[found.offsets[:-1]])
        return bool(coordinate_length(space, nearest) > LEAST_CONTRAST * coordinate_length(space, typical))

    def record(self, timed: Throughput, seconds: float, queries: int, proposed: int, kept: int) -> None:
        """Take note of a search, so that a better filter can be tried."""
        timed.record(seconds, queries)
        self.spent += seconds
        # Far more proposed than kept: float32 cannot tell these points apart.
        if proposed > 2 * kept + 32 * queries and (precise := self._precise_tree):
            self._precise_tree = None
            self.challengers = [precise, *self.challengers]

    def _first_filter(self, forced: str | None, workers: Workers) -> Throughput:
        space, d, build_seconds = self.space, self.space.points.shape[1], Tree.build_seconds(self.space)
        if forced:
            if forced not in FILTERS:
                raise unknown("filter", forced, FILTERS, "KNNSQL_FILTER")
            if forced == "tiles" and is_euclidean(space):
                return self._start(TiledScan(space, workers))
            if forced == "split" and (column := widest_category(space, more_than=1)) is not None:
                return self._start(Split(space, column, workers))
            tree = Tree(space, workers, precise=forced == "precise_tree")
            return self._start(Sweep(tree) if forced == "sweep" else tree)
        choices = [
            Challenger(
                10 * build_seconds, lambda workers: Tree(space, workers), needs_contrast=True, kernel=Tree.kernel
            )
        ]
        if is_euclidean(space) and d > TREE_ONLY:
            due, bound = 10 * TiledScan.build_seconds(space), TiledScan.min_seconds(space)
            scan = Challenger(due, lambda workers: TiledScan(space, workers), bound, kernel=TiledScan.kernel)
            choices.insert(0 if self._starts_with_tiles() else 1, scan)
        first, self.challengers = choices[0].build(workers), choices[1:]
        if isinstance(first, Tree) and not self.challengers and d > TREE_ONLY:
            sweep = Sweep(first)
            self.challengers = [
                Challenger(STEP_SECONDS / 10, lambda _: sweep, Sweep.min_seconds(space), kernel=Sweep.kernel)
            ]
        if (column := widest_category(space)) is not None:
            split = Challenger(3 * build_seconds, partial(Split, space, column), Split.min_seconds)
            self.challengers = [split, *self.challengers]
        self._precise_tree = Challenger(build_seconds, lambda workers: Tree(space, workers, precise=True))
        return self._start(first)

    def _start(self, filter: Filter) -> Throughput:
        # Load the kernels now, so that compiling is not taken for slowness.
        nothing = Queries(np.empty((0, self.space.points.shape[1])), 1)
        filter.propose(nothing)
        load_rerank(self.space, nothing)
        return Throughput(filter, 2e-6, False)

    def due(self) -> Challenger | None:
        """The filter that is to be tried next, if its time has come."""
        for challenger in self.challengers[:1]:
            if self.current and self.spent > challenger.due and self.current.seconds_each > challenger.min_seconds:
                return challenger if not challenger.kernel or challenger.kernel.repays(self.spent) else None
        return None

    def _race(self, queries: Queries, workers: Workers) -> None:
        """Time the next challenger, unless another thread is doing so. The others search on meanwhile."""
        if not self.lock.acquire(blocking=False):
            return
        try:
            if (challenger := self.due()) and self.current:
                try:
                    timed = self._start(challenger.build(workers))
                except MemoryError:
                    timed = self.current
                self.challengers = [other for other in self.challengers if other is not challenger]
                for count in (timed.filter.min_step, 64):
                    timed.measured = False
                    self._step(timed, queries.take(slice(count)))
                    if timed.seconds_each > 4 * self.current.seconds_each:
                        return
                if timed.seconds_each < self.current.seconds_each:
                    self.current = timed
        finally:
            self.lock.release()
