"""Search and vote in one native call. Where the search is quick, the Python between kernels would take as long, and
it holds the GIL, so that more cores would not help. The call is made of the same pieces as the general path."""

import functools
import time
from typing import Any, NamedTuple

import numpy as np

from knnsql.model.vote import Rules, Tally, Voters, average_values, count_classes, empty_tally
from knnsql.neighbors.entries import list_entries
from knnsql.search.bounds import Margins, filter_radius
from knnsql.search.compiler import compiled, inlined
from knnsql.search.index import Index
from knnsql.search.neighbors import Neighbors, Queries, measure_and_cut
from knnsql.search.space import Space
from knnsql.search.tree import Tree, Variant, Walks, search_tree
from knnsql.search.tree_build import Boxes


class Lookup(NamedTuple):
    """From a point to its entries, and from an entry to what it brings to a vote. An empty array is not needed."""

    starts: np.ndarray
    examples: np.ndarray
    outcome: np.ndarray
    counts: np.ndarray
    mass: np.ndarray
    variance: np.ndarray
    class_weights: np.ndarray


@inlined
def _gather(values: np.ndarray, entry: np.ndarray, size: int, out: np.ndarray) -> None:
    for at in range(size if len(values) else 0):
        out[at] = values[np.uintp(entry[at])]


@inlined
def _find_voters(
    boxes: Boxes,
    margins: Margins,
    space: Space,
    walks: Walks,
    lookup: Lookup,
    queries: Queries,
    radius: float,
    found: Neighbors,
    entry: np.ndarray,
    voters: Voters,
    variant: Any,
) -> int:
    """Returns how many candidates the tree proposed, or -1 if there was no room for them or for the voters."""
    count = len(queries.points)
    if search_tree(boxes, margins, queries, radius, walks, found.offsets, found.point, variant) < count:
        return -1
    proposed = found.offsets[count]
    measure_and_cut(space, queries, found.offsets, found.point, found.distance)
    # Where each point is one entry, `found` shares its arrays with `entry` and the voters.
    if (
        len(lookup.starts)
        and list_entries(found, 0, lookup.starts, len(entry), voters.offsets, entry, voters.distance) < count
    ):
        return -1
    size = voters.offsets[count]
    _gather(lookup.examples, entry, size, entry)
    _gather(lookup.outcome, entry, size, voters.outcome)
    _gather(lookup.counts, entry, size, voters.counts)
    _gather(lookup.mass, entry, size, voters.mass)
    _gather(lookup.variance, entry, size, voters.variance)
    return proposed


@functools.cache
def _kernel(variant: Variant, has_classes: bool) -> Any:
    """`tree` and `scratch` are runs of `_find_voters`' arguments. `vote` is (ks, rules, a total for each class)."""

    def classify(
        tree: Any, queries: Queries, radius: float, scratch: Any, voters: Voters, vote: Any, tally: Tally
    ) -> int:
        proposed = _find_voters(*tree, queries, radius, *scratch, voters, variant)  # type: ignore[call-arg]
        if proposed >= 0:
            count_classes(voters, vote[0], vote[1], tree[4].class_weights, vote[2], tally)
        return proposed

    def regress(
        tree: Any, queries: Queries, radius: float, scratch: Any, voters: Voters, vote: Any, tally: Tally
    ) -> int:
        proposed = _find_voters(*tree, queries, radius, *scratch, voters, variant)  # type: ignore[call-arg]
        if proposed >= 0:
            average_values(voters, vote[0], vote[1], scratch[1], tally)
        return proposed

    return compiled(classify if has_classes else regress)


def is_loaded() -> bool:
    return bool(_kernel.cache_info().currsize)


class Fused:
    """One predictor's fused kernel, with the tree that it searches."""

    def __init__(self, index: Index, tree: Tree, lookup: Lookup, rules: Rules, entries_per_point: int) -> None:
        self.index, self.tree, self.lookup, self.rules = index, tree, lookup, rules
        self.has_classes = bool(len(lookup.class_weights))
        self.spare, self.entries_per_point = 3, entries_per_point
        self.kernel = _kernel(tree.variant, self.has_classes)
        self._call: Any = None

    def vote(self, queries: Queries, ks: np.ndarray) -> tuple[Voters, Tally] | None:
        """None if ties gave these queries more voters than there was room for. There is more room the next time."""
        began, count, lookup, tree = time.thread_time(), len(queries.points), self.lookup, self.tree
        room = count * (queries.expected + self.spare) + 2048
        found = Neighbors(np.empty(count + 1, np.int64), np.empty(room, np.int32), np.empty(room))
        offsets, entry, distance = found
        if len(lookup.starts):
            room *= self.entries_per_point
            offsets, entry, distance = np.empty(count + 1, np.int64), np.empty(room, np.int32), np.empty(room)
        kind, optional = np.int32 if self.has_classes else np.float64, (lookup.counts, lookup.mass, lookup.variance)
        counts, mass, variance = (np.empty(room, one.dtype) if len(one) else one for one in optional)
        voters = Voters(offsets, distance, np.empty(room, kind), counts, mass, variance)
        tally = empty_tally(count, room, kind)
        arguments = (
            (tree.boxes, tree.margins, tree.space, tree.walks(), lookup),
            queries,
            filter_radius(tree.space, queries) if queries.radius < np.inf else np.inf,
            (found, entry),
            voters,
            (ks, self.rules, np.zeros(len(lookup.class_weights))),
            tally,
        )
        proposed = (self._call or self.kernel)(*arguments)
        if proposed < 0:
            self.spare *= 4
            return None
        size = offsets[count]
        if self._call is None:  # Finding the arguments' types anew would take longer than the rest of the Python.
            self._call = self.kernel.get_overload(tuple(map(self.kernel.typeof_pyval, arguments)))
        elif (current := self.index.current) and current.filter is tree:
            self.index.record(current, time.thread_time() - began, count, proposed, found.offsets[count])
        used = Voters(offsets, *(column[:size] for column in voters[1:]))
        return used, Tally(*tally[:4], tally.votes[:size], tally.parts[:size])
