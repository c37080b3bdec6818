"""Cuts a span of time into periods that a reader knows: days, months and years, or round steps of a number."""

from typing import NamedTuple

import numpy as np

# A name, NumPy's unit, and how many of those it takes.
_UNITS = [
    ("second", "s", 1),
    ("minute", "m", 1),
    ("ten minutes", "m", 10),
    ("hour", "h", 1),
    ("six hours", "h", 6),
    ("day", "D", 1),
    ("week", "D", 7),
    ("month", "M", 1),
    ("quarter", "M", 3),
    ("year", "Y", 1),
    ("five years", "Y", 5),
    ("decade", "Y", 10),
]
_MONDAY = 4  # in days from 1970


class Series(NamedTuple):
    """What a chart over time draws. A value that there is none of is NaN."""

    times: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Period(NamedTuple):
    name: str
    rows: int
    error: float
    baseline: float
    bias: float | None
    coverage: float | None


class Cut(NamedTuple):
    unit: str
    names: list[str]  # of the periods that have a row, earliest first
    period_of: np.ndarray


def cut(times: np.ndarray, most: int) -> Cut:
    """The shortest periods of which the span takes at most `most`, or else decades. `times` are dates or numbers."""
    if times.dtype.kind != "M":
        least = max(np.ptp(times) / (most - 1), 0 if (times % 1).any() else 1) or 1
        step = min(size for digit in (1, 2, 5, 10) if (size := digit * 10 ** np.floor(np.log10(least))) >= least)
        starts, period_of = np.unique(np.floor(times / step + 1e-9) * step, return_inverse=True)
        names = [f"{start:.15g}" + ("" if step == 1 else "+") for start in starts]
        return Cut(f"step of {step:.15g}", names, period_of)
    has_hours = (times != times.astype("M8[D]")).any()
    for unit, code, size in _UNITS:  # noqa: B007
        offset = _MONDAY if unit == "week" else 0
        counts = (times.astype(f"M8[{code}]").astype(np.int64) - offset) // size
        if np.ptp(counts) < most and (has_hours or code in "DMY"):
            break
    distinct, period_of = np.unique(counts, return_inverse=True)
    starts = (distinct * size + offset).astype(f"M8[{code}]")
    names = [str(start).replace("T", " ") for start in (starts.astype("M8[m]") if code == "h" else starts)]
    if unit == "quarter":
        names = [f"{name[:-3]} Q{int(name[-2:]) // 3 + 1}" for name in names]
    return Cut(unit, names, period_of)
