"""`same` and `before`. With the examples sorted by group and then by time, a query's eligible ones are one range."""

from functools import reduce

import numpy as np

from knnsql.native.kernel import Kernel
from knnsql.neighbors.arrays import stable_order, starts_of


@Kernel
def _find_windows(starts: np.ndarray, times: np.ndarray, group: np.ndarray, time: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        low, high = (starts[group[i]], starts[group[i] + 1]) if group[i] >= 0 else (0, 0)
        out[i, 0] = low
        while len(times) and low < high:  # a binary search for the first time that is not earlier
            middle = (low + high) // 2
            is_tied = times[middle, 1] == time[i, 1]
            is_earlier = times[middle, 0] < time[i, 0] if is_tied else times[middle, 1] < time[i, 1]
            low, high = (middle + 1, high) if is_earlier else (low, middle)
        out[i, 1] = high


class Eligibility:
    """A matrix of conditions has a column of category codes for each of `same`, and then two for `before`."""

    def __init__(self, conditions: np.ndarray, has_time: bool) -> None:
        self.has_time = has_time
        codes = conditions[:, : conditions.shape[1] - 2 * has_time].T.astype(np.int64)
        # For each column after the first, the pairs of a group so far and a code that occur among the examples.
        self._pairs: list[np.ndarray] = []
        self.group = reduce(self._add_column, codes) if len(codes) else np.zeros(len(conditions), np.int64)
        self.time = self._times(conditions, np.inf)
        order = np.arange(len(conditions))
        if has_time:
            # Most times need only one float, and one key sorts far faster than two.
            order = np.lexsort(self.time.T) if self.time[:, 0].any() else np.argsort(self.time[:, 1])
        self.order = order[stable_order(self.group[order])] if len(codes) else order

    def _add_column(self, group: np.ndarray, codes: np.ndarray) -> np.ndarray:
        pairs, group = np.unique(group << 32 | codes, return_inverse=True)
        self._pairs.append(pairs)
        return group

    def _times(self, conditions: np.ndarray, missing: float) -> np.ndarray:
        """As `exact_times` gives them. A missing time is never earlier than another, and has none earlier."""
        if not self.has_time:
            return np.empty((0, 2))
        rest, rounded = conditions[:, -2:].T
        return np.column_stack([rest, np.where(np.isfinite(rounded), rounded, missing)])

    def keys(self) -> list[np.ndarray]:
        """What two examples must share to be one point, besides their coordinates."""
        return [self.group, *self.time.T] if self.has_time else [self.group]

    def keep(self, examples: np.ndarray) -> None:
        """From now on, windows count only these examples, one for each point and in the points' order."""
        self.group, self.time = self.group[examples], self.time[examples] if self.has_time else self.time
        self._starts = starts_of(np.bincount(self.group))

    def windows(self, conditions: np.ndarray) -> np.ndarray:
        """For each query, the first eligible point and the one after the last."""
        codes = conditions[:, : conditions.shape[1] - 2 * self.has_time].T.astype(np.int64)
        group = codes[0] if len(codes) else np.zeros(len(conditions), np.int64)
        for pairs, column in zip(self._pairs, codes[1:], strict=True):
            wanted = group << 32 | column  # negative if either is unseen
            found = np.minimum(np.searchsorted(pairs, wanted), len(pairs) - 1)
            group = np.where(pairs[found] == wanted, found, -1)
        group = np.where(group < len(self._starts) - 1, group, -1)
        windows = np.empty((len(conditions), 2), np.int32)
        _find_windows(8 * len(group), self._starts, self.time, group, self._times(conditions, -np.inf), windows)
        return windows
