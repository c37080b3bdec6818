"""Conformal prediction: ranges and sets that hold the true label for a stated share of rows.

Each held-out example gets a nonconformity score, and a new row's range holds every label whose score would be no
higher than that share of them. A class scores 1 − its probability or, with no vote, 1 + the place of its nearest
example among the row's neighbours. A value scores its error over the row's difficulty, which grows where the voters
disagree, lie far or are fewer than usual. Errors above and below the prediction have a limit each.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from knnsql.errors import Error, counted
from knnsql.model.vote import Tally, Voters
from knnsql.neighbors.arrays import starts_of
from knnsql.notices import warn
from knnsql.search.neighbors import TIE

# The weights that are tried for the spread and for the distance, each in units of its mean, beside a constant of 1.
SPREAD_WEIGHTS, DISTANCE_WEIGHTS = (1.0, 0.25, 4.0, 16.0), (0.1, 0.5, 2.0)
# Few voters show less spread than there is, and one shows none. This many mean spreads stand in for what one hides.
FEW_VOTERS_WEIGHT = 3.0
# Choosing among them flatters the coverage of a small sample, which therefore takes the first.
FEWEST_TO_CHOOSE = 3_000
# The most labels that the sets of one block of rows may list.
MOST_PLAUSIBLE = 1 << 26
# A class is looked for among this many neighbours. A limit beyond them makes every class plausible.
MOST_REACH = 1024


def _quantile(scores: np.ndarray, times: np.ndarray, coverage: float) -> float:
    """The ⌈(n + 1) × coverage⌉-th smallest of n scores, or infinity if there are too few."""
    order = np.argsort(scores)
    at = np.searchsorted(np.cumsum(times[order]), math.ceil((times.sum() + 1) * coverage - TIE))
    return float(scores[order[at]]) if at < len(scores) else np.inf


def places(voters: Voters, ties: str) -> np.ndarray:
    """Each entry's place among its query's neighbours, from 1. One whose examples are all excluded is out of reach."""
    place = voters.ahead(by_tie_group=ties != "first") + 1
    return np.where(voters.counts > 0, place, MOST_REACH + 1) if len(voters.counts) else place


# For each row: the voters' spread, the nearest one's distance, and how many they are.
Votes = tuple[np.ndarray, np.ndarray, np.ndarray]


class Calibration(NamedTuple):
    limit: float  # the highest score of a class in the set, or of a value above the prediction
    limit_below: float = np.inf
    spread_factor: float = 0.0
    distance_factor: float = 0.0
    shortfall_factor: float = 0.0
    usual_count: float = 1.0  # of voters
    floor: float = -np.inf  # no end goes below it

    @classmethod
    def for_classes(cls, scores: np.ndarray, times: np.ndarray, coverage: float) -> Calibration:
        """`times` is how many rows each held-out prediction stands for."""
        return cls(_quantile(scores, times, coverage))

    @classmethod
    def for_values(
        cls, errors: np.ndarray, votes: Votes, times: np.ndarray, coverage: float, may_turn: bool = False
    ) -> Calibration:
        """Of the difficulties tried, the one whose ranges are narrowest on average. An error is label − prediction."""
        if not len(errors):
            return cls(np.inf)
        spread, nearest, usual_count = (float(np.average(values, weights=times)) or np.inf for values in votes)
        tried = list(itertools.product(SPREAD_WEIGHTS, DISTANCE_WEIGHTS))
        unscaled = [
            cls(0.0, 0.0, for_spread / spread, for_distance / nearest, FEW_VOTERS_WEIGHT * for_spread, usual_count)
            for for_spread, for_distance in (tried if times.sum() >= FEWEST_TO_CHOOSE else tried[:1])
        ]
        return min(
            (one.widened(errors, votes, times, coverage, may_turn) for one in unscaled),
            key=lambda one: (one.limit + one.limit_below) * np.average(one.difficulty(votes), weights=times),
        )

    def widened(
        self, errors: np.ndarray, votes: Votes, times: np.ndarray, coverage: float, may_turn: bool = False
    ) -> Calibration:
        """With limits that are high enough for these errors too. Each end may miss half of the uncovered share.

        `may_turn` says that the errors may lean the other way next, as over time they do. Then neither end is
        narrower than the symmetric range's, which also serves where the errors are too few to tell the ends apart.
        """
        scores = errors / self.difficulty(votes)
        symmetric = _quantile(np.abs(scores), times, coverage)
        above, below = (_quantile(side, times, (1 + coverage) / 2) for side in (scores, -scores))
        if above == np.inf:
            above = below = symmetric
        least = symmetric if may_turn else 0.0
        return self._replace(limit=max(self.limit, above, least), limit_below=max(self.limit_below, below, least))

    def warn_if_unbounded(self, held_out: int, coverage: float) -> None:
        if self.limit == np.inf:
            needed = counted(math.ceil(coverage / (1 - coverage) - TIE), "example")
            warn(
                f"A coverage of {coverage:g} needs at least {needed} "
                f"to calibrate on, but there are {held_out:,}, so the range is unbounded. Add examples, or lower it."
            )

    def difficulty(self, votes: Votes) -> np.ndarray:
        spread, nearest, count = votes
        shortfall = np.maximum(1 / np.maximum(count, 1) - 1 / self.usual_count, 0)
        return 1 + self.spread_factor * spread + self.distance_factor * nearest + self.shortfall_factor * shortfall

    def ends(self, prediction: np.ndarray, votes: Votes) -> tuple[np.ndarray, np.ndarray]:
        difficulty = self.difficulty(votes)
        return np.maximum(prediction - self.limit_below * difficulty, self.floor), prediction + self.limit * difficulty

    @property
    def lists_every_class(self) -> bool:
        return self.limit > 1 + MOST_REACH

    @property
    def reach(self) -> int:
        """A class with no vote is plausible if it has an example among this many neighbours."""
        return 0 if self.lists_every_class else max(int(self.limit) - 1, 0)

    def plausible(self, voters: Voters, tally: Tally, classes: int, ties: str) -> tuple[np.ndarray, np.ndarray]:
        """Each query's plausible classes in order, the prediction always among them, as offsets and codes."""
        answered = np.flatnonzero(tally.voter_count)
        if not self.lists_every_class:
            likely = (tally.parts > 0) & (tally.parts >= 1 - self.limit - TIE)
            if self.reach:
                likely |= places(voters, ties) <= self.reach
            cells = voters.per_entry(np.arange(len(tally.prediction)) * classes)[likely] + voters.outcome[likely]
            cells = np.union1d(cells, answered * classes + tally.prediction[answered])
        elif len(answered) * classes > MOST_PLAUSIBLE:
            raise Error(f"At this coverage all {classes:,} classes are plausible for every row. Lower it.")
        else:
            cells = (answered[:, None] * classes + np.arange(classes)).ravel()
        query, code = np.divmod(cells, classes)
        return starts_of(np.bincount(query, minlength=len(tally.prediction))), code.astype(np.int32)
