"""A model's answers as Arrow arrays, a row for each row of a batch, NULL where there is none.

Labels come as text, which DuckDB casts back to their own type: a UDF has one return type for all models.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.model import vote
from knnsql.model.conformal import Calibration
from knnsql.model.definition import Definition
from knnsql.model.labels import Labels
from knnsql.model.model import Model
from knnsql.model.predictors import Batch, Classifier, Regressor
from knnsql.model.vote import Tally, Voters, voted
from knnsql.neighbors.arrays import from_numpy, lists, struct
from knnsql.neighbors.entries import nearest
from knnsql.neighbors.index import Block
from knnsql.parallel import Workers
from knnsql.search.neighbors import ALL

# With more labels than this, a row's probabilities list only the labels that have votes.
DENSE_LABELS = 1000
# The most neighbours that one batch of rows may list. Each takes about 100 bytes on its way to DuckDB.
MOST_NEIGHBORS = 1 << 25

TEXT, REAL, INTEGER = pa.string(), pa.float64(), pa.int64()
NEIGHBORS = pa.list_(pa.struct({"rank": INTEGER, "distance": REAL, "example": pa.int32()}))
Answer = Callable[[Model, Batch, Workers], pa.Array]


def label_texts(labels: Labels, codes: pa.Array) -> pa.Array:
    """With few classes, DuckDB reads a dictionary more quickly than Arrow would spell it out."""
    if 8 * len(labels.texts) < len(codes):
        return pa.DictionaryArray.from_arrays(codes, labels.texts, safe=False)
    return labels.texts.take(codes)


def classify(model: Model, batch: Batch, workers: Workers) -> pa.Array:
    return label_texts(model.labels, model.predictor(workers, has_classes=True).predictions(batch, workers))


def regress(model: Model, batch: Batch, workers: Workers) -> pa.Array:
    return model.predictor(workers, has_classes=False).predictions(batch, workers)


def probability_map(labels: Labels, voters: Voters, tally: Tally) -> pa.Array:
    """For each query, a map from label to probability, in the labels' order, or a struct that DuckDB casts to one.

    DuckDB checks each key of a map that it takes or casts, at 200 ns a key. It trusts a struct's names.
    """
    classes, queries = len(labels.texts), len(voters.offsets) - 1
    unanswered = None if tally.voter_count.all() else from_numpy(tally.voter_count == 0)
    if classes <= DENSE_LABELS:
        shares = vote.probabilities(voters, tally, classes)
        if names := labels.field_names:
            return pa.StructArray.from_arrays([from_numpy(column) for column in shares.T], names, mask=unanswered)
        offsets, codes = np.arange(queries + 1) * classes, np.tile(np.arange(classes, dtype=np.int32), queries)
        parts = shares.ravel()
    else:
        at = np.flatnonzero(tally.parts)
        offsets = np.searchsorted(at, voters.offsets)
        at = at[np.lexsort((voters.outcome[at], np.repeat(np.arange(queries), np.diff(offsets))))]
        codes, parts = voters.outcome[at], tally.parts[at]
    keys = labels.texts.take(from_numpy(codes))
    return pa.MapArray.from_arrays(from_numpy(offsets.astype(np.int32)), keys, from_numpy(parts), mask=unanswered)


def proba(model: Model, batch: Batch, workers: Workers) -> pa.Array:
    predictor, labels = model.predictor(workers, has_classes=True), model.labels
    return predictor.answer(lambda *votes: probability_map(labels, *votes), pa.map_(TEXT, REAL), batch, workers)


def prediction_fields(definition: Definition, with_range: bool = False) -> dict[str, pa.DataType]:
    """The columns that a prediction adds to a row. A class is its code here."""
    if definition.has_classes:
        fields, ranges = {"prediction": pa.int32(), Classifier.support: REAL}, {"plausible": pa.list_(pa.int32())}
    else:
        fields, ranges = (
            {"prediction": REAL, Regressor.support: REAL},
            {"prediction_low": REAL, "prediction_high": REAL},
        )
    counts = {"voter_count": INTEGER} if definition.has_conditions else {}
    return fields | {"nearest_distance": REAL} | counts | (ranges if with_range else {})


def prediction_columns(model: Model, voters: Voters, tally: Tally, calibration: Calibration | None) -> list[pa.Array]:
    """The values of `prediction_fields`."""
    columns = [voted(tally, values) for values in tally[:3]]
    if model.definition.has_conditions:
        columns.append(from_numpy(tally.voter_count))
    if calibration and model.has_classes:
        offsets, codes = calibration.plausible(voters, tally, len(model.labels.classes), model.options.ties)
        columns.append(lists(offsets, from_numpy(codes), tally.voter_count > 0))
    elif calibration:
        ends = calibration.ends(tally.prediction, (tally.support, tally.nearest, tally.voter_count))
        columns += [voted(tally, end) for end in ends]
    return columns


def with_labels(columns: dict[str, pa.Array], classes: pa.Array) -> dict[str, pa.Array]:
    """A classifier's prediction columns, with these classes in place of their codes."""
    named = {"prediction": classes.take(columns["prediction"])}
    if (codes := columns.get("plausible")) is not None:
        named["plausible"] = pa.ListArray.from_arrays(codes.offsets, classes.take(codes.values), mask=codes.is_null())
    return columns | named


def predict(
    model: Model,
    batch: Batch,
    workers: Workers,
    calibration: Calibration | None = None,
    all_probabilities: bool = False,
) -> dict[str, pa.Array]:
    """The `prediction_fields` and, if asked, each class's probability, named by its code. All come from one search."""
    classes = len(model.labels.classes) if all_probabilities else 0
    fields = prediction_fields(model.definition, bool(calibration)) | {str(code): REAL for code in range(classes)}

    def result(voters: Voters, tally: Tally) -> pa.Array:
        shares = [voted(tally, column) for column in vote.probabilities(voters, tally, classes).T] if classes else []
        return pa.StructArray.from_arrays(prediction_columns(model, voters, tally, calibration) + shares, list(fields))

    batch = batch._replace(reach=calibration.reach) if calibration and model.has_classes else batch
    columns = model.predictor(workers).answer(result, pa.struct(fields), batch, workers).flatten()
    return dict(zip(fields, columns, strict=True))


def neighbors(
    model: Model, batch: Batch, workers: Workers, with_ties: bool = False, extra: Mapping[str, pa.Array] | None = None
) -> pa.Array:
    """A list of NEIGHBORS, or NULL for none: the nearest first, and of tied examples the earlier. One k for all.

    Each neighbour also gets its value in the `extra` columns, which have one for each example.
    """
    query, index, sizes = batch.query(model.options.within, all_ties=with_ties), model.index(workers), list[int]()

    def use(block: Block) -> pa.Array:
        listing, rank = nearest(block.listing, query.k, with_ties)
        sizes.append(len(rank))
        if (with_ties or query.k == ALL) and sum(sizes) > MOST_NEIGHBORS:
            raise Error(
                f"{len(batch.matrix):,} rows have more than {MOST_NEIGHBORS:,} neighbours, which is too many to hold. "
                + ("Lower within, or give a number as k." if query.k == ALL else "Leave out with_ties.")
            )
        example = from_numpy(listing.entry)
        more = {name: column.take(example) for name, column in (extra or {}).items()}
        items = struct(rank=from_numpy(rank), distance=from_numpy(listing.distance), example=example, **more)
        return lists(listing.offsets, items, listing.offsets[1:] > listing.offsets[:-1])

    fields = [*NEIGHBORS.value_type, *(pa.field(name, column.type) for name, column in (extra or {}).items())]
    return index.answer(use, pa.list_(pa.struct(fields)), query, index.examples, workers)
