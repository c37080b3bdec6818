"""A column of someone else's predictions, which takes the place of the guess as the baseline."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, listed
from knnsql.evaluation.validation import Validation
from knnsql.names import find
from knnsql.neighbors.arrays import flags, view
from knnsql.neighbors.columns import numbers, parsed_numbers, without_marks
from knnsql.neighbors.encoding import UNSEEN
from knnsql.neighbors.features import Feature
from knnsql.notices import warn
from knnsql.options import MAX_MAGNITUDE


class Rival(NamedTuple):
    """For each row of the source that is judged."""

    name: str
    answers: np.ndarray  # a value, or a class code, which is UNSEEN for a class that the validation lacks
    has_answer: np.ndarray

    @classmethod
    def of(cls, validation: Validation, name: str, column: pa.Array) -> Rival:
        """Classes are given as text."""
        definition = validation.model.definition
        if find(name, definition.feature_names):
            warn(
                f"The baseline {name!r} is also a feature of model {definition.name!r}, so the scores say what the "
                "model adds to it. To see whether the model could replace it, fit with that column in exclude."
            )
        column = without_marks(column, definition.options.missing_values)
        if validation.has_classes:
            return cls(name, _codes(validation, name, column), flags(column.is_valid()))
        values = numbers(parsed_numbers(column), Feature(name, "number")).astype(np.float64)
        if (np.abs(values[has_answer := np.isfinite(values)]) > MAX_MAGNITUDE).any():
            raise Error(f"The baseline {name!r} has a value over {MAX_MAGNITUDE:g} in size. Make such values NULL.")
        return cls(name, values, has_answer)


def _codes(validation: Validation, name: str, column: pa.Array) -> np.ndarray:
    encoded, labels = column.dictionary_encode(null_encoding="encode"), validation.model.labels
    texts, exact = encoded.dictionary.to_pylist(), {text: code for code, text in enumerate(validation.classes)}
    codes = [UNSEEN if text is None else exact[text] if text in exact else labels.find(text) for text in texts]
    if strange := [text for text, code in zip(texts, codes, strict=True) if text is not None and code == UNSEEN]:
        has = f"The baseline {name!r} has {listed(strange)}, but the classes are {listed(validation.classes)}."
        if set(codes) == {UNSEEN}:
            raise Error(f"{has} Name a column of predicted classes, written as the label is.")
        warn(f"{has} Those answers count as wrong.")
    return np.array(codes, np.int32)[view(encoded.indices)]
