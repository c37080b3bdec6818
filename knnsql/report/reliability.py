"""The calibration chart's data: how often a class occurs among the rows that got about the same probability of it."""

from typing import NamedTuple

import numpy as np

from knnsql.evaluation.scores import Predictions
from knnsql.search.neighbors import TIE

BINS, Z = 10, 1.96


class Reliability(NamedTuple):
    """For each bin that has rows. `low` and `high` are Wilson's 95% interval of `observed`."""

    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    high: np.ndarray


def reliability(found: Predictions, positive: int, end: float) -> Reliability:
    """In equal bins from 0 to `end`. Rows count by their weights, and an interval by Kish's effective sample size."""
    probability, weight = found.probability_of(positive), found.weight / found.weight.max()
    bins = np.searchsorted(end * np.arange(1, BINS) / BINS, probability * (1 - TIE))
    sums = np.array([np.bincount(bins, weight * part) for part in (1, probability, found.actual == positive)])
    squares = np.bincount(bins, weight**2 / found.times)
    (total, predicted, hits), squares = sums[:, squares > 0], squares[squares > 0]
    observed, size = hits / total, total**2 / squares
    middle = (observed + Z**2 / (2 * size)) / (1 + Z**2 / size)
    half = Z * np.sqrt(observed * (1 - observed) / size + Z**2 / (4 * size**2)) / (1 + Z**2 / size)
    return Reliability(predicted / total, observed, middle - half, middle + half)
