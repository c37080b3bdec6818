"""Each row's own held-out prediction, beside how far it is from the row's label."""

import numpy as np
import pyarrow as pa

from knnsql.evaluation.calibration import calibrate
from knnsql.evaluation.coverage import ranges_of, reach_of
from knnsql.evaluation.external import labelled
from knnsql.evaluation.leave_one_out import HeldOut
from knnsql.evaluation.validation import Validation
from knnsql.model import results
from knnsql.model.definition import Definition
from knnsql.model.predictors import Batch
from knnsql.neighbors.arrays import from_numpy, in_row_order


def cross_prediction_fields(definition: Definition, with_range: bool) -> dict[str, pa.DataType]:
    fit = "label_proba" if definition.has_classes else "residual"
    return results.prediction_fields(definition, with_range) | {fit: results.REAL}


def cross_predict(validation: Validation, k: int | None, coverage: float | None) -> dict[str, pa.Array]:
    """A value for each row of the examples' table, or of the test source. A class is its code."""
    model, outcome, size = validation.model, validation.outcome, validation.source_size
    ranges = [] if coverage is None else ranges_of(validation, k, coverage)
    kind = pa.struct(cross_prediction_fields(model.definition, bool(ranges)))

    def use(block: HeldOut) -> tuple[np.ndarray, pa.Array]:
        voters, actual = block.voters, outcome[block.rows]
        tally = block.predictor.tally(voters, np.array([block.k]))
        if model.has_classes:
            fit = np.add.reduceat(tally.parts * (voters.outcome == voters.per_entry(actual)), voters.offsets[:-1])
        else:
            fit = actual - tally.prediction
        # A block's rows are all of one split.
        calibration = next((one for rows, one in ranges if rows[block.rows[0]]), None)
        columns = [*results.prediction_columns(model, voters, tally, calibration), from_numpy(fit)]
        return block.rows, pa.StructArray.from_arrays(columns, kind.names)

    parts = validation.run(k, use, reach=reach_of(validation, ranges))
    rows, stand_ins, _ = validation.represented()
    position = np.full(len(outcome), -1)
    position[np.concatenate([rows for rows, _ in parts])] = np.arange(sum(len(rows) for rows, _ in parts))
    found = position[stand_ins]
    held_out = pa.concat_arrays([values for _, values in parts]).take(from_numpy(found, found >= 0))

    # A row with no label is no example, so all the examples may predict it.
    test = validation.test
    others = np.flatnonzero(~(labelled(outcome) if test else model.rows.has_label(model.definition)))
    parts = [(validation.source_rows(rows), held_out)]
    if len(others):
        calibration = None if coverage is None else calibrate(model, k, coverage, validation.workers)
        batch = Batch((test or model.rows).matrix[others], model.ks(k))
        columns = list(results.predict(model, batch, validation.workers, calibration).values())
        columns.append(pa.nulls(len(others), results.REAL))
        parts.append((others, pa.StructArray.from_arrays(columns, kind.names)))
    return dict(zip(kind.names, in_row_order(parts, size, kind).flatten(), strict=True))
