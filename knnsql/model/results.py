"""A model's answers as Arrow arrays, a row for each row of a query matrix, NULL where there is none.

Labels and ids come as text, which DuckDB casts back to their own types: a UDF has one return type for all models.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from knnsql.model import vote
from knnsql.model.ballots import Voters
from knnsql.model.model import Model
from knnsql.model.predictor import Listing
from knnsql.neighbors.arrays import from_numpy, lists, struct
from knnsql.parallel import Workers

# With more labels than this, a row's probabilities list only the labels that have votes.
DENSE_LABELS = 1000

TEXT, REAL = pa.string(), pa.float64()
Answer = Callable[[Model, np.ndarray, np.ndarray, Workers], pa.Array]


def _voted(
    model: Model,
    matrix: np.ndarray,
    ks: np.ndarray,
    workers: Workers,
    task: Listing,
    kind: pa.DataType,
    result: Callable[[Voters, vote.Tally], pa.Array],
) -> pa.Array:
    predictor = model.predictor
    return predictor.answer(
        matrix, ks, task, lambda voters, ks: result(voters, predictor.tally(task, voters, ks)), kind, workers
    )


def _labels(model: Model, codes: pa.Array) -> pa.Array:
    """With few classes, DuckDB reads a dictionary more quickly than Arrow would spell it out."""
    texts = model.examples.class_texts
    return (
        pa.DictionaryArray.from_arrays(codes, texts, safe=False) if 8 * len(texts) < len(codes) else texts.take(codes)
    )


def classify(model: Model, matrix: np.ndarray, ks: np.ndarray, workers: Workers) -> pa.Array:
    codes = _voted(model, matrix, ks, workers, "classify", pa.int32(), lambda _, tally: from_numpy(tally.prediction))
    return _labels(model, codes)


def regress(model: Model, matrix: np.ndarray, ks: np.ndarray, workers: Workers) -> pa.Array:
    return _voted(model, matrix, ks, workers, "regress", REAL, lambda _, tally: from_numpy(tally.prediction))


def probability_map(model: Model, voters: Voters, tally: vote.Tally) -> pa.Array:
    """For each query, a map from label to probability, in the labels' order, or a struct that DuckDB casts to one.

    DuckDB checks each key of a map that it takes or casts, at 200 ns a key. It trusts a struct's names.
    """
    texts, queries = model.examples.class_texts, len(voters.offsets) - 1
    if len(texts) <= DENSE_LABELS:
        shares = vote.probabilities(voters, tally, len(texts))
        if names := model.examples.class_fields:
            return pa.StructArray.from_arrays([from_numpy(column) for column in shares.T], names)
        offsets, codes = np.arange(queries + 1) * len(texts), np.tile(np.arange(len(texts), dtype=np.int32), queries)
        parts = shares.ravel()
    else:
        voted = np.flatnonzero(tally.parts)
        offsets = np.searchsorted(voted, voters.offsets)
        voted = voted[np.lexsort((voters.outcome[voted], np.repeat(np.arange(queries), np.diff(offsets))))]
        codes, parts = voters.outcome[voted], tally.parts[voted]
    return pa.MapArray.from_arrays(
        from_numpy(offsets.astype(np.int32)), texts.take(from_numpy(codes)), from_numpy(parts)
    )


def proba(model: Model, matrix: np.ndarray, ks: np.ndarray, workers: Workers) -> pa.Array:
    kind = pa.map_(TEXT, REAL)
    return _voted(model, matrix, ks, workers, "classify", kind, lambda *voted: probability_map(model, *voted))


def predicted_columns(task: str) -> list[str]:
    return ["prediction", "confidence" if task == "classify" else "spread", "nearest_distance"]


def predict(model: Model, matrix: np.ndarray, ks: np.ndarray, workers: Workers) -> pa.Array:
    """A struct of `predicted_columns`, for the model's own task."""
    task: Listing = "classify" if model.options.task == "classify" else "regress"
    names = predicted_columns(task)

    def result(_: Voters, tally: vote.Tally) -> pa.Array:
        prediction, *rest = map(from_numpy, tally[:3])
        first = model.examples.class_texts.take(prediction) if task == "classify" else prediction
        return pa.StructArray.from_arrays([first, *rest], names)

    kind = pa.struct(zip(names, [TEXT if task == "classify" else REAL, REAL, REAL], strict=True))
    return _voted(model, matrix, ks, workers, task, kind, result)


def neighbours(model: Model, matrix: np.ndarray, ks: np.ndarray, workers: Workers, with_ties: bool = False) -> pa.Array:
    """A list of `distance`, `id` and `label`: the nearest first, and of tied examples the earlier. One k for all."""

    def result(voters: Voters, ks: np.ndarray) -> pa.Array:
        offsets, rows, distance = voters.offsets, voters.entry, voters.distance
        if not with_ties and len(rows) > (len(offsets) - 1) * ks[0]:
            first = (offsets[:-1, None] + np.arange(ks[0])).ravel()
            offsets, rows, distance = np.arange(len(offsets)) * ks[0], rows[first], distance[first]
        label = model.label_texts(rows)
        return lists(offsets, struct(distance=from_numpy(distance), id=model.ids_of(rows).cast(TEXT), label=label))

    kind = pa.list_(pa.struct({"distance": REAL, "id": TEXT, "label": TEXT}))
    return model.predictor.answer(matrix, ks, "tied" if with_ties else "nearest", result, kind, workers)
