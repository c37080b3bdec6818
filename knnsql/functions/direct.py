"""A short way from Arrow's buffers to the fused kernel, for the later batches of a large prediction.

The search empties the caches, so every Python object that the next batch touches costs a miss, under the GIL. This way
touches few. It takes only batches of plain numbers with no gap, and leaves all others to the general way.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from knnsql.model.model import Model
from knnsql.model.predictors import Batch
from knnsql.model.results import label_texts
from knnsql.neighbors.arrays import PLAIN
from knnsql.neighbors.encoding import COPIED_TYPES, copy_column
from knnsql.parallel import Workers
from knnsql.search.neighbors import Queries

Direct = Callable[[pa.Array, pa.Array], pa.Array | None]


def direct_way(
    model: Model, has_classes: bool, batch: Batch, names: pa.Array, given: pa.Array, order: list[int], workers: Workers
) -> Direct | None:
    """For batches that are like this one, if there is such a way. `order` has each feature's place in the call."""
    predictor, first_name, kind, ks = model.predictor(workers, has_classes), names[0], given.type, batch.ks
    query, has_k, labels = predictor.query(batch), kind.num_fields > 1, model.labels
    fields = [*kind[0].type, *list(kind)[1:]] if pa.types.is_struct(kind[0].type) else list(kind)
    is_plain = model.metric.searches_raw_rows and all(model.encoding.is_plain) and not model.definition.conditions
    if not (is_plain and predictor.fused_for(query, ks) and all(field.type.id in COPIED_TYPES for field in fields)):
        return None
    # The structs' validity bits come first. Then each field has a buffer of validity bits and a buffer of values.
    count = len(given.buffers())
    values = range(count - 2 * len(fields) + 1, count, 2)
    validities, all_valid = [at for at in range(count) if at not in values], b"\xff" * len(given)
    columns = [(j, values[place], PLAIN[fields[place].type.id]) for j, place in enumerate(order)]
    same_ks = bytes(given.buffers()[-1])

    def answer(names: pa.Array, given: pa.Array) -> pa.Array | None:
        buffers, fused = given.buffers(), predictor.fused_for(query, ks)
        if not fused or given.type != kind or names[0] != first_name:
            return None
        # A shorter batch has shorter buffers, so these compare only the start.
        has_nulls = any(buffers[at] and not all_valid.startswith(buffers[at]) for at in validities)
        if has_nulls or (has_k and not same_ks.startswith(buffers[-1])):
            return None
        points = np.empty((len(given), len(columns)))
        for j, at, dtype in columns:
            if not copy_column.fast(np.frombuffer(buffers[at], dtype), points, j):
                return None
        found = fused.predict(Queries(points, query.k, query.radius), ks, workers)
        return label_texts(labels, found) if has_classes and found is not None else found

    return answer
