"""What fit refuses or warns of in a model's time column, once it has seen the examples."""

import numpy as np

from knnsql.errors import Error, counted
from knnsql.model.model import Model
from knnsql.neighbors.columns import DAY, is_dated
from knnsql.notices import warn
lazy from knnsql.evaluation.splits import longest_block
lazy from knnsql.evaluation.validation import has_time_order

# A block this near to the horizon is as good as it, so that February counts as a month.
NEAR_ENOUGH = 0.9


def check(model: Model) -> None:
    if not (name := model.options.order_by):
        return
    times = model.times(name)
    gaps = int(np.count_nonzero(~np.isfinite(times)))
    if gaps == len(times):
        raise Error(
            f"order_by is {name!r}, which is NULL or missing in every example, so none is earlier than another. "
            "Fill it in, or name another column."
        )
    if gaps and name != model.options.before:  # `before` has a warning of its own
        warn(
            f"order_by is {name!r}, which is NULL or missing in {gaps:,} of {counted(len(times), 'example')}. Those "
            "play no part in the scores in order of time, or in the ranges. Fill it in to have them count."
        )
    if model.options.horizon and has_time_order(model):
        _warn_of_horizon(model, name, times)


def _warn_of_horizon(model: Model, name: str, times: np.ndarray) -> None:
    is_date, horizon = is_dated(model.column(name).type), model.options.horizon
    longest, unit = longest_block(times) / (DAY if is_date else 1), " days" if is_date else ""
    if longest < NEAR_ENOUGH * horizon:
        warn(
            f"horizon is {horizon:,g}{unit}, but the examples span too little of {name!r} to test more than "
            f"{longest:,g}{unit} ahead. Beyond that, expect worse scores and ranges that are too narrow. Add older "
            f"examples, or give a horizon of at most {longest:g} and fit again that often."
        )
