"""Search and vote in one native call. Where the search is quick, the Python between kernels would take as long, and
it holds the GIL, so that more cores would not help."""

import functools
import threading
import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from knnsql.model.vote import UNIFORM, Ballots, Rules, Tally, Voters, empty_tally, voted
from knnsql.neighbors.arrays import in_row_order
from knnsql.neighbors.entries import Entries
from knnsql.neighbors.index import PIECE, NeighborIndex, Query
from knnsql.parallel import Workers
from knnsql.search.index import STEP_SECONDS, Index
from knnsql.search.neighbors import Neighbors, Queries
lazy from knnsql.model.fused_kernel import TAKEN, Prepared, Scratch, SharedCall, search_and_classify, search_and_regress
lazy from knnsql.search.bounds import filter_radius
lazy from knnsql.search.tree import Tree

# Batches of this many rows are fused, up to this k. A kernel that is not stored is compiled once this many
# voters have been asked for: it takes seconds, and saves about 0.1 µs on each.
FEWEST_ROWS, MOST_K, COMPILED_AFTER = 64, 2000, 30_000_000
# Fusing ends once ties have called for room for this many more voters a row.
MOST_SPARE = 200
# A call reserves room for the most entries that any point has, so that must be small.
MOST_ENTRIES = 8
# Rows that a thread takes at a time: their candidates stay in the first-level cache.
BLOCK = 64
# How often the caller looks whether the other threads have finished their last rows, before it goes to sleep.
POLLS = 100_000
# A thread keeps its scratch space between calls, unless that has room for more candidates a row than this.
MOST_KEPT = 256


class Fused:
    """A predictor's fused way to answer. It gives None for a batch that the general way must answer."""

    def __init__(self, index: NeighborIndex, ballots: Ballots, rules: Rules, entries_per_point: int) -> None:
        self.index, self.ballots, self.rules, self.entries_per_point = index, ballots, rules, entries_per_point
        self.on_tree: FusedTree | None = None
        self._voters_asked = 0

    @staticmethod
    def suits(index: NeighborIndex, entries: Entries) -> bool:
        return not entries.in_row_order and entries.longest <= MOST_ENTRIES and index.metric.is_searched_as_reported

    def predict(self, query: Query, ks: np.ndarray, workers: Workers) -> pa.Array | None:
        """Each row's class code or value."""
        if not (on_tree := self._ready_for(query, ks, workers)):
            return None
        rows, queries = self.index.prepared(query)
        found = on_tree.predict(queries, ks, workers)
        return None if found is None else in_row_order([(rows, found)], len(query.matrix), found.type)

    def answer(
        self,
        result: Callable[[Voters, Tally], pa.Array],
        kind: pa.DataType,
        query: Query,
        ks: np.ndarray,
        workers: Workers,
    ) -> pa.Array | None:
        """As `Predictor.answer`."""
        if not (on_tree := self._ready_for(query, ks, workers)):
            return None
        rows, queries = self.index.prepared(query)

        def piece(some: slice) -> tuple[np.ndarray, pa.Array] | None:
            votes = on_tree.vote(queries.take(some), ks)
            return votes and (rows[some], result(*votes))

        pieces = workers.spans(len(rows), on_tree.seconds_each, PIECE * 8 // (query.k + 3)) if len(rows) else []
        parts = [part for part in workers.map(piece, pieces) if part]
        return in_row_order(parts, len(query.matrix), kind) if len(parts) == len(pieces) else None

    def _ready_for(self, query: Query, ks: np.ndarray, workers: Workers) -> FusedTree | None:
        """None unless the query is a plain one on a quick tree, and its kernel is stored or worth compiling."""
        is_plain = len(ks) == 1 and query.excluded is None and not query.next_group and 0 < ks[0] <= MOST_K
        if not is_plain or len(query.matrix) < FEWEST_ROWS:
            return None
        if not self._voters_asked:
            self.index.try_out(query, workers)
        self._voters_asked += len(query.matrix) * query.k
        if self.index.is_crowded or not (tree := self.index.searcher.quick_tree()):
            return None
        if not (on_tree := self.on_tree) or on_tree.tree is not tree:
            on_tree = self.on_tree = FusedTree(
                self.index.searcher, tree, self.ballots, self.rules, self.entries_per_point
            )
        is_ready = on_tree.spare <= MOST_SPARE and on_tree.load(may_compile=self._voters_asked >= COMPILED_AFTER)
        return on_tree if is_ready else None


class FusedTree:
    """The fused kernel with one tree, and each thread's scratch space."""

    def __init__(self, index: Index, tree: Tree, ballots: Ballots, rules: Rules, entries_per_point: int) -> None:
        self.index, self.tree, self.ballots = index, tree, ballots
        self.has_classes = bool(len(ballots.class_weights))
        self.kind = np.int32 if self.has_classes else np.float64
        self.spare, self.entries_per_point = 3, entries_per_point
        is_unweighted = rules.weights == UNIFORM and not len(ballots.mass) and (ballots.class_weights == 1).all()
        self.seeks_clear_wins = bool(self.has_classes and is_unweighted and rules.positive < 0)
        placed_classes = ballots.outcome[:0]
        if self.seeks_clear_wins and not len(ballots.starts):
            points = tree.layout.boxes.point
            placed_classes = ballots.outcome.take(ballots.examples.take(points) if len(ballots.examples) else points)
        self._prepared = Prepared(tree.layout, tree.space, ballots, rules, placed_classes)
        self._kept: dict[int, tuple[int, Scratch]] = {}  # by thread id, with the room that it has for each row
        self._kernel = (search_and_classify if self.has_classes else search_and_regress).fixing(tree.variant)
        self._is_loaded = self._is_missing = False

    def load(self, may_compile: bool) -> bool:
        """Whether the kernel can be called. It is looked for once among the stored ones."""
        if not self._is_loaded and (may_compile or not self._is_missing):
            nothing = self._shared_call(Queries(np.empty((0, 1)), 1), np.ones(1, np.int64), False)
            arguments = self._prepared, self.tree.walks(1), self._scratch(1, 1), nothing, 0, self.tree.variant
            self._is_loaded = bool(self._kernel.load(arguments, may_compile))
            self._is_missing = not self._is_loaded
        return self._is_loaded

    @property
    def seconds_each(self) -> float:
        assert self.index.current
        return max(self.index.current.seconds_each, 1e-8)

    def _room(self, queries: Queries) -> int:
        """How many candidates a query may have, on average."""
        return queries.expected + queries.expected // 8 + self.spare

    def _scratch(self, rows: int, each: int) -> Scratch:
        ballots, room = self.ballots, rows * each + 2048
        found = Neighbors(np.empty(rows + 1, np.int64), np.empty(room, np.int32), np.empty(room))
        offsets, _, distance = found
        if len(ballots.starts):
            room *= self.entries_per_point
            offsets, distance = np.empty(rows + 1, np.int64), np.empty(room)
        optional = (
            np.empty(room if len(one) else 0, one.dtype) for one in (ballots.counts, ballots.mass, ballots.variance)
        )
        voters = Voters(offsets, distance, np.empty(room, self.kind), *optional)
        totals, winners = np.zeros(len(ballots.class_weights)), np.empty(rows, np.int32)
        return Scratch(found, np.empty(room, np.int32), voters, totals, winners, np.empty(room), np.empty(room))

    def _shared_call(self, queries: Queries, ks: np.ndarray, seeks_clear_wins: bool) -> SharedCall:
        radius = filter_radius(self.tree.space, queries) if queries.radius < np.inf else np.inf
        tally = empty_tally(len(queries.points), 0, self.kind)
        return SharedCall(queries, radius, ks, seeks_clear_wins, tally, np.zeros(5, np.int64))

    def _has_answered(self, call: SharedCall, seconds: float) -> bool:
        """False if ties gave some rows more voters than there was room for. There is more room the next time."""
        _, count, failed, measured, kept = call.counters.tolist()
        if failed:
            self.spare *= 4
            return False
        if call.seeks_clear_wins and 2 * measured > max(count, 1000) * call.queries.k:
            self.seeks_clear_wins = False  # They are too rare to pay.
        if count and (current := self.index.current) and current.filter is self.tree:
            self.index.record(current, seconds, count, measured, kept)
        return True

    def vote(self, queries: Queries, ks: np.ndarray) -> tuple[Voters, Tally] | None:
        """On this thread alone. None if there was no room."""
        began, call = time.thread_time(), self._shared_call(queries, ks, False)
        scratch = self._scratch(len(queries.points), self._room(queries))
        self._run(scratch, call, 0)
        if not self._has_answered(call, time.thread_time() - began):
            return None
        offsets, size = scratch.voters.offsets, scratch.voters.offsets[-1]
        voters = Voters(offsets, *(column[:size] for column in scratch.voters[1:]))
        return voters, call.tally._replace(votes=scratch.votes[:size], parts=scratch.parts[:size])

    def predict(self, queries: Queries, ks: np.ndarray, workers: Workers) -> pa.Array | None:
        """Each query's class code or value, on all free threads. None if there was no room."""
        parts, count = [], len(queries.points)
        step = int(STEP_SECONDS / self.seconds_each) + BLOCK
        for first in range(0, count or 1, step):
            some = queries if count <= step else queries.take(slice(first, first + step))
            call = self._shared_call(some, ks, self.seeks_clear_wins and queries.radius == np.inf)
            began, work = time.thread_time(), functools.partial(self._work, call)
            threads = workers.together(work, len(some.points) * self.seconds_each)
            if not self._has_answered(call, threads * (time.thread_time() - began)):
                return None
            parts.append(voted(call.tally, call.tally.prediction))
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)

    def _work(self, call: SharedCall, is_caller: bool) -> bool:
        if not is_caller and call.counters[TAKEN] >= len(call.queries.points):
            return False
        me, each = threading.get_ident(), self._room(call.queries)
        room, scratch = self._kept.get(me) or (0, None)
        if scratch is None or room < each:
            scratch = self._scratch(BLOCK, each)
            if each <= MOST_KEPT:
                self._kept[me] = each, scratch
        return self._run(scratch, call, POLLS if is_caller else 0)

    def _run(self, scratch: Scratch, call: SharedCall, polls: int) -> bool:
        walks, variant = self.tree.walks(call.queries.k), self.tree.variant
        return bool(self._kernel.native(self._prepared, walks, scratch, call, polls, variant))
