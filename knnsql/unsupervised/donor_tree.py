"""Exact search for donors, the rows that fill a gap, by a distance over the columns that two rows share.

    d²(q, x) ∝ Σ min((w·(q − x))², cap) / Σ mass, both sums over the columns that q and x both have

That is no metric, so the usual index cannot serve it. This k-d tree splits first on whether a column is there, and
then on values. If all of a node's rows have the columns A, and some have the columns U, then for each of its rows

    d² ≥ Σ over q's columns in A of min((w·outside)², cap) / Σ over q's columns in U of mass

where `outside` is how far q lies outside the node's box: the numerator can only grow, and the denominator only shrink.
"""

from typing import NamedTuple

import numpy as np

from knnsql.native.helpers import helper, larger, smaller
from knnsql.native.kernel import Kernel
from knnsql.parallel import Workers
from knnsql.search.neighbors import TIE, Neighbors

LEAF = 96
# A squared radius is wider by this factor: by two TIEs for a tie, and by one for the rounding of a bound.
_WIDER = 1 + 3 * TIE


class Measure(NamedTuple):
    """An item for each column. One that is not compared has a mass of 0."""

    weights: np.ndarray
    caps: np.ndarray  # a category's mass, and infinity for a number
    masses: np.ndarray


class DonorTree(NamedTuple):
    """Node g is the root of group g. A node's second child follows its first."""

    columns: np.ndarray  # columns × rows in the tree's order, with NaN for a gap
    nodes: np.ndarray  # start, stop, and the first child or 0
    low: np.ndarray  # nodes × columns, and infinite unless all of the node's rows have the column
    high: np.ndarray
    has: np.ndarray  # whether any of them has it


class Scratch(NamedTuple):
    """What one thread's searches work in."""

    best: np.ndarray  # the k least squared distances, in order
    waiting: np.ndarray  # a stack of nodes to visit
    bounds: np.ndarray  # of the nodes in `waiting`
    totals: np.ndarray  # the numerator, for each row of a leaf
    masses: np.ndarray  # the denominator

    @classmethod
    def of(cls, k: int, depth: int) -> Scratch:
        return cls(np.empty(k), np.empty(depth + 2, np.int64), np.empty(depth + 2), np.empty(LEAF), np.empty(LEAF))


@helper
def _split(columns: np.ndarray, measure: Measure, start: int, stop: int) -> tuple[int, float]:
    """A column, or -1 if the rows are all alike, and the greatest value that goes to the first child."""
    column, cut, most_mixed, widest = -1, np.inf, 0, 0.0
    for j in range(len(columns)):
        if measure.masses[j] == 0:
            continue
        values, count, total, low, high = columns[j, start:stop], 0, 0.0, np.inf, -np.inf
        for i in range(len(values)):
            if values[i] == values[i]:
                count, total, low, high = count + 1, total + values[i], min(low, values[i]), max(high, values[i])
        mixed = min(count, len(values) - count)
        if mixed > most_mixed:
            column, cut, most_mixed = j, np.inf, mixed
        elif count and not most_mixed:
            width = min(((high - low) * measure.weights[j]) ** 2, measure.caps[j])
            if width > widest:
                column, cut, widest = j, total / count if low <= total / count < high else low, width
    return column, cut


@Kernel
def _grow(columns: np.ndarray, measure: Measure, order: np.ndarray, nodes: np.ndarray, first: int, count: int) -> int:
    """Split the nodes of one level, from `first` to `count`. Returns the new number of nodes."""
    for node in range(first, count):
        start, stop = nodes[node, 0], nodes[node, 1]
        if stop - start <= LEAF:
            continue
        column, cut = _split(columns, measure, start, stop)
        if column < 0:
            continue
        middle, last = start, stop - 1
        while middle <= last:
            if columns[column, middle] <= cut:
                middle += 1
            elif not columns[column, last] <= cut:
                last -= 1
            else:
                order[middle], order[last] = order[last], order[middle]
                for j in range(len(columns)):
                    columns[j, middle], columns[j, last] = columns[j, last], columns[j, middle]
        nodes[node, 2] = count
        nodes[count, 0], nodes[count, 1], nodes[count + 1, 0], nodes[count + 1, 1] = start, middle, middle, stop
        count += 2
    return count


@Kernel
def _measure_boxes(tree: DonorTree) -> None:
    for node in range(len(tree.nodes) - 1, -1, -1):
        child = tree.nodes[node, 2]
        for j in range(len(tree.columns)):
            if child:
                low = min(tree.low[child, j], tree.low[child + 1, j])
                high = max(tree.high[child, j], tree.high[child + 1, j])
                has = tree.has[child, j] or tree.has[child + 1, j]
            else:
                low, high, has = np.inf, -np.inf, False
                for value in tree.columns[j, tree.nodes[node, 0] : tree.nodes[node, 1]]:
                    if value == value:
                        low, high, has = min(low, value), max(high, value), True
                    else:
                        low, high = -np.inf, np.inf
            tree.low[node, j], tree.high[node, j], tree.has[node, j] = low, high, has


def build(
    columns: np.ndarray, measure: Measure, starts: np.ndarray, workers: Workers
) -> tuple[DonorTree, np.ndarray, int]:
    """The tree, the place that each of its rows came from, and its depth. It rearranges `columns` within each group."""
    order, nodes = np.arange(columns.shape[1]), np.zeros((2 * columns.shape[1] + len(starts), 3), np.int64)
    first, count, depth = 0, len(starts) - 1, 0
    nodes[:count, 0], nodes[:count, 1] = starts[:-1], starts[1:]
    while first < count:
        workers.check()
        first, count, depth = count, _grow(columns.size, columns, measure, order, nodes, first, count), depth + 1
    shape = count, len(columns)
    tree = DonorTree(columns, nodes[:count].copy(), np.empty(shape), np.empty(shape), np.empty(shape, bool))
    _measure_boxes(columns.size, tree)
    return tree, order, depth


@helper
def _bound(tree: DonorTree, measure: Measure, query: np.ndarray, column: int, node: int) -> float:
    """Infinite if none of the node's rows has the column, or shares one with the query."""
    total, mass = 0.0, 0.0
    if tree.has[node, column]:
        for j in range(len(query)):
            if query[j] == query[j] and tree.has[node, j]:
                outside = larger(larger(tree.low[node, j] - query[j], query[j] - tree.high[node, j]), 0.0)
                outside *= measure.weights[j]
                total, mass = total + smaller(outside * outside, measure.caps[j]), mass + measure.masses[j]
    return total / mass if mass else np.inf


@helper
def _measure_rows(
    tree: DonorTree, measure: Measure, query: np.ndarray, node: int, start: int, stop: int, scratch: Scratch
) -> float:
    """Both sums for some rows of a leaf. The mass of the columns that all of them have is left out, and returned."""
    totals, masses, shared = scratch.totals, scratch.masses, 0.0
    for i in range(LEAF):
        totals[i], masses[i] = 0.0, 0.0
    # The few rows that follow are measured too, for a loop's vector instructions leave an odd end to slow ones.
    stop = start + (stop - start + 15) // 16 * 16
    for j in range(len(query)):
        value, weight, cap, mass = query[j], measure.weights[j], measure.caps[j], measure.masses[j]
        if value != value or not tree.has[node, j]:
            continue
        values = tree.columns[j, start:stop]
        if tree.low[node, j] > -np.inf:
            shared += mass
            for i in range(len(values)):
                difference = (values[i] - value) * weight
                totals[i] += smaller(difference * difference, cap)
        else:
            for i in range(len(values)):
                difference = (values[i] - value) * weight
                totals[i] += smaller(difference * difference, cap) if difference == difference else 0.0
                masses[i] += mass if difference == difference else 0.0
    return shared


@helper
def _count_within(totals: np.ndarray, masses: np.ndarray, shared: float, radius: float) -> int:
    """Most leaves have no row that near, and a loop with no branch finds that out sooner."""
    count = 0
    for i in range(len(totals)):
        count += totals[i] <= radius * (shared + masses[i])
    return count


@helper
def _insert(best: np.ndarray, square: float) -> None:
    at = len(best) - 1
    while at > 0 and best[at - 1] > square:
        best[at] = best[at - 1]
        at -= 1
    best[at] = square


@helper
def _add_nearest(
    tree: DonorTree,
    measure: Measure,
    query: np.ndarray,
    column: int,
    root: int,
    scratch: Scratch,
    out: Neighbors,
    end: int,
) -> int:
    """Add one query's donors to `out` at `end`, with squared distances. Returns the new end."""
    best, waiting, bounds = scratch.best, scratch.waiting, scratch.bounds
    for i in range(len(best)):
        best[i] = np.inf
    top, radius = 1, np.inf
    waiting[0], bounds[0] = root, _bound(tree, measure, query, column, root)
    while top:
        top -= 1
        node = waiting[top]
        if bounds[top] > radius or bounds[top] == np.inf:
            continue
        child = tree.nodes[node, 2]
        if child:
            one, two = _bound(tree, measure, query, column, child), _bound(tree, measure, query, column, child + 1)
            nearer = 0 if one <= two else 1
            waiting[top], waiting[top + 1] = child + 1 - nearer, child + nearer
            bounds[top], bounds[top + 1] = max(one, two), min(one, two)
            top += 2
            continue
        for start in range(tree.nodes[node, 0], tree.nodes[node, 1], LEAF):
            stop = min(start + LEAF, tree.nodes[node, 1])
            shared = _measure_rows(tree, measure, query, node, start, stop, scratch)
            totals, masses, wanted = scratch.totals, scratch.masses, tree.columns[column, start:stop]
            if radius < np.inf and not _count_within(totals[: stop - start], masses, shared, radius):
                continue
            for i in range(len(wanted)):
                mass = shared + masses[i]
                if mass > 0 and totals[i] <= radius * mass and wanted[i] == wanted[i]:
                    square = totals[i] / mass
                    out.point[end], out.distance[end] = start + i, square
                    end += 1
                    if square < best[-1]:
                        _insert(best, square)
                        radius = best[-1] * _WIDER
    return end


@Kernel
def find_donors(
    tree: DonorTree,
    measure: Measure,
    queries: np.ndarray,
    groups: np.ndarray,
    column: int,
    scratch: Scratch,
    out: Neighbors,
) -> int:
    """Each query's k nearest rows that have the column, all that tie with the last, and perhaps more, unsorted.

    Distances are squared. It stops when `out` has no room for every row, and returns the number of queries done.
    """
    out.offsets[0] = 0
    for i in range(len(groups)):
        if out.offsets[i] + tree.columns.shape[1] > len(out.point):
            return i
        out.offsets[i + 1] = _add_nearest(tree, measure, queries[i], column, groups[i], scratch, out, out.offsets[i])
    return len(groups)
