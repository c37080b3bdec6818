"""Seeded, stratified ways to divide the examples. A group, where there are groups, is never divided."""

from collections.abc import Iterable, Iterator

import numpy as np

from knnsql.errors import Error, counted
from knnsql.neighbors.arrays import starts_of

# A block of time is lengthened until it has this many rows, and shortened so that this share is left to predict it.
FEWEST_IN_BLOCK, LEAST_PAST = 30, 0.2


def _shuffled_by_outcome(outcome: np.ndarray, seed: int) -> np.ndarray:
    """Rows in order of outcome and then of chance. Values count as equal within a tenth of the rows."""
    order = np.random.default_rng(seed).permutation(len(outcome))
    if outcome.dtype.kind == "f":
        outcome = np.searchsorted(np.quantile(outcome, np.arange(1, 10) / 10), outcome)
    return order[np.argsort(outcome[order], kind="stable")]


def _units(outcome: np.ndarray, groups: np.ndarray | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """What is dealt out, a row or a group: each row's unit, and the units in order of outcome."""
    if groups is None:
        return np.arange(len(outcome)), _shuffled_by_outcome(outcome, seed)
    return groups, _shuffled_by_outcome(_typical(outcome, groups), seed)


def _typical(outcome: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each group's mean value, or its commonest class. A draw goes to the class that is rarer among all rows."""
    if outcome.dtype.kind == "f":
        return np.bincount(groups, outcome) / np.bincount(groups)
    sizes = np.bincount(outcome)
    pairs, counts = np.unique(groups.astype(np.int64) * len(sizes) + outcome, return_counts=True)
    group, code = np.divmod(pairs, len(sizes))
    return code[np.lexsort((sizes[code], -counts, group))][np.diff(group, prepend=-1) > 0]


def _counted_units(count: int, groups: np.ndarray | None) -> str:
    return counted(count, "usable example" if groups is None else "group")


def folds(outcome: np.ndarray, groups: np.ndarray | None, count: int, seed: int) -> list[np.ndarray]:
    """The rows of each fold."""
    unit_of, order = _units(outcome, groups, seed)
    if count > len(order):
        raise Error(
            f"folds is {count:,}, but the model has only {_counted_units(len(order), groups)}. "
            "Choose fewer folds, or add examples."
        )
    fold = np.empty(len(order), np.int64)
    fold[order] = np.arange(len(order)) % count
    fold = fold[unit_of]
    return np.split(np.argsort(fold, kind="stable"), np.cumsum(np.bincount(fold))[:-1])


def holdout(outcome: np.ndarray, groups: np.ndarray | None, train_fraction: float, seed: int) -> np.ndarray:
    """The rows that are held out."""
    unit_of, order = _units(outcome, groups, seed)
    held = len(order) - round(len(order) * train_fraction)
    if not 0 < held < len(order):
        raise Error(
            f"train_fraction is {train_fraction:g}, which leaves nothing to {'train' if held else 'test'} on among "
            f"{_counted_units(len(order), groups)}. Choose a fraction nearer 0.5, or add examples."
        )
    return np.flatnonzero(np.isin(unit_of, order[_evenly(len(order), held)]))


def _distinct_times(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The times that occur, in order, and how many rows come before each. A last count is that of all the rows."""
    distinct, sizes = np.unique(times[np.isfinite(times)], return_counts=True)
    if len(distinct) < 2:
        raise Error("order_by has fewer than two values among the examples, so none is earlier. Name another column.")
    return distinct, starts_of(sizes)


def cuts_at(times: np.ndarray, shares: Iterable[float]) -> np.ndarray:
    """The times before which about these shares of the rows lie."""
    distinct, before = _distinct_times(times)
    return np.unique([distinct[1 + np.abs(before[1:-1] - share * before[-1]).argmin()] for share in shares])


def _earliest_start(before: np.ndarray) -> int:
    """The first of the distinct times at which a block may begin."""
    return int(np.clip(np.searchsorted(before, LEAST_PAST * before[-1]), 1, len(before) - 2))


def longest_block(times: np.ndarray) -> float:
    """How far ahead these rows can be predicted, from the least past that a block must have."""
    distinct, before = _distinct_times(times)
    return float(distinct[-1]) - float(distinct[_earliest_start(before) - 1])


def last_blocks(times: np.ndarray, horizon: float | None, count: int) -> np.ndarray:
    """The times at which the last blocks begin. With no horizon, each has a tenth of the rows.

    A block reaches back to the time that is nearest to a horizon before its end, so months need not be equally long.
    """
    distinct, before = _distinct_times(times)
    rows, starts, earliest = before[-1], [len(distinct)], _earliest_start(before)
    while len(starts) <= count and (end := starts[-1]) > earliest:
        if horizon is None:
            start = np.abs(before[end] - before[:end] - rows / 10).argmin()
        else:
            start = np.abs(distinct[end - 1] - distinct[:end] - horizon).argmin() + 1
        filled = np.searchsorted(before, before[end] - min(FEWEST_IN_BLOCK, rows / 5), "right") - 1
        starts.append(int(max(min(start, filled), earliest)))
    return distinct[starts[:0:-1]]


def in_order(times: np.ndarray, groups: np.ndarray | None, cuts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows from each of these times up to the next, each part with the rows before it.

    A row with no time is in no part, and a part is not trained on rows of its own groups.
    """
    for start, stop in zip(cuts, [*cuts[1:], np.inf], strict=True):
        held_out, earlier = (times >= start) & (times < stop), np.isfinite(times) & (times < start)
        if groups is not None:
            earlier &= ~np.isin(groups, groups[held_out])
        if not earlier.any():
            raise Error(
                "Every earlier example is a copy of a later one, or in a group with it. Leave out order_by or group_by."
            )
        yield np.flatnonzero(held_out), np.flatnonzero(earlier)


def _evenly(count: int, chosen: int) -> np.ndarray:
    return (2 * np.arange(chosen) + 1) * count // (2 * chosen)


def sample(outcome: np.ndarray, most: int, favour_rare: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """About `most` rows, in order, and how many rows each stands for.

    With `favour_rare`, every class has as many rows as it can, up to the same number for all.
    """
    if len(outcome) <= most:
        return np.arange(len(outcome)), np.ones(len(outcome))
    order = _shuffled_by_outcome(outcome, 0)
    if not favour_rare or outcome.dtype.kind == "f" or outcome.max() >= most // 10:
        return np.sort(order[_evenly(len(order), most)]), np.full(most, len(order) / most)
    sizes = np.bincount(outcome)
    ascending = np.sort(sizes)
    cap = int(((most - np.cumsum(ascending) + ascending) / np.arange(len(sizes), 0, -1)).max())
    rank_in_class = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    rows = np.sort(order[rank_in_class < cap])
    return rows, np.maximum(sizes / cap, 1)[outcome[rows]]
