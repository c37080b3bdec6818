"""A separate source of labelled rows to evaluate on."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, counted, listed, unknown
from knnsql.model.examples import row_weights
from knnsql.model.model import Model
from knnsql.model.predictors import Batch
from knnsql.names import find
from knnsql.neighbors.arrays import combine_chunks, distinct_rows, view
from knnsql.neighbors.columns import as_decimal, category_key, is_number, numbers, parsed_numbers, without_marks
from knnsql.neighbors.encoding import UNSEEN
from knnsql.neighbors.features import Feature
from knnsql.notices import warn
from knnsql.options import MAX_MAGNITUDE
from knnsql.parallel import Workers

# Of more unseen classes than this, the rest are only named.
MOST_DETAILED = 3


class TestSet(NamedTuple):
    """An outcome is -1 or NaN where there is no label. Classes that no example has come last."""

    matrix: np.ndarray
    outcome: np.ndarray
    unseen: list[str]
    weights: np.ndarray | None  # the row weights, if the model and the source have that column
    same_row: np.ndarray | None  # for each row, the row of the examples' table that is the same record, or -1

    @classmethod
    def of(cls, model: Model, rows: pa.Table, workers: Workers) -> TestSet:
        """`rows` has the model's inputs and label, and may have its id and row weights. A class is given as text."""
        options, matrix = model.options, model.matrix(rows, "the test source")
        label, ids, weights = (
            combine_chunks(rows[found]) if name and (found := find(name, rows.schema.names)) else None
            for name in (options.label, options.id, options.row_weights)
        )
        label = without_marks(label, options.missing_values)
        outcome, unseen = _classes(model, matrix, label, workers) if model.has_classes else (_values(model, label), [])
        if weights is not None:
            weights = row_weights(weights, options.row_weights or "", labelled(outcome), options.id, ids)
        return cls(matrix, outcome, unseen, weights, _same_rows(model, matrix, outcome, ids))


def labelled(outcome: np.ndarray) -> np.ndarray:
    return ~np.isnan(outcome) if outcome.dtype.kind == "f" else outcome >= 0


def _values(model: Model, label: pa.Array) -> np.ndarray:
    values = numbers(parsed_numbers(label), Feature(model.options.label, "number")).astype(np.float64)
    values[~np.isfinite(values)] = np.nan
    if (np.abs(values) > MAX_MAGNITUDE).any():
        raise Error(f"The test source has a label over {MAX_MAGNITUDE:g} in size. Make such values NULL.")
    return values


def _classes(model: Model, matrix: np.ndarray, label: pa.Array, workers: Workers) -> tuple[np.ndarray, list[str]]:
    labels, encoded, unseen = model.labels, label.dictionary_encode(null_encoding="encode"), dict[str, int]()
    known, codes = labels.texts.to_pylist(), []
    for text in encoded.dictionary.to_pylist():
        code = UNSEEN if text is None else labels.find(text)
        if code == UNSEEN and text is not None and (key := _key(text, labels.classes.type)) is not None:
            code = unseen.setdefault(key, len(known) + len(unseen))
        codes.append(code)
    if unseen and not any(0 <= code < len(known) for code in codes):
        raise Error(
            f"The test source has the labels {listed(unseen)}, but the model's classes are {listed(known)}. "
            f"Write {labels.name!r} the same way in both."
        )
    outcome = np.array(codes, np.int32)[view(encoded.indices)]
    if not unseen:
        return outcome, []
    # A class that only unscored rows have must not count as one.
    scored = np.zeros(len(matrix), bool)
    scored[model.index(workers).prepared(Batch(matrix, np.ones(1, int)).query(None))[0]] = True
    outcome[~scored & (outcome >= len(known))] = -1
    new = outcome >= len(known)
    kept, index, sizes = np.unique(outcome[new] - len(known), return_inverse=True, return_counts=True)
    outcome[new], names = len(known) + index, np.array(list(unseen), object)[kept].tolist()
    order = np.argsort(-sizes, kind="stable")
    for at in order[:MOST_DETAILED]:
        closest = unknown("class", names[at], known, "the examples")
        warn(f"A class that no example has counts as wrong in {sizes[at]:,} of {len(outcome):,} test rows. {closest}")
    if len(rest := order[MOST_DETAILED:]):
        warn(f"The same goes for {listed(names[at] for at in rest)}, in {sizes[rest].sum():,} of the test rows.")
    return outcome, names


def _key(text: str, kind: pa.DataType) -> str | None:
    """What a label is known by among classes of this type, so that 7.0 is the class 7. None is no label."""
    if not is_number(kind):
        return category_key(text)
    if text.lower().lstrip("-") in ("nan", "inf"):
        return None
    if (value := as_decimal(text)) is None or (pa.types.is_integer(kind) and value % 1):
        wanted = "whole numbers" if pa.types.is_integer(kind) else "numbers"
        raise Error(
            f"The test source has the label {text!r}, but the model's classes are {wanted}. "
            "Correct it, or make it NULL."
        )
    return category_key(value)


def _same_rows(model: Model, matrix: np.ndarray, outcome: np.ndarray, ids: pa.Array | None) -> np.ndarray | None:
    """A test row that is one of the examples would vote for itself. Only an id tells that from a coincidence."""
    examples = model.examples
    stacked = np.block([[examples.matrix, model.outcomes[:, None]], [matrix, outcome[:, None]]])
    if ids is not None:
        stacked = np.column_stack([stacked, np.r_[model.ids.group_of, model.ids.find(ids)]])
    kind_of = distinct_rows(np.where(np.isfinite(stacked), stacked + 0.0, np.inf))[1]
    example_of = np.full(len(stacked), -1)
    example_of[kind_of[: len(examples)]] = examples.table_rows(np.arange(len(examples)))
    same_row = example_of[kind_of[len(examples) :]]
    if not (copies := int((same_row >= 0).sum())):
        return None
    how_many = f"{copies:,} of the {counted(len(matrix), 'test row')}"
    if ids is not None:
        warn(f"{how_many} are among the examples, by their id, features and label. Each is judged without itself.")
        return same_row
    warn(
        f"{how_many} are exact copies of examples. If they are the same records, the scores flatter the model: "
        "remove them from the examples, or give both an id column."
    )
    return None
