"""Search and vote in one native call. Where the search is quick, the Python between kernels would take as long, and
it holds the GIL, so that more cores would not help."""

import functools
import threading
import time

import numpy as np
import pyarrow as pa

from knnsql.model.fused_kernel import TAKEN, Lookup, Scratch, Searched, Task, kernel
from knnsql.model.vote import UNIFORM, Rules, Tally, Voters, empty_tally, voted
from knnsql.parallel import Workers
from knnsql.search.bounds import filter_radius
from knnsql.search.compiler import entry_point
from knnsql.search.index import STEP_SECONDS, Index
from knnsql.search.neighbors import Neighbors, Queries
from knnsql.search.tree import Tree

# Rows that a thread takes at a time: their candidates stay in the first-level cache.
BLOCK = 64
# How often the caller looks whether the other threads have finished their last rows, before it goes to sleep.
POLLS = 100_000
# A thread keeps its scratch space between calls, unless that has room for more candidates a row than this.
MOST_KEPT = 256


class Fused:
    """One predictor's fused kernel, with the tree that it searches."""

    def __init__(self, index: Index, tree: Tree, lookup: Lookup, rules: Rules, entries_per_point: int) -> None:
        self.index, self.tree, self.lookup = index, tree, lookup
        self.has_classes = bool(len(lookup.class_weights))
        self.kind = np.int32 if self.has_classes else np.float64
        self.spare, self.entries_per_point = 3, entries_per_point
        is_unweighted = rules.weights == UNIFORM and not len(lookup.mass) and (lookup.class_weights == 1).all()
        self.seeks_clear_wins = bool(self.has_classes and is_unweighted and rules.positive < 0)
        placed_classes = lookup.outcome[:0]
        if self.seeks_clear_wins and not len(lookup.starts):
            points = tree.layout.boxes.point
            placed_classes = lookup.outcome.take(lookup.examples.take(points) if len(lookup.examples) else points)
        self._searched = Searched(tree.layout, tree.space, lookup, rules, placed_classes)
        self._kept: dict[int, tuple[int, Scratch]] = {}  # by thread id, with the room that it has for each row
        nothing = self._task(Queries(np.empty((0, 1)), 1), np.ones(1, np.int64), False)
        arguments = self._searched, tree.walks(1), self._scratch(1, 1), nothing, 0
        self._call = entry_point(kernel(tree.variant, self.has_classes), arguments)

    @property
    def seconds_each(self) -> float:
        assert self.index.current
        return max(self.index.current.seconds_each, 1e-8)

    def _room(self, queries: Queries) -> int:
        """How many candidates a query may have, on average."""
        return queries.expected + queries.expected // 8 + self.spare

    def _scratch(self, rows: int, each: int) -> Scratch:
        lookup, room = self.lookup, rows * each + 2048
        found = Neighbors(np.empty(rows + 1, np.int64), np.empty(room, np.int32), np.empty(room))
        offsets, _, distance = found
        if len(lookup.starts):
            room *= self.entries_per_point
            offsets, distance = np.empty(rows + 1, np.int64), np.empty(room)
        optional = (
            np.empty(room if len(one) else 0, one.dtype) for one in (lookup.counts, lookup.mass, lookup.variance)
        )
        voters = Voters(offsets, distance, np.empty(room, self.kind), *optional)
        totals, winners = np.zeros(len(lookup.class_weights)), np.empty(rows, np.int32)
        return Scratch(found, np.empty(room, np.int32), voters, totals, winners, np.empty(room), np.empty(room))

    def _task(self, queries: Queries, ks: np.ndarray, seeks_clear_wins: bool) -> Task:
        radius = filter_radius(self.tree.space, queries) if queries.radius < np.inf else np.inf
        tally = empty_tally(len(queries.points), 0, self.kind)
        return Task(queries, radius, ks, seeks_clear_wins, tally, np.zeros(5, np.int64))

    def _has_answered(self, task: Task, seconds: float) -> bool:
        """False if ties gave some rows more voters than there was room for. There is more room the next time."""
        _, count, failed, measured, kept = task.counters.tolist()
        if failed:
            self.spare *= 4
            return False
        if task.seeks_clear_wins and 2 * measured > max(count, 1000) * task.queries.k:
            self.seeks_clear_wins = False  # They are too rare to pay.
        if count and (current := self.index.current) and current.filter is self.tree:
            self.index.record(current, seconds, count, measured, kept)
        return True

    def vote(self, queries: Queries, ks: np.ndarray) -> tuple[Voters, Tally] | None:
        """On this thread alone. None if there was no room."""
        began, task = time.thread_time(), self._task(queries, ks, False)
        scratch = self._scratch(len(queries.points), self._room(queries))
        self._call(self._searched, self.tree.walks(queries.k), scratch, task, 0)
        if not self._has_answered(task, time.thread_time() - began):
            return None
        offsets, size = scratch.voters.offsets, scratch.voters.offsets[-1]
        voters = Voters(offsets, *(column[:size] for column in scratch.voters[1:]))
        return voters, task.tally._replace(votes=scratch.votes[:size], parts=scratch.parts[:size])

    def predict(self, queries: Queries, ks: np.ndarray, workers: Workers) -> pa.Array | None:
        """Each query's class code or value, on all free threads. None if there was no room."""
        parts, count = [], len(queries.points)
        step = int(STEP_SECONDS / self.seconds_each) + BLOCK
        for first in range(0, count or 1, step):
            some = queries if count <= step else queries.take(slice(first, first + step))
            task = self._task(some, ks, self.seeks_clear_wins and queries.radius == np.inf)
            began, work = time.thread_time(), functools.partial(self._work, task)
            threads = workers.together(work, len(some.points) * self.seconds_each)
            if not self._has_answered(task, threads * (time.thread_time() - began)):
                return None
            parts.append(voted(task.tally, task.tally.prediction))
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)

    def _work(self, task: Task, is_caller: bool) -> bool:
        if not is_caller and task.counters[TAKEN] >= len(task.queries.points):
            return False
        me, each = threading.get_ident(), self._room(task.queries)
        room, scratch = self._kept.get(me) or (0, None)
        if room < each:
            scratch = self._scratch(BLOCK, each)
            if each <= MOST_KEPT:
                self._kept[me] = each, scratch
        return bool(self._call(self._searched, self.tree.walks(task.queries.k), scratch, task, POLLS * is_caller))
