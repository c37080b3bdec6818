"""The part of the report that follows a model's predictions and errors over time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnsql.evaluation.judgement import Judgement, members
from knnsql.evaluation.scores import score
from knnsql.evaluation.validation import Validation
from knnsql.evaluation.wording import amount, percent
from knnsql.model.model import Model
from knnsql.neighbors.arrays import from_numpy, view
from knnsql.report import charts
from knnsql.report.periods import Period, Series, cut

# The most points on a line, periods in the table, and rows in the close-up.
MOST_POINTS, MOST_PERIODS, LATEST = 100, 20, 60


def time_column(validation: Validation) -> str | None:
    """The column by which the judged rows were predicted from earlier ones, if they were."""
    return None if validation.test else validation.method.order_by or validation.model.options.before


def over_time(judgement: Judgement, column: str, flagged: int | None) -> dict[str, Any]:
    """For classes, the lines are the share of the `flagged` one."""
    validation, model = judgement.validation, judgement.validation.model
    numbers = _local_times(model, column)
    dated, judgement = np.isfinite(numbers), judgement.by_row
    times = np.where(dated, numbers, 0)
    if model.rows.types[column].startswith(("DATE", "TIMESTAMP")):
        times = times.astype("M8[us]")
    rows, label = judgement.rows, model.options.label
    each = _each_example(judgement, times, flagged)
    steps = cut(times[dated], MOST_POINTS)
    weights = np.ones(len(times)) if validation.row_weights is None else validation.row_weights
    means = [_means(values[dated], weights[dated], steps.period_of) for values in (numbers, *each[1:])]
    averages = Series(means[0].astype(times.dtype), *means[1:])
    refits = np.array([times[split.held_out].min() for split in validation.splits if validation.refits], times.dtype)
    label = label if flagged is None else f"share of {validation.classes[flagged]}"

    latest = rows[np.unique(times[rows], return_index=True)[1][-LATEST:]]
    close_up = flagged is None and charts.one_by_one(Series(*(values[latest] for values in each)), column, label)
    metric, spans = "mae" if flagged is None else "error", cut(times[rows], MOST_PERIODS)
    parts = map(judgement.take, members(spans.period_of, len(spans.names)))
    periods = [_period(name, part, metric) for name, part in zip(spans.names, parts, strict=True)]
    return {
        "column": column,
        "is_date": times.dtype.kind == "M",
        "shown": _aligned(periods) if flagged is None else lambda share, sign="": percent(share),
        "too_low": sum((period.bias or 0) < 0 for period in periods),
        "too_high": sum((period.bias or 0) > 0 for period in periods),
        "step": steps.unit,
        "chart": charts.over_time(averages, column, label, flagged is not None, refits),
        "has_refits": validation.refits,
        "latest": len(latest),
        "close_up": close_up,
        "period": spans.unit,
        "periods": periods,
        "best": min(periods, key=lambda period: period.error),
        "worst": max(periods, key=lambda period: period.error),
        "wins": sum(period.error < period.baseline for period in periods),
        "errors": charts.by_period(periods, metric, judgement.rival or "guessing"),
    }


def _local_times(model: Model, column: str) -> np.ndarray:
    """As `Model.times`, but an instant is on the session's clock, so that a period starts where date_trunc says."""
    numbers = model.times(column).astype(np.float64)
    is_condition = column == model.options.before
    zone = model.rows.encoding.zones[-1] if is_condition else getattr(model.column(column).type, "tz", None)
    if zone:
        dated = np.isfinite(numbers)
        instants = from_numpy(numbers[dated].astype(np.int64)).cast(pa.timestamp("us", zone))
        numbers[dated] = view(pc.local_timestamp(instants).cast(pa.int64()))
    return numbers


def _each_example(judgement: Judgement, times: np.ndarray, flagged: int | None) -> Series:
    """Actual values are those of the judged rows and of the rows before them, so that the lines compare like rows."""
    rows, outcome, answers = judgement.rows, judgement.validation.outcome, judgement.found.predicted
    actual, predicted, low, high = columns = np.full((4, len(times)), np.nan)
    shown = np.union1d(rows, np.flatnonzero(times < times[rows].min()))
    actual[shown] = outcome[shown] if flagged is None else outcome[shown] == flagged
    predicted[rows] = answers if flagged is None else answers == flagged
    if judgement.ranges:
        low[rows], high[rows] = judgement.ranges.low, judgement.ranges.high
    return Series(times, *np.where(np.isfinite(columns), columns, np.nan))


def _means(values: np.ndarray, weights: np.ndarray, period_of: np.ndarray) -> np.ndarray:
    weights = np.where(np.isnan(values), 0, weights)
    with np.errstate(invalid="ignore"):
        return np.bincount(period_of, np.nan_to_num(values) * weights) / np.bincount(period_of, weights)


def _aligned(periods: list[Period]) -> Callable[..., str]:
    """Writes errors with the same decimals, which give the typical one three digits."""
    decimals = 2 - int(np.floor(np.log10(np.median([period.error for period in periods]) or 1)))
    if abs(decimals) > 9:
        return lambda value, sign="": amount(value)
    return lambda value, sign="": f"{value:{sign}z,.{max(decimals, 0)}f}"


def _period(name: str, part: Judgement, metric: str) -> Period:
    error, baseline = (score(metric, found, 0) for found in (part.found, part.baseline))
    bias = None if part.validation.has_classes else part.scores["bias"]
    return Period(name, part.size, error, baseline, bias, part.range_scores.get("coverage"))
