"""Search and vote in one native call. Where the search is quick, the Python between kernels would take as long, and
it holds the GIL, so that more cores would not help. The call is made of the same pieces as the general path.

Several threads can make one call together. Each takes a few rows at a time, so one that starts late delays no other.
"""

import functools
import threading
import time
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.model.vote import UNIFORM, Rules, Tally, Voters, average_values, count_classes, empty_tally, voted
from knnsql.neighbors.entries import list_entries
from knnsql.parallel import Workers
from knnsql.search.bounds import filter_radius
from knnsql.search.compiler import compiled, entry_point, fetch_add, inlined
from knnsql.search.index import STEP_SECONDS, Index
from knnsql.search.neighbors import TIE, Neighbors, Queries, measure_and_cut
from knnsql.search.space import Space, count_of
from knnsql.search.tree import Layout, Tree, Variant, Walks, gather, search_tree

# Rows that a thread takes at a time: their candidates stay in the first-level cache.
BLOCK = 64
# The counters that the threads of a call share: of rows, and then of candidates.
TAKEN, DONE, FAILED, MEASURED, KEPT = range(5)
# How often the caller looks whether the other threads have finished their last rows, before it goes to sleep.
POLLS = 100_000


class Lookup(NamedTuple):
    """From a point to its entries, and from an entry to what it brings to a vote. An empty array is not needed."""

    starts: np.ndarray
    examples: np.ndarray
    outcome: np.ndarray
    counts: np.ndarray
    mass: np.ndarray
    variance: np.ndarray
    class_weights: np.ndarray
    # Where each point is one example: the class at each place in the tree's leaves, so that neighbours' lie together.
    placed: np.ndarray


class Scratch(NamedTuple):
    """Where each point is one entry, the voters share their offsets and distances with `found`."""

    found: Neighbors
    entry: np.ndarray
    voters: Voters
    totals: np.ndarray  # a zero for each class
    winners: np.ndarray  # for each query, the class that is sure to win, or -1
    votes: np.ndarray  # and `parts`, as a tally has them
    parts: np.ndarray


class Task(NamedTuple):
    """What the threads of a call share."""

    queries: Queries
    radius: float  # in the tree's coordinates
    ks: np.ndarray
    seeks_clear_wins: bool
    tally: tuple[np.ndarray, ...]  # its arrays by query
    counters: np.ndarray


@inlined
def _list_voters(lookup: Lookup, scratch: Scratch) -> bool:
    """Turn the points found into voters. False if there is no room for them."""
    found, voters, entry, count = scratch.found, scratch.voters, scratch.found.point, len(scratch.found.offsets) - 1
    if len(lookup.starts):
        entry = scratch.entry
        if list_entries(found, 0, lookup.starts, len(entry), voters.offsets, entry, voters.distance) < count:
            return False
    size = voters.offsets[count]
    if len(lookup.examples):
        gather(lookup.examples, entry, size, scratch.entry)
        entry = scratch.entry
    gather(lookup.outcome, entry, size, voters.outcome)
    gather(lookup.counts, entry, size, voters.counts)
    gather(lookup.mass, entry, size, voters.mass)
    gather(lookup.variance, entry, size, voters.variance)
    return True


@inlined
def _drop_clear_wins(scratch: Scratch, k: int) -> None:
    """Note each winner that no distance can change, and drop that query's candidates, so that none is measured.

    Every example's vote must weigh the same. The candidates hold all the voters, and the cut at the k-th place takes
    away at most the votes past k. So a class that leads by more than those wins. Examples at one point are cut alike.
    """
    (offsets, point, _), voters, totals = scratch.found, scratch.voters, scratch.totals
    kept = stop = last_voter = 0
    for i in range(len(offsets) - 1):
        start, stop, first_voter, last_voter = stop, offsets[i + 1], last_voter, voters.offsets[i + 1]
        entries, leader, most, second, examples = range(np.uintp(first_voter), np.uintp(last_voter)), 0, 0.0, 0.0, 0
        for at in entries:
            label, count = voters.outcome[at], count_of(voters.counts, at)
            total = totals[np.uintp(label)] = totals[np.uintp(label)] + count
            leader, most, examples = label if total > most else leader, max(most, total), examples + count
        totals[np.uintp(leader)] = 0.0
        for at in entries:
            second = max(second, totals[np.uintp(voters.outcome[at])])
            totals[np.uintp(voters.outcome[at])] = 0.0
        is_clear = most - max(examples - k, 0) * (stop - start > 1) > second * (1 + 2 * TIE)
        scratch.winners[i] = leader if is_clear else -1
        for at in range(start, start if is_clear else stop):
            point[kept] = point[at]
            kept += 1
        offsets[i + 1] = kept


@inlined
def _find_voters(tree: Any, walks: Walks, task: Task, rows: Any, scratch: Scratch, variant: Any) -> bool:
    """False if there was no room for the candidates or for the voters."""
    (layout, space, lookup, _), (offsets, point, distance), asked = tree, scratch.found, task.queries
    queries, count = Queries(asked.points[rows], asked.k, asked.radius, asked.windows[rows]), len(offsets) - 1
    is_raw = task.seeks_clear_wins and len(lookup.placed) > 0
    if search_tree(layout, queries, task.radius, walks, offsets, point, is_raw, variant) < count:
        return False
    if is_raw:
        gather(lookup.placed, point, offsets[count], scratch.voters.outcome)
        _drop_clear_wins(scratch, queries.k)
        gather(layout.boxes.point, point, offsets[count], point)
    elif task.seeks_clear_wins:
        if not _list_voters(lookup, scratch):
            return False
        _drop_clear_wins(scratch, queries.k)
    fetch_add(task.counters, MEASURED, offsets[count])
    fetch_add(task.counters, KEPT, measure_and_cut(space, queries, offsets, point, distance))
    return _list_voters(lookup, scratch)


@inlined
def _for_rows(scratch: Scratch, count: int) -> Scratch:
    (offsets, point, distance), entry, voters, totals, winners, votes, parts = scratch
    voters = Voters(voters[0][: count + 1], voters[1], voters[2], voters[3], voters[4], voters[5])
    return Scratch(Neighbors(offsets[: count + 1], point, distance), entry, voters, totals, winners, votes, parts)


@inlined
def _classify(tree: Any, task: Task, scratch: Scratch, tally: Tally) -> None:
    count_classes(scratch.voters, task.ks, tree[3], tree[2].class_weights, scratch.totals, tally)
    for i in range(len(tally.prediction) if task.seeks_clear_wins else 0):
        tally.prediction[i] = max(tally.prediction[i], scratch.winners[i])
        tally.voter_count[i] += scratch.winners[i] >= 0


@inlined
def _regress(tree: Any, task: Task, scratch: Scratch, tally: Tally) -> None:
    average_values(scratch.voters, task.ks, tree[3], scratch.entry, tally)


@functools.cache
def _kernel(variant: Variant, has_classes: bool) -> Any:
    def search_and_vote(
        tree: tuple[Layout, Space, Lookup, Rules], walks: Walks, scratch: Scratch, task: Task, polls: int
    ) -> bool:
        """Take rows until none is left, and return whether the other threads have finished theirs."""
        count, block, (prediction, support, nearest, voter_count) = len(task.tally[0]), len(scratch.winners), task.tally
        first = fetch_add(task.counters, TAKEN, block)
        while first < count:
            rows, size = slice(first, first + block), min(block, count - first)
            own = _for_rows(scratch, size)
            tally = Tally(prediction[rows], support[rows], nearest[rows], voter_count[rows], own.votes, own.parts)
            if not _find_voters(tree, walks, task, rows, own, variant):
                fetch_add(task.counters, FAILED, size)
            elif has_classes:
                _classify(tree, task, own, tally)
            else:
                _regress(tree, task, own, tally)
            fetch_add(task.counters, DONE, size)
            first = fetch_add(task.counters, TAKEN, block)
        for _ in range(polls):  # noqa: SIM110
            if fetch_add(task.counters, DONE, 0) == count:
                return True
        return False

    return compiled(search_and_vote)


def is_loaded() -> bool:
    return bool(_kernel.cache_info().currsize)


class Fused:
    """One predictor's fused kernel, with the tree that it searches."""

    def __init__(self, index: Index, tree: Tree, lookup: Lookup, rules: Rules, entries_per_point: int) -> None:
        self.index, self.tree, self.lookup = index, tree, lookup
        self.has_classes = bool(len(lookup.class_weights))
        self.kind = np.int32 if self.has_classes else np.float64
        self.spare, self.entries_per_point = 3, entries_per_point
        is_unweighted = rules.weights == UNIFORM and not len(lookup.mass) and (lookup.class_weights == 1).all()
        self.seeks_clear_wins = bool(self.has_classes and is_unweighted and rules.positive < 0)
        if self.seeks_clear_wins and not len(lookup.starts):
            points = tree.layout.boxes.point
            lookup = lookup._replace(
                placed=lookup.outcome.take(lookup.examples.take(points) if len(lookup.examples) else points)
            )
        self._fixed, self._own = (tree.layout, tree.space, lookup, rules), dict[int, tuple[int, Scratch]]()
        nothing = self._task(Queries(np.empty((0, 1)), 1), np.ones(1, np.int64), False)
        arguments = self._fixed, tree.walks(1), self._scratch(1, 1), nothing, 0
        self._call = entry_point(_kernel(tree.variant, self.has_classes), arguments)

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
        tally = empty_tally(len(queries.points), 0, self.kind)[:4]
        return Task(queries, radius, ks, bool(seeks_clear_wins), tally, np.zeros(5, np.int64))

    def _has_answered(self, task: Task, seconds: float) -> bool:
        """False if ties gave some rows more voters than there was room for. There is more room the next time."""
        _, count, failed, measured, kept = task.counters.tolist()
        if failed:
            self.spare *= 4
            return False
        if task.seeks_clear_wins and 2 * measured > count * task.queries.k:
            self.seeks_clear_wins = False  # They are too rare to pay.
        if count and (current := self.index.current) and current.filter is self.tree:
            self.index.record(current, seconds, count, measured, kept)
        return True

    def vote(self, queries: Queries, ks: np.ndarray) -> tuple[Voters, Tally] | None:
        """On this thread alone. None if there was no room."""
        began, task = time.thread_time(), self._task(queries, ks, False)
        scratch = self._scratch(len(queries.points), self._room(queries))
        self._call(self._fixed, self.tree.walks(queries.k), scratch, task, 0)
        if not self._has_answered(task, time.thread_time() - began):
            return None
        offsets, size = scratch.voters.offsets, scratch.voters.offsets[-1]
        voters = Voters(offsets, *(column[:size] for column in scratch.voters[1:]))
        return voters, Tally(*task.tally, scratch.votes[:size], scratch.parts[:size])  # type: ignore[call-arg]

    def predict(self, queries: Queries, ks: np.ndarray, workers: Workers) -> pa.Array | None:
        """Each query's class code or value, on all free threads. None if there was no room."""
        parts, count = [], len(queries.points)
        step = int(STEP_SECONDS / self.seconds_each) + BLOCK
        for first in range(0, count or 1, step):
            some = queries if count <= step else queries.take(slice(first, first + step))
            task = self._task(some, ks, self.seeks_clear_wins and queries.radius == np.inf and ks[0] > 0)
            began, work = time.thread_time(), functools.partial(self._work, task)
            threads = workers.together(work, len(some.points) * self.seconds_each)
            if not self._has_answered(task, threads * (time.thread_time() - began)):
                return None
            parts.append(voted(task.tally[3], task.tally[0]))
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)

    def _work(self, task: Task, is_caller: bool) -> bool:
        me, each = threading.get_ident(), self._room(task.queries)
        if me not in self._own or self._own[me][0] < each:
            self._own[me] = each, self._scratch(BLOCK, each)
        return bool(self._call(self._fixed, self.tree.walks(task.queries.k), self._own[me][1], task, POLLS * is_caller))
