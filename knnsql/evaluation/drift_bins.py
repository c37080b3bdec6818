"""One column's values in bins, and whether new rows fill those bins as the examples do.

psi = Σ (p − q) · ln(p / q), where p and q are a bin's shares of the rows and of the examples
"""

import math
from typing import NamedTuple

import numpy as np

# The usual limit under which a population counts as stable.
LEAST_PSI = 0.1
# More categories than this share bins, or chance alone would make psi large.
MOST_CATEGORIES = 50
# With fewer examples than this, G is far from chi-squared, and nothing is marked.
FEWEST_EXAMPLES = 10


class Finding(NamedTuple):
    psi: float | None = None
    missing: float | None = None
    unseen: float | None = None
    drifted: bool = False


def psi(examples: np.ndarray, rows: np.ndarray) -> float:
    """From two arrays of counts. Half a row is added to each bin, so that an empty one has a logarithm."""
    q, p = ((counts + 0.5) / (counts + 0.5).sum() for counts in (examples, rows))
    return float((p - q) @ np.log(p / q))


def p_value(examples: np.ndarray, rows: np.ndarray) -> float:
    """Of the G-test that two arrays of counts are samples of one population."""
    table = np.array([examples, rows], float)[:, examples + rows > 0]
    if (freedom := table.shape[1] - 1) < 1 or examples.sum() < FEWEST_EXAMPLES or not rows.any():
        return 1.0
    expected, filled = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum(), table > 0
    g = 2 * table[filled] @ np.log(table[filled] / expected[filled])
    # A bin that expects e rows adds about 1 + 1/6e to G, and not 1 (Williams, 1976). That peaks near e = 1.
    g /= 1 + np.mean(1 / (6 * np.maximum(expected.min(axis=0), 1)))
    # The cube root of a chi-squared variable is nearly normal (Wilson and Hilferty, 1931).
    variance = 2 / (9 * freedom)
    return math.erfc((math.cbrt(g / freedom) - 1 + variance) / math.sqrt(2 * variance)) / 2


class Bins:
    """In each array of counts, the last is that of the gaps."""

    expected: np.ndarray  # the examples in the bins of psi
    # The examples in the bins of the test: as they are, and each as it would be counted if it were a new row. A value
    # that only one example has may or may not stand for others that none has, so rows must differ from both.
    tested: tuple[np.ndarray, np.ndarray]

    def count(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _for_psi(self, counts: np.ndarray) -> np.ndarray:
        return counts

    def _for_test(self, counts: np.ndarray) -> np.ndarray:
        return counts

    def _unseen(self, counts: np.ndarray) -> int:
        return int(counts[-2])

    def finding(self, counts: np.ndarray, level: float, row_worth: float, example_worth: float = 1.0) -> Finding:
        """`level` is the chance of a false alarm. A worth is how many independent rows each counted one stands for."""
        found, rows = self._for_test(counts), int(counts.sum())
        drifted = all(
            psi(examples, found) >= LEAST_PSI and p_value(examples * example_worth, found * row_worth) < level
            for examples in self.tested
        )
        index = psi(self.expected, self._for_psi(counts))
        return Finding(index, int(counts[-1]) / rows, self._unseen(counts) / rows, drifted)


def _edges(ordered: np.ndarray) -> np.ndarray:
    """Each bin's upper edge, but for the last. A value that fills a decile has a bin of its own, and none is empty."""
    if not len(ordered):
        return ordered
    deciles = np.interp(np.arange(11) * (len(ordered) - 1) / 10, np.arange(len(ordered)), ordered)
    tied = deciles[1:][np.diff(deciles) == 0]
    edges = np.sort(np.r_[deciles[1:-1], np.nextafter(tied, -np.inf)])
    up_to = np.searchsorted(ordered, edges, "right")
    return edges[(np.diff(up_to, prepend=0) > 0) & (up_to < len(ordered))]


class Deciles(Bins):
    """It counts the numbers below the examples' range, in each decile, above that range, and the gaps."""

    def __init__(self, values: np.ndarray, is_original: np.ndarray, low: float, high: float) -> None:
        values = values.astype(np.float64)
        edges = _edges(np.sort(values[np.isfinite(values)]))
        self._cuts = np.r_[np.nextafter(low, -np.inf), edges.clip(low, high), high]
        self.expected, originals = self._for_psi(self.count(values)), values[is_original]
        as_they_are = self._for_test(self.count(originals))
        for end, outwards in ((low, -np.inf), (high, np.inf)):
            if np.count_nonzero(originals == end) == 1:  # it is beyond the range of the others
                originals[originals == end] = np.nextafter(end, outwards)
        self.tested = as_they_are, self._for_test(self.count(originals))

    def count(self, values: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(values, np.float64)
        present = values if (is_finite := np.isfinite(values)).all() else values[is_finite]
        # A comparison with each cut takes a fifth of the time of a binary search.
        up_to = [np.count_nonzero(present <= cut) for cut in self._cuts]
        return np.diff([0, *up_to, len(present), len(values)])

    def _for_psi(self, counts: np.ndarray) -> np.ndarray:
        inside = counts[1:-2].copy()
        inside[0] += counts[0]
        inside[-1] += counts[-2]
        return np.r_[inside, counts[-1]]

    def _for_test(self, counts: np.ndarray) -> np.ndarray:
        return np.r_[counts[1:-2], self._unseen(counts), counts[-1]]

    def _unseen(self, counts: np.ndarray) -> int:
        return int(counts[0] + counts[-2])


class Times(Deciles):
    """Time moves on, by up to the examples' span. Only gaps and times that are earlier or later than that are drift.

    Those later times have a count of their own, just before that of the gaps.
    """

    def __init__(self, values: np.ndarray, is_original: np.ndarray, low: float, high: float) -> None:
        self._furthest = high + (high - low) if high > low else np.inf
        super().__init__(values, is_original, low, high)

    def count(self, values: np.ndarray) -> np.ndarray:
        *up_to_last, later, gaps = super().count(values)
        far = np.count_nonzero(np.isfinite(values) & (values > np.float64(self._furthest)))
        return np.array([*up_to_last, later - far, far, gaps])

    def _for_psi(self, counts: np.ndarray) -> np.ndarray:
        return super()._for_psi(np.r_[counts[:-3], counts[-3:-1].sum(), counts[-1]])

    def _for_test(self, counts: np.ndarray) -> np.ndarray:
        return np.array([counts[0] + counts[-2], counts[1:-2].sum(), counts[-1]])

    def _unseen(self, counts: np.ndarray) -> int:
        return int(counts[0] + counts[-3:-1].sum())


class Categories(Bins):
    """It counts each category, the unseen ones and the gaps. A value is a code, -1 if it has none, or NaN for a gap."""

    def __init__(self, codes: np.ndarray, is_original: np.ndarray, frequency: np.ndarray | None = None) -> None:
        """`frequency` is how many examples have each code, copies aside. By default that is counted in `codes`."""
        originals = codes[is_original]
        if frequency is None:
            frequency = np.bincount(originals[originals >= 0].astype(np.intp))
        seen = np.argsort(-frequency, stable=True)[: np.count_nonzero(frequency)]
        self._unseen_bin = min(len(seen), MOST_CATEGORIES)
        # They are dealt out in turn. One bin of all the rare ones would collect those that are rare only by chance.
        self._bin_of = np.full(len(frequency) + 2, self._unseen_bin)
        self._bin_of[seen] = np.arange(len(seen)) % MOST_CATEGORIES
        # Without itself, the only example of a category is unseen. So rare ones are expected (Good, 1953).
        is_alone = np.isin(originals, np.flatnonzero(frequency == 1))
        self.tested = self.count(originals), self.count(np.where(is_alone, -1, originals))
        self.expected = self.count(codes) if len(seen) <= MOST_CATEGORIES else self.tested[1]

    def count(self, values: np.ndarray) -> np.ndarray:
        codes = values[~np.isnan(values)].astype(np.intp)
        bins = self._bin_of[np.minimum(codes, len(self._bin_of) - 1)]
        return np.append(np.bincount(bins, minlength=self._unseen_bin + 1), len(values) - len(codes))


class Distances:
    """It counts the rows that are near an example, those further than 95% of the examples are, and the gaps."""

    # How much the share of far rows must rise to matter.
    LEAST_RISE = 0.05

    def __init__(self, distances: np.ndarray) -> None:
        """A distance is infinite for a row with no neighbour, and NaN for one with a gap."""
        ordered, reached = np.sort(distances[~np.isnan(distances)]), int(np.isfinite(distances).sum())
        self._limit = ordered[min(math.ceil(0.95 * len(ordered)), reached) - 1] if reached else 0.0
        self.held_out = self.count(distances)

    def count(self, values: np.ndarray) -> np.ndarray:
        near, far = np.count_nonzero(values <= self._limit), np.count_nonzero(values > self._limit)
        return np.array([near, far, len(values) - near - far])

    def finding(self, counts: np.ndarray, level: float, row_worth: float, example_worth: float = 1.0) -> Finding:
        examples, rows = self.held_out[:2], counts[:2]
        before, now = (int(pair[1]) / max(int(pair.sum()), 1) for pair in (examples, rows))
        drifted = now >= before + self.LEAST_RISE and p_value(examples * example_worth, rows * row_worth) < level
        return Finding(None, int(counts[2]) / int(counts.sum()), now if rows.any() else None, drifted)
