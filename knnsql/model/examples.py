"""A table's rows as a model reads them, and the usable examples among them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.model.definition import Definition
from knnsql.model.labels import Labels
from knnsql.neighbors.arrays import combine_chunks, flags, from_numpy, view
from knnsql.neighbors.columns import BadList, numbers, without_marks
from knnsql.neighbors.encoding import Encoding
from knnsql.neighbors.features import Feature
from knnsql.neighbors.index import incomplete_rows
from knnsql.options import MAX_MAGNITUDE
from knnsql.parallel import Workers


@dataclass(frozen=True, eq=False)
class Examples:
    matrix: np.ndarray  # as `Encoding` makes it, with NaN in the gaps
    labels: Labels | None
    weights: np.ndarray | None = None  # the row weights
    kept: np.ndarray | None = None  # each one's row in the table, or None when no row was left out

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: np.ndarray, same_classes: bool = False) -> Examples:
        labels = self.labels and self.labels.take(rows, same_classes)
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.matrix.take(rows, axis=0), labels, weights, self.table_rows(rows))

    def table_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.kept is None else self.kept[rows]


@dataclass(eq=False)
class Rows:
    """Every row of a table, whether or not it is usable."""

    encoding: Encoding
    matrix: np.ndarray
    gaps: np.ndarray | None  # as `Encoding.gaps` gives them
    columns: Mapping[str, pa.Array]  # the definition's other columns, features with terms, and any asked for
    types: Mapping[str, str]  # the SQL type of each column that was read
    fingerprint: str = ""  # of those types and values

    @classmethod
    def read(
        cls,
        definition: Definition,
        parts: Iterable[pa.Table],
        size: int,
        types: Mapping[str, str],
        workers: Workers,
        extra: Sequence[str] = (),
        after: Rows | None = None,
    ) -> Rows:
        """From a table of `size` rows, whole or in parts. Coming `after` other rows, they share their codes."""
        options = definition.options
        encoding = after.encoding.copy() if after else Encoding(definition.inputs, options.missing_values)
        with_terms = [feature.name for feature in definition.features if feature.has_terms]
        names = [*definition.other_columns, *with_terms, *extra]
        kept, done = {name: list[pa.Array]() for name in names}, 0
        for part in parts:
            try:
                block = encoding.fit_transform([part[name] for name in definition.input_names], workers)
            except BadList as error:
                ids = part[options.id] if options.id else None
                raise Error(f"{error} It is in {row_name(options.id, ids, error.row, done)}.") from None
            if not done:
                matrix = block if len(block) == size else np.empty((size, block.shape[1]), block.dtype)
            if block is not matrix:
                matrix[done : done + len(block)] = block
            done += len(block)
            for name, chunks in kept.items():
                # A copy, which lets go of the other columns.
                chunks.append(pa.concat_arrays(part[name].chunks or [combine_chunks(part[name])]))
        columns = {name: combine_chunks(pa.chunked_array(chunks)) for name, chunks in kept.items()}
        if options.label:
            columns[options.label] = without_marks(columns[options.label], options.missing_values)
        return cls(encoding, matrix, encoding.gaps(matrix, workers), columns, types)

    def __len__(self) -> int:
        return len(self.matrix)

    def followed_by(self, tail: Rows) -> Rows:
        """These rows and those that were read after them."""
        matrix, gaps = np.concatenate([self.matrix, tail.matrix]), None
        if self.gaps is not None or tail.gaps is not None:
            width = len(self.encoding.features)
            gaps = np.concatenate([np.zeros((len(r), width), bool) if r.gaps is None else r.gaps for r in (self, tail)])
        columns = {name: pa.concat_arrays([column, tail.columns[name]]) for name, column in self.columns.items()}
        return Rows(tail.encoding, matrix, gaps, columns, tail.types, tail.fingerprint)

    def has_label(self, definition: Definition) -> np.ndarray:
        """For a model with no label, every row counts as having one."""
        if not definition.options.label:
            return np.ones(len(self), bool)
        label = self.columns[definition.options.label]
        valid = flags(label.is_valid()) if label.null_count else np.ones(len(self), bool)
        return valid & np.isfinite(view(label)) if pa.types.is_floating(label.type) else valid

    def usable(self, definition: Definition) -> Examples:
        """The rows that have a label, a weight above 0, and every number that is not filled in."""
        options, usable = definition.options, self.has_label(definition)
        labels = Labels(self.columns[options.label], options.label, definition.trims_labels) if options.label else None
        weights = None
        if options.row_weights:
            ids = self.columns.get(options.id or "")
            weights = row_weights(self.columns[options.row_weights], options.row_weights, usable, options.id, ids)
            usable = usable & (weights > 0)
        if (incomplete := incomplete_rows(definition.features, self.gaps)) is not None:
            usable = usable & ~incomplete
        examples = Examples(self.matrix, labels, weights)
        return examples if usable.all() else examples.take(np.flatnonzero(usable))


def row_name(id_column: str | None, ids: pa.Array | None, row: int, rows_before: int = 0) -> str:
    """A row as a message names it."""
    if ids is None or not ids[row].is_valid:
        return f"row {rows_before + row + 1:,}"
    return f"the row whose {id_column} is {ids[row].as_py()!r}"


def row_weights(
    column: pa.Array, name: str, needed: np.ndarray, id_column: str | None = None, ids: pa.Array | None = None
) -> np.ndarray:
    """A column of row weights, which must be valid in the `needed` rows."""
    weights = numbers(column, Feature(name, "number")).astype(np.float64)
    if len(bad := np.flatnonzero(needed & ~((weights >= 0) & (weights <= MAX_MAGNITUDE)))):
        value = column.take(from_numpy(bad[:1]))[0].as_py()
        raise Error(
            f"The row weight {name!r} is {'NULL' if value is None else value} in {row_name(id_column, ids, bad[0])}, "
            "but it must be a number, 0 or more. Correct it; 0 leaves the row out."
        )
    return weights
