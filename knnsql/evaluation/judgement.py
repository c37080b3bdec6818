"""A model's held-out predictions, with their scores."""

import numpy as np

from knnsql.evaluation import scores, summaries
from knnsql.evaluation.calibration import judged_ranges
from knnsql.evaluation.scores import Predictions
from knnsql.evaluation.validation import Validation


def evaluated(
    validation: Validation, k: int | None, coverage: float | None
) -> tuple[Predictions, list[summaries.Figure]]:
    """The held-out predictions, and the rows of knn_evaluate."""
    found = scores.predictions(validation, k)
    more = {} if coverage is None else judged_ranges(validation, found, k, coverage)._asdict()
    means = {name: float(np.average(more[name], weights=found.weight)) for name in ("coverage", "width") if more}
    return found, summaries.evaluate(validation, found, k, **means)
