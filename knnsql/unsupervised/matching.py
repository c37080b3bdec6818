"""One-to-one matching: pairs are taken nearest first, and each example at most once.

The answer is that of sorting all pairs by distance, row and example, but each row lists only a few candidates.
`take_pairs` goes through those lists until a row has used up its own. That row stalls, since a pair that it has not
listed may come next. A trial run from there shows which rows will stall soon, and they search again together: wider or,
once that has cost as much as a new index, among only the free examples.

Equal rows search as one query, and equal examples are listed as one pool, so neither makes the lists longer.
"""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa

from knnsql.errors import counted
from knnsql.model import results
from knnsql.model.model import Model
from knnsql.model.predictors import Batch
from knnsql.neighbors.arrays import distinct_rows, from_numpy, lists, stable_order, starts_of, struct, view
from knnsql.notices import warn
from knnsql.parallel import Workers
from knnsql.search.neighbors import ALL
from knnsql.unsupervised.pairing import Candidates, Pairs, Queues, take_pairs

# The candidates that a query lists at first. Where examples are plentiful, hardly any needs more.
FIRST_WIDTH = 4
# A round of searching has a fixed cost, so it may list at least this many candidates.
LEAST_BUDGET = 1 << 16
# The most candidates that the stalled queries keep between them, at 12 bytes each.
MOST_CANDIDATES = 1 << 25


def one_to_one(model: Model, batch: Batch, workers: Workers) -> pa.Array:
    """As `results.neighbors`, but each example is used once. Every row gets a first before any gets a second."""
    size, k = len(batch.matrix), int(batch.ks[0])
    matcher, turns = _Matcher(model, batch, workers), list[tuple[np.ndarray, ...]]()
    while len(turns) < k:
        pairs = matcher.turn()
        rows = np.flatnonzero(pairs.example >= 0)
        turns.append((rows, np.full(len(rows), len(turns) + 1), pairs.distance[rows], pairs.example[rows]))
        if not len(rows):
            break
    rows, rank, distance, example = map(np.concatenate, zip(*turns, strict=True))
    order, counts = stable_order(rows), np.bincount(rows, minlength=size)
    _warn_of_leftovers(counts, k, model, matcher.free)
    items = struct(
        rank=from_numpy(rank[order]), distance=from_numpy(distance[order]), example=from_numpy(example[order])
    )
    return lists(starts_of(counts), items, counts > 0)


def _warn_of_leftovers(counts: np.ndarray, k: int, model: Model, free: int) -> None:
    unmatched, short = np.count_nonzero(counts == 0), np.count_nonzero((counts > 0) & (counts < k))
    facts = [f"{unmatched:,} with no match"] if unmatched else []
    if short and k != ALL:
        facts.append(f"{short:,} with fewer than {k:,} matches")
    if not facts:
        return
    conditions = [name for name in ("same", "before") if getattr(model.options, name)]
    # A join on text sets `within` by itself, to leave out the examples that share no term with a row.
    if model.options.within not in (None, model.metric.related_radius):
        conditions.insert(0, "within")
    if not free:
        cause = "Every example is taken. Add examples, or make the smaller side the source."
    elif conditions:
        cause = f"No free example is eligible for them. Relax {' or '.join(conditions)}, or add examples."
    else:
        cause = "They have a gap, or nothing in common with any free example. Check their values, or add examples."
    warn(f"Of {counted(len(counts), 'row')}, one_to_one leaves {' and '.join(facts)}. {cause}")


def _queues(queue_of: np.ndarray) -> Queues:
    """From each item's queue. The queues are numbered from 0, and none is empty."""
    order, starts = stable_order(queue_of), starts_of(np.bincount(queue_of))
    following = np.empty(len(order), np.int32)
    following[order[:-1]] = order[1:]
    following[order[starts[1:] - 1]] = -1
    return Queues(queue_of.astype(np.int32), order[starts[:-1]], following)


class _Matcher:
    def __init__(self, model: Model, batch: Batch, workers: Workers) -> None:
        self.model, self.batch, self.workers = model, batch, workers
        self.free = len(model.examples)

        keys = batch.matrix if batch.excluded is None else np.column_stack([batch.matrix, batch.excluded])
        self.rows = _queues(distinct_rows(keys)[1])
        self.sizes = np.bincount(self.rows.queue_of)
        count = len(self.sizes)
        self.candidates = Candidates.empty(count)
        self.used = 0  # of the room in `candidates`
        self.has_stalled = np.zeros(count, bool)

        # A copy of the model, so that its index is freed when one of the free examples takes over.
        self.searched, self.searched_examples = replace(model), np.arange(self.free, dtype=np.int32)
        self.widths = np.zeros(count, np.int64)  # how widely each query has searched that index
        self.listed, self.free_when_indexed = 0, self.free
        points = self.searched.index(workers).points
        # A row may exclude one of some equal examples and not the others, so those cannot be pooled.
        if points.counts is None or points.point_of is None or batch.excluded is not None:
            self.examples = _queues(self.searched_examples)
        else:
            self.examples = _queues(points.point_of)
            self._index_free_examples()
        self._search(np.arange(count), FIRST_WIDTH + 2 * (min(int(batch.ks[0]), 8) - 1))

    def turn(self) -> Pairs:
        """One more example for each row that can have one."""
        rows, pairs = self.rows.copy(), Pairs.empty(len(self.batch.matrix))
        free_before, width, searched = self.free, FIRST_WIDTH, 0
        while self.free:
            self.workers.check()
            is_stalled = len(take_pairs(self.candidates, rows, self.examples, pairs, most_stalled=1))
            free = free_before - int(np.count_nonzero(pairs.example >= 0))
            taken, self.free = self.free - free, free
            if not (is_stalled and free):
                break
            # A round costs about as much as the index and the heap, so it may spend as much again on searching.
            budget = max(LEAST_BUDGET, len(self.searched_examples), FIRST_WIDTH * len(self.sizes))
            # Rows that crowd list the same examples, so a round pairs only as many as one list holds.
            width = 2 * width if 4 * taken < searched else width // 2 if taken > searched else width
            widest = min(math.isqrt(budget), MOST_CANDIDATES // max(1, int(self.has_stalled.sum())))
            width = max(FIRST_WIDTH, min(width, widest))
            searched = self._search_again(self._soon_stalled(rows, budget // width), width, budget)
        return pairs

    def _soon_stalled(self, rows: Queues, most: int) -> np.ndarray:
        """The queries that would stall, in order, if no stalled one took anything."""
        candidates = self.candidates._replace(start=self.candidates.start.copy())
        return take_pairs(candidates, rows.copy(), self.examples.copy(), Pairs.empty(len(rows.queue_of)), most)

    def _search_again(self, stalled: np.ndarray, width: int, budget: int) -> int:
        """Give the first of these queries new candidates, and others as the budget allows. Returns how many."""
        wider = max(width, 4 * int(self.widths[stalled[0]]))
        if self.free < self.free_when_indexed and self.listed + wider * len(stalled) > len(self.searched_examples):
            self._index_free_examples()
        else:
            width = wider
        queries = stalled[self.widths[stalled] < width][: max(1, budget // width)]
        self.has_stalled[queries] = True
        self.listed += self._search(queries, width)
        return len(queries)

    def _index_free_examples(self) -> None:
        """The earliest free example of each pool stands for it."""
        self.searched_examples = np.sort(self.examples.first[self.examples.first >= 0])
        self.searched = self.model.subset(self.searched_examples)
        self.widths[:], self.listed, self.free_when_indexed = 0, 0, self.free

    def _search(self, queries: np.ndarray, width: int) -> int:
        """List `width` candidates for each query, and at least one for each further row. Returns how many in all."""
        self.widths[queries], listed = width, 0
        # Rounded up to a power of two, so that few values of k serve all the queries.
        ks = width + (1 << np.ceil(np.log2(self.sizes[queries])).astype(np.int64)) - 1
        for k in np.unique(ks).tolist():
            listed += self._list(queries[ks == k], min(k, len(self.searched_examples)))
        return listed

    def _list(self, queries: np.ndarray, k: int) -> int:
        batch, rows = self.batch, self.rows.first[queries]
        found = results.neighbors(self.searched, Batch(batch.matrix[rows], np.array([k])), self.workers)
        counts, items = np.diff(view(found.offsets)), found.flatten()
        distance, example = view(items.field("distance")), self.searched_examples[view(items.field("example"))]
        offsets = starts_of(counts)

        is_cut = (counts == k) & (k < len(self.searched_examples))
        last = offsets[1:][is_cut] - 1
        self.candidates.last_distance[queries] = np.inf
        self.candidates.last_distance[queries[is_cut]] = distance[last]
        self.candidates.last_example[queries[is_cut]] = example[last]

        if batch.excluded is not None:
            group = example if batch.groups.group_of is None else batch.groups.group_of[example]
            is_kept = group != np.repeat(batch.excluded[rows], counts)
            offsets, distance, example = starts_of(is_kept)[offsets], distance[is_kept], example[is_kept]
        self._store(queries, offsets, distance, example)
        return len(items)

    def _store(self, queries: np.ndarray, offsets: np.ndarray, distance: np.ndarray, example: np.ndarray) -> None:
        """New lists go after the others. When there is no room, those that they replaced are dropped."""
        if self.used + len(example) > len(self.candidates.example):
            self.candidates.start[queries] = self.candidates.stop[queries]
            self.candidates = self.candidates.compacted(room=len(example))
            self.used = int(self.candidates.stop[-1])
        candidates, place = self.candidates, slice(self.used, self.used + len(example))
        candidates.distance[place], candidates.example[place] = distance, example
        candidates.start[queries], candidates.stop[queries] = self.used + offsets[:-1], self.used + offsets[1:]
        self.used = place.stop
