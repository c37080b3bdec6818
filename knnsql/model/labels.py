"""The examples' labels, as classes or as numbers."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnsql.errors import Error, unknown
from knnsql.names import find, tidied
from knnsql.neighbors.arrays import from_numpy, view
from knnsql.neighbors.columns import is_number, is_text, numbers, parsed_numbers
from knnsql.neighbors.encoding import UNSEEN, Vocabulary
from knnsql.neighbors.features import Feature
from knnsql.options import MAX_MAGNITUDE


def _sorted_classes(label: pa.Array) -> tuple[pa.Array, np.ndarray]:
    enum = label.dictionary if pa.types.is_dictionary(label.type) else None
    if pa.types.is_floating(label.type):
        label = from_numpy(view(label) + 0.0)  # -0.0 is 0.0
    encoded = (label if enum is None else label.indices).dictionary_encode()
    order = pc.sort_indices(encoded.dictionary)
    distinct = encoded.dictionary.take(order)
    codes = np.argsort(view(order)).astype(np.int32).take(view(encoded.indices))
    return distinct if enum is None else enum.take(distinct), codes


def _trimmed(classes: pa.Array, codes: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Classes that differ only in their spaces become one, under the shortest spelling."""
    texts: list[str] = classes.to_pylist()
    keys = list(map(tidied, texts))
    if len(set(keys)) == len(keys):
        return classes, codes
    shortest = {keys[code]: code for code in sorted(range(len(texts)), key=lambda code: len(texts[code]))[::-1]}
    kept, new_code = np.unique([shortest[key] for key in keys], return_inverse=True)
    return classes.take(from_numpy(kept)), new_code.astype(np.int32)[codes]


def balanced(sizes: np.ndarray) -> np.ndarray:
    """Class weights that give each class the same total."""
    return sizes.sum() / (np.count_nonzero(sizes) * np.maximum(sizes, 1))


class Labels:
    def __init__(self, array: pa.Array, name: str, trims: bool = True) -> None:
        self.array, self.name, self.trims = array, name, trims

    def take(self, rows: np.ndarray, same_classes: bool) -> Labels:
        """Some of the labels. With `same_classes`, class codes mean what they do here."""
        some = Labels(self.array.take(from_numpy(rows)), self.name, self.trims)
        if same_classes:
            some._encoded = self.classes, self.codes.take(rows)
        return some

    @cached_property
    def _encoded(self) -> tuple[pa.Array, np.ndarray]:
        classes, codes = _sorted_classes(self.array)
        return _trimmed(classes, codes) if self.trims and is_text(classes.type) else (classes, codes)

    @property
    def classes(self) -> pa.Array:
        """The distinct labels, sorted. An ENUM sorts in its own order."""
        return self._encoded[0]

    @property
    def codes(self) -> np.ndarray:
        """Each example's index in `classes`, as int32."""
        return self._encoded[1]

    @cached_property
    def texts(self) -> pa.Array:
        """`classes` as text that DuckDB casts back to the label's type."""
        return self.classes.cast(pa.string())

    @cached_property
    def field_names(self) -> list[str] | None:
        """`texts`, if they can name the fields of a struct."""
        names: list[str] = self.texts.to_pylist()
        return names if len({name.lower() for name in names if name and "\0" not in name}) == len(names) else None

    @cached_property
    def values(self) -> np.ndarray:
        """The labels as float64, for regression."""
        array = parsed_numbers(self.array)
        if not (is_number(array.type) or pa.types.is_boolean(array.type)):
            raise Error(
                f"Regression needs a label that is a number, but {self.name!r} has values such as "
                f"{array[0].as_py()!r}. Classify it instead, or fit a model on a number column."
            )
        values = numbers(array, Feature(self.name, "number")).astype(np.float64, copy=False)
        if not (largest := max(values.max(), -values.min())) <= MAX_MAGNITUDE:
            raise Error(
                f"The label {self.name!r} has a value of size {largest:g}, but numbers may be at most "
                f"{MAX_MAGNITUDE:g}. Rescale the column, or make such values NULL."
            )
        return values

    @cached_property
    def _lookups(self) -> tuple[dict[str, int], Vocabulary]:
        exact = {text: code for code, text in enumerate(self.texts.to_pylist())}
        return exact, Vocabulary(self.classes.to_pylist(), is_number(self.classes.type))

    def find(self, text: str) -> int:
        """The class that a text stands for, matched as a category is, or UNSEEN."""
        exact, vocabulary = self._lookups
        return exact[text] if text in exact else vocabulary.code(text)

    def code_of(self, label: object, required: bool = True) -> int:
        """The class that an option names, in any letter case."""
        exact = self._lookups[0]
        if (code := self.find(str(label))) == UNSEEN and (found := find(str(label), exact)) is not None:
            code = exact[found]
        if code == UNSEEN and required:
            raise unknown("class", label, exact, f"the label {self.name!r}")
        return code

    def class_weights(self, option: str | dict[str, float] | None) -> np.ndarray:
        """The factor on each class's votes. A class that the option names may have left the table since."""
        weights = np.ones(len(self.classes))
        if option == "balanced":
            return balanced(np.bincount(self.codes, minlength=len(weights)))
        for label, weight in option.items() if isinstance(option, dict) else ():
            if (code := self.code_of(label, required=False)) != UNSEEN:
                weights[code] = weight
        return weights
