"""A query's candidates so far: an unsorted list, and a branch-free bound on its k-th value.

Lists live in flat arrays, with 32 spare places after them for whole-vector stores.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from knnsql.native.helpers import helper
from knnsql.search.lanes import LANES
from knnsql.search.neighbors import Queries
lazy from knnsql.search.simd import choose, first_lanes, load, lowest, sample, splat, store, tagged

# The longest list that `write_sorted` sorts: its keys have eight bits for a place.
SORTED_UP_TO = 256
LAST = 0x7FFFFFFF  # no key comes after this


class ListCapacity:
    """The length of the lists of a filter that serves many queries at once. Ties can call for any length."""

    def __init__(self) -> None:
        self.length = 256

    def fill[Lists](self, queries: Queries, attempt: Callable[[Queries, int], tuple[int, Lists]]) -> tuple[int, Lists]:
        """Try ever longer lists. An attempt says how many queries, from the first, had room for all candidates."""
        length = self.length + 3 * queries.expected
        while True:
            queries = queries.take(slice(max(1, (1 << 21) // length)))
            done, lists = attempt(queries, length)
            if done < len(queries.points):
                length *= 4
                self.length = min(length, 1 << 14)
            if done or not len(queries.points):
                return done, lists


@helper
def _one(positive: int) -> Any:
    """A 1 that the compiler cannot see. It adds that under a mask in one instruction, but a plain 1 in two."""
    return splat(min(positive, 1), np.int32)


@helper
def kth_bound(values: np.ndarray, point: np.ndarray, start: int, held: int, counts: np.ndarray, k: int) -> Any:
    """A value with at least k examples at or below it, or infinity. For up to 32 values it is the least such.

    It counts the examples at or below each of 32 pivots at once, and pads the list with NaN.
    """
    store(values, start + held, splat(np.nan, values))
    pivots = load(values, start) if held <= LANES else sample(values, start, held)
    below, one = splat(0, np.int32), _one(k)
    if len(counts):
        for at in range(np.uintp(start), np.uintp(start + held)):
            below = choose(pivots >= values[at], below + counts[np.uintp(point[at])], below)
    else:
        other = below
        for i in range(start, start + held, 8):
            for j in range(0, 8, 2):
                below = choose(pivots >= values[np.uintp(i + j)], below + one, below)
                other = choose(pivots >= values[np.uintp(i + j + 1)], other + one, other)
        below = below + other
    return lowest(choose(below >= k, pivots, np.inf))


@helper
def next_review(held: int) -> int:
    """The length at which to bound a list again. Growing by a quarter keeps the cost linear."""
    return held + max(5, held >> 2)


@helper
def write_sorted(values: np.ndarray, point: np.ndarray, held: int, keys: np.ndarray, out: np.ndarray, at: int) -> None:
    """Copy the points to out[at:], nearly in order of value, which leaves the exact sort no branch to mispredict."""
    for block in range(0, held, LANES):
        store(keys, block, choose(first_lanes(held - block), tagged(load(values, block), block), LAST))
    for block in range(0, held, LANES):
        mine, one = load(keys, block), _one(len(keys))
        rank = other = splat(0, np.int32)
        for i in range(0, held, 2):
            rank = choose(mine > keys[np.uintp(i)], rank + one, rank)
            other = choose(mine > keys[np.uintp(i + 1)], other + one, other)
        store(keys, SORTED_UP_TO + block, rank + other)
    for i in range(held):
        out[np.uintp(at + keys[SORTED_UP_TO + i])] = point[i]
