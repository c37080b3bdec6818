"""The usable examples: their features as a matrix, and their labels as classes or as numbers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnsql.errors import Error, unknown
from knnsql.model.definition import Feature
from knnsql.options import MAX_MAGNITUDE, Options
from knnsql.names import find
from knnsql.neighbors.arrays import flags, from_numpy, view
from knnsql.neighbors.columns import category_key, is_number, numbers
from knnsql.neighbors.encoding import Encoding
from knnsql.parallel import Workers


@dataclass(frozen=True, eq=False)
class Examples:
    matrix: np.ndarray  # as `Encoding` makes it; it has missing numbers only under missing = 'impute'
    label: pa.Array
    label_name: str
    kept: np.ndarray | None = None  # each one's row in the table, or None when no row was left out
    given_classes: pa.Array | None = None

    @classmethod
    def usable(
        cls, matrix: np.ndarray, label: pa.Array, encoding: Encoding, options: Options, workers: Workers
    ) -> "Examples":
        """The rows of a table that have a label and, unless they are imputed, all their numbers."""
        examples, usable = cls(matrix, label, options.label), flags(label.is_valid())
        if pa.types.is_floating(label.type):
            usable = usable & np.isfinite(view(label))
        incomplete = encoding.missing(matrix, workers)
        if incomplete is not None and options.missing == "null":
            usable = usable & ~incomplete
        return examples if usable.all() else examples.take(np.flatnonzero(usable), same_classes=False)

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: np.ndarray, same_classes: bool = True) -> "Examples":
        """Some of the examples. With `same_classes`, class codes mean what they do here."""
        label, classes = self.label.take(from_numpy(rows)), self.classes if same_classes else None
        return Examples(self.matrix.take(rows, axis=0), label, self.label_name, self.table_rows(rows), classes)

    def table_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.kept is None else self.kept[rows]

    @cached_property
    def _encoded(self) -> tuple[pa.Array, np.ndarray]:
        label = self.label
        if self.given_classes is not None:
            return self.given_classes, view(pc.index_in(label.cast(self.given_classes.type), self.given_classes))
        enum = label.dictionary if pa.types.is_dictionary(label.type) else None
        if pa.types.is_floating(label.type):
            label = from_numpy(view(label) + 0.0)  # -0.0 is 0.0
        if pa.types.is_integer(label.type) and len(label):
            values = view(label)
            low, high = int(values.min()), int(values.max())
            if high - low < 128:  # a table is quicker than hashing
                offsets = np.subtract(values, values.dtype.type(low), dtype=np.int32, casting="unsafe")
                present = np.zeros(high - low + 1, bool)
                present[offsets] = True
                classes = np.array([low + int(offset) for offset in np.flatnonzero(present)], values.dtype)
                codes = offsets if present.all() else (np.cumsum(present, dtype=np.int32) - 1)[offsets]
                return from_numpy(classes), codes
        encoded = (label if enum is None else label.indices).dictionary_encode()
        order = pc.sort_indices(encoded.dictionary)
        classes = encoded.dictionary.take(order)
        codes = np.argsort(view(order)).astype(np.int32).take(view(encoded.indices))
        return classes if enum is None else enum.take(classes), codes

    @property
    def classes(self) -> pa.Array:
        """The distinct labels, sorted. An ENUM sorts in its own order."""
        return self._encoded[0]

    @property
    def codes(self) -> np.ndarray:
        """Each example's place in `classes`, as int32."""
        return self._encoded[1]

    @cached_property
    def class_texts(self) -> pa.Array:
        """`classes` as text that DuckDB casts back to the label's type."""
        return self.classes.cast(pa.string())

    @cached_property
    def class_fields(self) -> list[str] | None:
        """`class_texts`, if they can name the fields of a struct."""
        names: list[str] = self.class_texts.to_pylist()
        return names if len({name.lower() for name in names if name and "\0" not in name}) == len(names) else None

    @cached_property
    def values(self) -> np.ndarray:
        """The labels as float64, for regression."""
        if not (is_number(self.label.type) or pa.types.is_boolean(self.label.type)):
            raise Error(
                f"Regression needs a label that is a number, but {self.label_name!r} has values such as "
                f"{self.label[0].as_py()!r}. Classify it instead, or fit a model on a number column."
            )
        values = numbers(self.label, Feature(self.label_name, "number")).astype(np.float64, copy=False)
        if (largest := max(values.max(), -values.min())) > MAX_MAGNITUDE:
            raise Error(
                f"The label {self.label_name!r} has a value of size {largest:g}, but numbers may be at most "
                f"{MAX_MAGNITUDE:g}. Rescale the column, or make such values NULL."
            )
        return values

    @cached_property
    def _codes_by_key(self) -> dict[str, int]:
        return {str(category_key(value)): code for code, value in enumerate(self.classes.to_pylist())}

    def code_of(self, label: object) -> int:
        """The class that a user means by a value or its text."""
        key, known = str(category_key(label)), self._codes_by_key
        if key not in known and is_number(self.classes.type) and key.replace(".", "", 1).lstrip("-").isdigit():
            key = str(category_key(float(key)))
        found = key if key in known else find(key, known)
        if found is None:
            raise unknown("class", label, known, f"the label {self.label_name!r}")
        return known[found]

    def class_weights(self, option: str | dict[str, float] | None) -> np.ndarray:
        """The factor on each class's votes. A class that the option names may have left the table since."""
        weights = np.ones(len(self.classes))
        if option == "balanced":
            sizes = np.bincount(self.codes, minlength=len(weights))
            return len(self) / (np.count_nonzero(sizes) * np.maximum(sizes, 1))
        for label, weight in option.items() if isinstance(option, dict) else ():
            try:
                weights[self.code_of(label)] = weight
            except Error:
                continue
        return weights
