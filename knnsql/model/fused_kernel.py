"""The kernel that searches a tree and votes. It is made of the same pieces as the general path.

Several threads can make one call together. Each takes a few rows at a time, so one that starts late delays no other.
"""

from typing import Any, NamedTuple

import numpy as np

from knnsql.model.vote import Ballots, Rules, Tally, Voters, average_values, count_classes
from knnsql.native.helpers import fetch_add, helper
from knnsql.native.kernel import Kernel
from knnsql.neighbors.entries import list_entries
from knnsql.search.neighbors import TIE, Neighbors, Queries, measure_and_cut
from knnsql.search.space import Space, count_of
from knnsql.search.tree import Layout, Variant, Walks, gather, search_tree

# The counters that the threads of a call share: of rows, and then of candidates.
TAKEN, DONE, FAILED, MEASURED, KEPT = range(5)


class Prepared(NamedTuple):
    """All that stays the same from call to call."""

    layout: Layout
    space: Space
    ballots: Ballots
    rules: Rules
    # The class at each place in the tree's leaves, where neighbours lie together. Empty unless clear wins are sought
    # and each point is one example.
    placed_classes: np.ndarray


class Scratch(NamedTuple):
    """Where each point is one entry, the voters share their offsets and distances with `found`."""

    found: Neighbors
    entry: np.ndarray
    voters: Voters
    totals: np.ndarray  # a zero for each class
    winners: np.ndarray  # for each query, the class that is sure to win, or -1
    votes: np.ndarray  # and `parts`, as a tally has them
    parts: np.ndarray


class SharedCall(NamedTuple):
    """What the threads of a call share."""

    queries: Queries
    radius: float  # in the tree's coordinates
    ks: np.ndarray
    seeks_clear_wins: bool
    tally: Tally  # its arrays by entry are empty, as each thread has its own
    counters: np.ndarray


@helper
def _list_voters(ballots: Ballots, scratch: Scratch) -> bool:
    """Turn the points found into voters. False if there is no room for them."""
    found, voters, entry, count = scratch.found, scratch.voters, scratch.found.point, len(scratch.found.offsets) - 1
    if len(ballots.starts):
        entry = scratch.entry
        if list_entries(found, 0, ballots.starts, len(entry), voters.offsets, entry, voters.distance) < count:
            return False
    size = voters.offsets[count]
    if len(ballots.examples):
        gather(ballots.examples, entry, size, scratch.entry)
        entry = scratch.entry
    gather(ballots.outcome, entry, size, voters.outcome)
    gather(ballots.counts, entry, size, voters.counts)
    gather(ballots.mass, entry, size, voters.mass)
    gather(ballots.variance, entry, size, voters.variance)
    return True


@helper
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
        at_risk = max(examples - k, 0) if stop - start > 1 else 0
        is_clear = most - at_risk > second * (1 + 2 * TIE)
        scratch.winners[i] = leader if is_clear else -1
        for at in range(start, start if is_clear else stop):
            point[kept] = point[at]
            kept += 1
        offsets[i + 1] = kept


@helper
def _find_voters(
    prepared: Prepared, walks: Walks, call: SharedCall, rows: Any, scratch: Scratch, variant: Variant
) -> bool:
    """False if there was no room for the candidates or for the voters."""
    layout, space, ballots, _, placed_classes = prepared
    (offsets, point, distance), asked = scratch.found, call.queries
    queries, count = Queries(asked.points[rows], asked.k, asked.radius, asked.windows[rows]), len(offsets) - 1
    as_places = call.seeks_clear_wins and len(placed_classes) > 0
    if search_tree(layout, queries, call.radius, walks, offsets, point, as_places, variant) < count:
        return False
    if as_places:
        gather(placed_classes, point, offsets[count], scratch.voters.outcome)
        _drop_clear_wins(scratch, queries.k)
        gather(layout.boxes.point, point, offsets[count], point)
    elif call.seeks_clear_wins:
        if not _list_voters(ballots, scratch):
            return False
        _drop_clear_wins(scratch, queries.k)
    fetch_add(call.counters, MEASURED, offsets[count])
    fetch_add(call.counters, KEPT, measure_and_cut(space, queries, offsets, point, distance))
    return _list_voters(ballots, scratch)


@helper
def _for_rows(scratch: Scratch, count: int) -> Scratch:
    (offsets, point, distance), entry, voters, totals, winners, votes, parts = scratch
    voters = Voters(voters[0][: count + 1], voters[1], voters[2], voters[3], voters[4], voters[5])
    return Scratch(Neighbors(offsets[: count + 1], point, distance), entry, voters, totals, winners, votes, parts)


@helper
def _classify(prepared: Prepared, call: SharedCall, scratch: Scratch, tally: Tally) -> None:
    count_classes(scratch.voters, call.ks, prepared.rules, prepared.ballots.class_weights, scratch.totals, tally)
    # A clear win had no voters left to count, so it has -1 and 0. Its count is only made to show that it has some.
    for i in range(len(tally.prediction) if call.seeks_clear_wins else 0):
        tally.prediction[i] = max(tally.prediction[i], scratch.winners[i])
        tally.voter_count[i] += scratch.winners[i] >= 0


@helper
def _regress(prepared: Prepared, call: SharedCall, scratch: Scratch, tally: Tally) -> None:
    average_values(scratch.voters, call.ks, prepared.rules, scratch.entry, tally)


@helper
def _search_and(
    vote: Any, prepared: Prepared, walks: Walks, scratch: Scratch, call: SharedCall, polls: int, variant: Variant
) -> bool:
    """Take rows until none is left, and return whether the other threads have finished theirs."""
    prediction, support, nearest, voter_count, _, _ = call.tally
    count, block = len(prediction), len(scratch.winners)
    first = fetch_add(call.counters, TAKEN, block)
    while first < count:
        rows, size = slice(first, first + block), min(block, count - first)
        own = _for_rows(scratch, size)
        tally = Tally(prediction[rows], support[rows], nearest[rows], voter_count[rows], own.votes, own.parts)
        if not _find_voters(prepared, walks, call, rows, own, variant):
            fetch_add(call.counters, FAILED, size)
        else:
            vote(prepared, call, own, tally)
        fetch_add(call.counters, DONE, size)
        first = fetch_add(call.counters, TAKEN, block)
    for _ in range(polls):  # noqa: SIM110
        if fetch_add(call.counters, DONE, 0) == count:
            return True
    return False


@Kernel
def search_and_classify(
    prepared: Prepared, walks: Walks, scratch: Scratch, call: SharedCall, polls: int, variant: Variant
) -> bool:
    return _search_and(_classify, prepared, walks, scratch, call, polls, variant)


@Kernel
def search_and_regress(
    prepared: Prepared, walks: Walks, scratch: Scratch, call: SharedCall, polls: int, variant: Variant
) -> bool:
    return _search_and(_regress, prepared, walks, scratch, call, polls, variant)
