"""The loop of one-to-one matching: a heap of queries, each under the distance of its nearest free candidate."""

from typing import NamedTuple

import numpy as np

from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.neighbors.arrays import gathered
from knnsql.search.neighbors import TIE


class Queues(NamedTuple):
    """Equal rows, or equal examples, as linked lists in the table's order. -1 ends one. All are int32."""

    queue_of: np.ndarray  # each item's query or pool
    first: np.ndarray  # each queue's earliest item that is not paired
    following: np.ndarray  # the item after each

    def copy(self) -> Queues:
        return self._replace(first=self.first.copy())


class Candidates(NamedTuple):
    """Query i has the candidates start[i]:stop[i], sorted by distance and then by example.

    A candidate is a pool, named by the example that was its first when the index was built. Any pool that is not listed
    comes after the query's last distance and example. That distance is infinite if there is none.
    """

    start: np.ndarray
    stop: np.ndarray
    last_distance: np.ndarray
    last_example: np.ndarray
    distance: np.ndarray
    example: np.ndarray

    @classmethod
    def empty(cls, queries: int) -> Candidates:
        start, stop = np.zeros((2, queries), np.int64)
        return cls(start, stop, np.zeros(queries), np.zeros(queries, np.int32), np.empty(0), np.empty(0, np.int32))

    def compacted(self, room: int) -> Candidates:
        """The lists one after another, followed by space for at least `room` more candidates."""
        offsets, kept = gathered(self.start, self.stop)
        distance = np.empty(2 * (len(kept) + room))
        example = np.empty(len(distance), np.int32)
        distance[: len(kept)], example[: len(kept)] = self.distance[kept], self.example[kept]
        return self._replace(start=offsets[:-1].copy(), stop=offsets[1:].copy(), distance=distance, example=example)


class Pairs(NamedTuple):
    """Each row's example, or -1, and its distance."""

    example: np.ndarray
    distance: np.ndarray

    @classmethod
    def empty(cls, rows: int) -> Pairs:
        return cls(np.full(rows, -1, np.int32), np.empty(rows))


@helper
def _is_before(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    if row < other_row:
        return distance <= other_distance * (1 + TIE)
    return distance * (1 + TIE) < other_distance


@helper
def _sift_down(keys: np.ndarray, heap: np.ndarray, size: int, at: int) -> None:
    key, row = keys[at], heap[at]
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _is_before(keys[child + 1], heap[child + 1], keys[child], heap[child]):
            child += 1
        if not _is_before(keys[child], heap[child], key, row):
            break
        keys[at], heap[at] = keys[child], heap[child]
        at = child
    keys[at], heap[at] = key, row


@helper
def _nearest_distance(candidates: Candidates, examples: Queues, query: int) -> float:
    """Of the query's first pool that is not empty, or else a lower bound. It drops the empty ones before that."""
    at, stop = candidates.start[query], candidates.stop[query]
    while at < stop and examples.first[examples.queue_of[candidates.example[at]]] < 0:
        at += 1
    candidates.start[query] = at
    distance: float = candidates.distance[at] if at < stop else candidates.last_distance[query]
    return distance


@helper
def _earliest_example(candidates: Candidates, examples: Queues, query: int, distance: float) -> int:
    """The earliest free example at the query's nearest distance, or -1 if that may be one that it has not listed."""
    best = -1
    for at in range(candidates.start[query], candidates.stop[query]):
        # A pool's first example only gets later, so the rest cannot beat one that is earlier than their names.
        if candidates.distance[at] != distance or 0 <= best < candidates.example[at]:
            break
        first = examples.first[examples.queue_of[candidates.example[at]]]
        if first >= 0 and (best < 0 or first < best):
            best = first
    if distance == candidates.last_distance[query] and best > candidates.last_example[query]:
        return -1
    return best


@Kernel
def _take_pairs(
    candidates: Candidates,
    rows: Queues,
    examples: Queues,
    pairs: Pairs,
    keys: np.ndarray,
    heap: np.ndarray,
    stalled: np.ndarray,
) -> int:
    """The heap has each query's first row. A key may be too low, and is raised when it comes to the top."""
    size, count = len(heap), 0
    for at in range(size - 1, -1, -1):
        keys[at] = _nearest_distance(candidates, examples, rows.queue_of[heap[at]])
        _sift_down(keys, heap, size, at)
    while size and count < len(stalled):
        row = heap[0]
        query = rows.queue_of[row]
        distance = _nearest_distance(candidates, examples, query)
        is_done = distance == np.inf
        if distance == keys[0] and not is_done:
            example = _earliest_example(candidates, examples, query, distance)
            if example < 0:
                stalled[count] = query
                count += 1
            else:
                pairs.example[row], pairs.distance[row] = example, distance
                examples.first[examples.queue_of[example]] = examples.following[example]
                rows.first[query] = heap[0] = rows.following[row]
            is_done = example < 0 or heap[0] < 0
        keys[0] = distance
        if is_done:
            size -= 1
            keys[0], heap[0] = keys[size], heap[size]
        _sift_down(keys, heap, size, 0)
    return count


def take_pairs(candidates: Candidates, rows: Queues, examples: Queues, pairs: Pairs, most_stalled: int) -> np.ndarray:
    """Move the nearest pairs from the queues to `pairs`, until this many queries have stalled. Returns those.

    Only the pairs that are taken before the first one stalls are sure to be right.
    """
    has_hope = (candidates.start < candidates.stop) | (candidates.last_distance < np.inf)
    heap, stalled = rows.first[(rows.first >= 0) & has_hope], np.empty(most_stalled, np.int64)
    steps = 16 * len(rows.queue_of)
    return stalled[: _take_pairs(steps, candidates, rows, examples, pairs, np.empty(len(heap)), heap, stalled)]
