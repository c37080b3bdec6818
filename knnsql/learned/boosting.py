"""Gradient-boosted trees that continue from the additive model, for the interactions that it misses.

A node takes the split that maximises Σ G² / (H + λ) over its two sides, and a leaf's value is rate · G / (H + λ), where
G and H sum the gradient and curvature of its rows. Each tree chooses splits from a sample of rows and columns.
"""

import numpy as np

from knnsql.learned.distance import DEPTH, NO_CUT, BoostedTrees
from knnsql.learned.sample import Sample
from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel

# The usual learning rate. λ is RIDGE · √(mean curvature), so a leaf of a few rows is shrunk towards 0.
RATE, RIDGE = 0.1, 3.0
# No Newton step is larger. It can overshoot where the link is exponential.
LARGEST_STEP = 5.0
# Subsampling makes the trees differ, which lowers the variance of their sum.
ROW_SHARE, COLUMN_SHARE, FEWEST_COLUMNS = 0.7, 0.9, 4
# These bound the time for a tree's splits. Leaf values still come from every row.
SPLIT_ROWS, SPLIT_COLUMNS = 8_000, 24
# Random columns would seldom hold the few useful ones of a wide table. So one tree in ten tries them all, and the
# others favour those that gained most in about the last ten trees.
SURVEY_EVERY, GAIN_DECAY = 10, 0.9
# Leaves are integer multiples of this, so that their sum is exact and their JSON is short.
LEAF_UNIT = 2.0**-13
# A node chooses its column from histograms that merge the bins in eights, for speed, with a random shift for each tree
# and column. Its cut then comes from that column's own bins, so that a tree can single out a narrow range: a holiday.
BINS, GROUPS = 256, 33


class Booster:
    """The trees so far, and the (r, n) scores that they give the sample's rows."""

    def __init__(self, sample: Sample, bins: np.ndarray, scores: np.ndarray) -> None:
        self.sample, self.bins, self.scores = sample, bins, scores.copy()
        self.rng = np.random.default_rng(0)
        self.splits: list[np.ndarray] = []
        self.leaves: list[np.ndarray] = []
        self.gains = np.zeros(len(bins))  # the total gain of each column's splits
        self.recent_gains = np.zeros(len(bins))  # the same, with older trees discounted

    def _columns(self) -> np.ndarray:
        """The columns that the next tree may split on: a random sample. Of very many, half are the best so far."""
        d = len(self.bins)
        order, count = self.rng.permutation(d), max(int(COLUMN_SHARE * d), FEWEST_COLUMNS)
        if d <= 2 * SPLIT_COLUMNS:
            return order[: min(count, SPLIT_COLUMNS)]
        if len(self.leaves) % SURVEY_EVERY == 0:
            return order
        best = np.argsort(-self.recent_gains, kind="stable")[: SPLIT_COLUMNS // 2]
        return np.r_[best, order[~np.isin(order, best)]][:SPLIT_COLUMNS]

    def grow(self) -> None:
        (d, n), rng, width = self.bins.shape, self.rng, 2**DEPTH
        gradient, curvature = self.sample.derivatives(self.scores)
        ridge = RIDGE * float(curvature.mean()) ** 0.5
        rows = np.flatnonzero(rng.random(n) < min(ROW_SHARE, SPLIT_ROWS / n)).astype(np.uint32)
        columns = self._columns()
        # Several outputs share the splits that suit a random combination of them.
        combined = rng.normal(size=len(gradient)) @ gradient if len(gradient) > 1 else gradient[0]
        splits, gains, leaf = np.zeros((2, width), np.int64), np.zeros(width), np.ones(n, np.uint8)
        splits[1] = NO_CUT
        _choose_splits(
            (len(columns) + 1) * len(rows) * DEPTH + 4 * width * (len(columns) * GROUPS + BINS),
            self.bins,
            rows,
            columns,
            rng.integers(8, size=len(columns)),
            combined[rows],
            curvature[rows],
            ridge,
            np.empty((width, GROUPS, 2)),
            np.empty((width, BINS, 2)),
            leaf,
            splits,
            gains,
        )
        index = leaf.astype(np.intp) - width
        sums = np.array([np.bincount(index, row, width) for row in gradient])
        steps = np.clip(sums / (np.bincount(index, curvature, width) + ridge), -LARGEST_STEP, LARGEST_STEP)
        leaves = np.rint(RATE / LEAF_UNIT * steps)
        self.scores += (leaves * LEAF_UNIT).take(index, axis=1)
        self.splits.append(splits)
        self.leaves.append(leaves)
        by_column = np.bincount(splits[0], gains, d)
        self.gains += by_column
        self.recent_gains = GAIN_DECAY * self.recent_gains + by_column

    def trees(self, start: int, stop: int) -> BoostedTrees:
        splits = np.array(self.splits[start:stop], np.int64).reshape(-1, 2, 2**DEPTH)
        leaves = np.array(self.leaves[start:stop], np.int64).reshape(-1, len(self.scores), 2**DEPTH)
        return BoostedTrees(splits[:, 0].copy(), splits[:, 1].copy(), leaves, LEAF_UNIT)


@helper
def _best_cut(sums: np.ndarray, ridge: float) -> tuple[float, int]:
    """The greatest gain in a histogram of gradient and curvature, and the last place on the low side of that cut."""
    g = h = 0.0
    for place in range(len(sums)):
        g, h = g + sums[place, 0], h + sums[place, 1]
        sums[place, 0], sums[place, 1] = g, h
    unsplit, best, cut = g * g / (h + ridge), 0.0, NO_CUT
    for place in range(len(sums) - 1):
        low, low_h, high_h = sums[place, 0], sums[place, 1] + ridge, h - sums[place, 1] + ridge
        gain = (low * low * high_h + (g - low) * (g - low) * low_h) / (low_h * high_h) - unsplit
        if gain > best + 1e-12:
            best, cut = gain, place
    return best, cut


@Kernel
def _choose_splits(
    bins: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    shifts: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    ridge: float,
    by_group: np.ndarray,
    by_bin: np.ndarray,
    leaf: np.ndarray,
    splits: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Fill in each node's column, cut and gain, and move every row from the root to its leaf."""
    for level in range(DEPTH):
        first, stop = 1 << level, 2 << level
        for c in range(len(columns)):
            column, shift = bins[columns[c]], np.uintp(shifts[c])
            by_group[first:stop] = 0.0
            for i in range(len(rows)):
                at, place = leaf[rows[i]], (column[rows[i]] + shift) >> np.uintp(3)
                by_group[at, place, 0] += gradient[i]
                by_group[at, place, 1] += curvature[i]
            for node in range(first, stop):
                gain = _best_cut(by_group[node], ridge)[0]
                if gain > gains[node] + 1e-12:
                    gains[node], splits[0, node] = gain, columns[c]
        by_bin[first:stop] = 0.0
        for i in range(len(rows)):
            at = leaf[rows[i]]
            own = bins[np.uintp(splits[0, at]), rows[i]]
            by_bin[at, own, 0] += gradient[i]
            by_bin[at, own, 1] += curvature[i]
        for node in range(first, stop):
            if gains[node]:
                gains[node], splits[1, node] = _best_cut(by_bin[node], ridge)
        for i in range(len(leaf)):
            leaf[i] = 2 * leaf[i] + (bins[np.uintp(splits[0, leaf[i]]), i] > splits[1, leaf[i]])
