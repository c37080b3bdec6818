"""Conformal prediction: ranges and sets that hold the true label for a stated share of rows.

Each held-out example gets a nonconformity score, and a new row's range holds every label whose score would be no
higher than that share of them. For classes the score is 1 − the label's probability. For regression it is the error
over the row's difficulty, which grows where the voters disagree, lie far or are fewer than usual.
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


def _quantile(scores: np.ndarray, times: np.ndarray, coverage: float) -> float:
    """The ⌈(n + 1) × coverage⌉-th smallest of n scores, or infinity if there are too few."""
    order = np.argsort(scores)
    at = np.searchsorted(np.cumsum(times[order]), math.ceil((times.sum() + 1) * coverage - TIE))
    return float(scores[order[at]]) if at < len(scores) else np.inf


# For each row: the voters' spread, the nearest one's distance, and how many they are.
Votes = tuple[np.ndarray, np.ndarray, np.ndarray]


class Calibration(NamedTuple):
    limit: float  # the highest score that a label in the range may have
    spread_factor: float = 0.0
    distance_factor: float = 0.0
    shortfall_factor: float = 0.0
    usual_count: float = 1.0  # of voters

    @classmethod
    def for_classes(cls, own_probability: np.ndarray, times: np.ndarray, coverage: float) -> Calibration:
        """`times` is how many rows each held-out prediction stands for."""
        return cls(_quantile(1 - own_probability, times, coverage))

    @classmethod
    def for_values(cls, errors: np.ndarray, votes: Votes, times: np.ndarray, coverage: float) -> Calibration:
        """Of the difficulties tried, the one whose ranges are narrowest on average."""
        if not len(errors):
            return cls(np.inf)
        spread, nearest, usual_count = (float(np.average(values, weights=times)) or np.inf for values in votes)
        tried = list(itertools.product(SPREAD_WEIGHTS, DISTANCE_WEIGHTS))
        unscaled = [
            cls(1.0, for_spread / spread, for_distance / nearest, FEW_VOTERS_WEIGHT * for_spread, usual_count)
            for for_spread, for_distance in (tried if times.sum() >= FEWEST_TO_CHOOSE else tried[:1])
        ]
        scaled = [one._replace(limit=_quantile(errors / one.margin(votes), times, coverage)) for one in unscaled]
        return min(scaled, key=lambda one: np.average(one.margin(votes), weights=times))

    def widened(self, errors: np.ndarray, votes: Votes, times: np.ndarray, coverage: float) -> Calibration:
        """With a limit that is high enough for these errors too."""
        needed = _quantile(errors / self._replace(limit=1.0).margin(votes), times, coverage)
        return self._replace(limit=max(self.limit, needed))

    def warn_if_unbounded(self, held_out: int, coverage: float) -> None:
        if self.limit == np.inf:
            needed = counted(math.ceil(coverage / (1 - coverage) - TIE), "example")
            warn(
                f"A coverage of {coverage:g} needs at least {needed} "
                f"to calibrate on, but there are {held_out:,}, so the range is unbounded. Add examples, or lower it."
            )

    def margin(self, votes: Votes) -> np.ndarray:
        """Half the width of each range."""
        spread, nearest, count = votes
        shortfall = np.maximum(1 / np.maximum(count, 1) - 1 / self.usual_count, 0)
        return self.limit * (
            1 + self.spread_factor * spread + self.distance_factor * nearest + self.shortfall_factor * shortfall
        )

    @property
    def least_probability(self) -> float:
        """That of a plausible class. At 0 or below, all classes are."""
        return 1 - self.limit - TIE

    def plausible(self, voters: Voters, tally: Tally, classes: int) -> tuple[np.ndarray, np.ndarray]:
        """Each query's plausible classes in order, the prediction always among them, as offsets and codes."""
        answered = np.flatnonzero(tally.voter_count)
        if self.least_probability > 0:
            likely = tally.parts >= self.least_probability
            cells = voters.per_entry(np.arange(len(tally.prediction)) * classes)[likely] + voters.outcome[likely]
            cells = np.union1d(cells, answered * classes + tally.prediction[answered])
        elif len(answered) * classes > MOST_PLAUSIBLE:
            raise Error(f"At this coverage all {classes:,} classes are plausible for every row. Lower it, or raise k.")
        else:
            cells = (answered[:, None] * classes + np.arange(classes)).ravel()
        query, code = np.divmod(cells, classes)
        return starts_of(np.bincount(query, minlength=len(tally.prediction))), code.astype(np.int32)
