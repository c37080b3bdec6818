"""A learned distance: Euclidean, in coordinates that are computed from each row alone.

With d columns and r outputs (one, unless there are three classes or more), the candidate coordinates are, in order:

    for each column    its quantile, its value scaled to [0, 1], and its effect on the label
    r additive scores  Σ effects
    r boosted scores   intercept + a share of the additive score + Σ trees
    one warped score   an increasing function of the first boosted score, such as the probability

Each is multiplied by its weight, and those of weight 0 are left out. There is only interpolation, arithmetic in a
fixed order and integer sums, so a row's coordinates have the same bits in any batch and on any machine.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knnsql.native.kernel import Kernel
from knnsql.neighbors.encoding import Categories

# The rows of a curve's table. The first OWN are the column's own coordinates; BIN is what the trees compare.
QUANTILE, SCALED, EFFECT, BIN, OUTPUTS = range(5)
OWN = 3
# 32 leaves allow interactions of several columns, and a node's number fits in a byte.
DEPTH = 5
# Bins are bytes, so none is above this cut.
NO_CUT = 255


class Curve(NamedTuple):
    """Functions of one column: linear between a number's knots and flat beyond them, or a value for each category."""

    knots: np.ndarray  # increasing; empty for a category
    levels: tuple[str | None, ...] | None  # a category's texts
    table: np.ndarray  # (OUTPUTS + r, knots or levels + 1); the last column is for a missing number or unseen category

    def lookup(self, texts: Sequence[str | None] | None) -> np.ndarray | None:
        """The table's column for each code of a category, and then for the code -1."""
        if self.levels is None:
            return None
        known = {text: i for i, text in enumerate(self.levels)}
        return np.array([*(known.get(text, len(known)) for text in texts or ()), len(known)])

    def to_json(self) -> dict[str, Any]:
        levels = None if self.levels is None else list(self.levels)
        return {"knots": self.knots.tolist(), "levels": levels, "table": self.table.tolist()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Curve:
        levels = None if data["levels"] is None else tuple(data["levels"])
        return cls(np.array(data["knots"], float), levels, np.array(data["table"], float))

    def read(self, values: np.ndarray, lookup: np.ndarray | None) -> np.ndarray:
        """Every row of the table at each of the n values: (OUTPUTS + r, n)."""
        if lookup is not None:
            codes = np.where((values >= 0) & (values < len(lookup)), values, -1)
            return self.table.take(lookup[codes.astype(np.intp)], axis=1)
        return interpolate(self.table, *locate(self.knots, values))


def locate(knots: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The knot at or below each value (len(knots) for NaN), and the share of the way to the next."""
    at = np.fmin(np.interp(values, knots, np.arange(len(knots))), len(knots) - 1)
    at[np.isnan(values)] = len(knots)
    left = at.astype(np.intp)
    return left, at - left


def interpolate(table: np.ndarray, left: np.ndarray, share: np.ndarray) -> np.ndarray:
    return table.take(left, axis=-1) * (1 - share) + table.take(left + 1, axis=-1, mode="clip") * share


class BoostedTrees(NamedTuple):
    """Complete binary trees. The root is node 1, and node i sends a row to 2i, or to 2i + 1 if its bin > cut."""

    columns: np.ndarray  # (trees, 2 ** DEPTH); there is no node 0
    cuts: np.ndarray  # (trees, 2 ** DEPTH); NO_CUT where a node does not split
    leaves: np.ndarray  # (trees, r, 2 ** DEPTH), integer multiples of `unit`
    unit: float

    def predict(self, bins: np.ndarray) -> np.ndarray:
        """(r, n) sums for (d, n) bins."""
        n, r = bins.shape[1], self.leaves.shape[1]
        totals = np.zeros((r, n), np.int64)
        steps = n * len(self.cuts) * (DEPTH + r)
        _add_leaves(steps, bins, self.columns, self.cuts, self.leaves, np.empty(n, np.uint8), totals)
        return totals * self.unit


@Kernel
def _add_leaves(
    bins: np.ndarray, columns: np.ndarray, cuts: np.ndarray, leaves: np.ndarray, leaf: np.ndarray, totals: np.ndarray
) -> None:
    """totals += each tree's leaf for each row. Rows descend a level at a time, so their loads overlap."""
    for tree in range(len(columns)):
        leaf[:] = 1
        column, cut = columns[tree], cuts[tree]
        for _ in range(DEPTH):
            for i in range(len(leaf)):
                leaf[i] = 2 * leaf[i] + (bins[np.uintp(column[leaf[i]]), i] > cut[leaf[i]])
        for output in range(len(totals)):
            values, total = leaves[tree, output], totals[output]
            for i in range(len(leaf)):
                total[i] += values[leaf[i] - np.uint8(2**DEPTH)]


@dataclass(frozen=True, eq=False)
class LearnedDistance:
    curves: tuple[Curve, ...]
    link: str  # the scores' scale: 'logit', 'log' or 'identity'
    intercept: np.ndarray  # (r,)
    additive_share: float  # of the additive score, that the trees start from; stored as "carried"
    trees: BoostedTrees
    warp: np.ndarray  # (2, knots): scores, and their warped values
    weights: np.ndarray  # of every candidate coordinate
    shares: np.ndarray  # of each column in the coordinates' variance

    def transform(self, matrix: np.ndarray, categories: Categories) -> np.ndarray:
        """Finite (n, m) coordinates. A missing number is NaN; a category is an index into its texts, or -1."""
        return self.bind(categories)(matrix)

    def bind(self, categories: Categories) -> Callable[[np.ndarray], np.ndarray]:
        """`transform` for many batches with the same codes."""
        return partial(self._transform, [c.lookup(texts) for c, texts in zip(self.curves, categories, strict=True)])

    def _transform(self, lookups: list[np.ndarray | None], matrix: np.ndarray) -> np.ndarray:
        kept, first_score = np.flatnonzero(self.weights), OWN * len(self.curves)
        own, bins, additive = read_curves(self.curves, lookups, matrix, self.weights[:first_score] != 0)
        boosted = self.intercept[:, None] + self.additive_share * additive + self.trees.predict(bins)
        scores = np.vstack([additive, boosted, np.interp(boosted[0], *self.warp)])
        coordinates = np.vstack([own, scores[self.weights[first_score:] != 0]])
        return np.multiply(coordinates.T, self.weights[kept], order="C")

    def sources(self) -> list[tuple[int, ...]]:
        """For each coordinate, the input columns that it is made from."""
        d, r = len(self.curves), len(self.intercept)
        additive = tuple(j for j, curve in enumerate(self.curves) if curve.table[OUTPUTS:].any())
        boosted = tuple(sorted({*additive, *self.trees.columns[self.trees.cuts != NO_CUT].tolist()}))
        every = [(j,) for j in range(d) for _ in range(OWN)] + [additive] * r + [boosted] * (r + 1)
        return [every[i] for i in np.flatnonzero(self.weights)]

    def to_json(self) -> dict[str, Any]:
        curves = [curve.to_json() for curve in self.curves]
        trees = {name: np.asarray(value).tolist() for name, value in self.trees._asdict().items()}
        arrays = {name: getattr(self, name).tolist() for name in _ARRAYS}
        return {"curves": curves, "link": self.link, "carried": self.additive_share, "trees": trees, **arrays}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> LearnedDistance:
        curves, stored = tuple(map(Curve.from_json, data["curves"])), data["trees"]
        columns, cuts = (np.array(stored[name], np.int64).reshape(-1, 2**DEPTH) for name in ("columns", "cuts"))
        leaves = np.array(stored["leaves"], np.int64).reshape(len(cuts), len(data["intercept"]), 2**DEPTH)
        arrays = {name: np.array(data[name], float) for name in _ARRAYS}
        trees = BoostedTrees(columns, cuts, leaves, stored["unit"])
        return cls(curves, data["link"], additive_share=data["carried"], trees=trees, **arrays)


# The fields that are stored as plain lists of floats.
_ARRAYS = ("intercept", "warp", "weights", "shares")


def read_curves(
    curves: Sequence[Curve], lookups: Sequence[np.ndarray | None], matrix: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns' own coordinates that are wanted, their bins, and the sums of their effects; each is (·, n)."""
    own, bins = [], np.empty((len(curves), len(matrix)), np.uint8)
    total = np.zeros((len(curves[0].table) - OUTPUTS, len(matrix)))
    for j, (curve, lookup, rows) in enumerate(zip(curves, lookups, wanted.reshape(-1, OWN), strict=True)):
        values = curve.read(matrix[:, j], lookup)
        own.append(values[:OWN][rows])
        bins[j] = values[BIN]
        total += values[OUTPUTS:]
    return np.vstack(own), bins, total
