"""One version of a model: a definition with the examples that its table held at one moment. It needs no database."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, listed, unknown
from knnsql.model.definition import Definition, Feature
from knnsql.model.examples import Examples
from knnsql.options import MAX_K, Options, checked_k
from knnsql.model.predictor import Predictor
from knnsql.names import find
from knnsql.neighbors.arrays import combine_chunks, flags, from_numpy
from knnsql.neighbors.columns import numbers
from knnsql.neighbors.encoding import Encoding
from knnsql.parallel import Interrupted, Workers
from knnsql.search.space import Metric


def match_features(definition: Definition, names: Iterable[str], where: str = "the row") -> list[str]:
    """For each feature, the one of `names` that holds it."""
    names = list(names)
    exact, matched = set(names), []
    for feature in definition.feature_names:
        name = feature if feature in exact else find(feature, names)
        if name is None:
            needs = f"Model {definition.name!r} needs the features {listed(definition.feature_names)}."
            raise Error(f"{needs} {unknown('column', feature, names, where)}")
        matched.append(name)
    return matched


@contextmanager
def _among_examples(definition: Definition) -> Iterator[None]:
    """Examples are read on behalf of a query, so a message must say that the bad value is not the query's."""
    try:
        yield
    except Interrupted:
        raise
    except Error as error:
        raise Error(f"Among the examples in {definition.table.name!r}: {error}") from None


@dataclass(eq=False)
class Model:
    """It can be pickled: the copy builds its own index."""

    definition: Definition
    types: Mapping[str, str]  # the SQL type of each column that it reads
    fingerprint: str  # of those columns' types and rows
    table_size: int
    encoding: Encoding
    labelled: Examples  # before zero vectors are left out
    ids: pa.Array | None  # for each row of the table
    metric: Metric | None
    _predictor: Predictor | None = field(default=None, repr=False)

    @classmethod
    def load(
        cls,
        definition: Definition,
        parts: Iterable[pa.Table],
        size: int,
        types: Mapping[str, str],
        metric: Metric | None,
        workers: Workers,
    ) -> "Model":
        """From a table of `size` rows, whole or in parts. The caller sets the fingerprint."""
        options, encoding = definition.options, Encoding(definition.features)
        kept: dict[str, list[pa.Array]] = {name: [] for name in (options.label, options.id) if name}
        done = 0
        for part in parts:
            with _among_examples(definition):
                block = encoding.learn([part[name] for name in definition.feature_names], workers)
            if not done:
                matrix = block if len(block) == size else np.empty((size, block.shape[1]), block.dtype)
            if block is not matrix:
                matrix[done : done + len(block)] = block
            done += len(block)
            for name, chunks in kept.items():
                chunks.append(
                    pa.concat_arrays([combine_chunks(part[name])])
                )  # a copy, which lets go of the other columns
        columns = {name: combine_chunks(pa.chunked_array(chunks)) for name, chunks in kept.items()}
        with _among_examples(definition):
            examples = Examples.usable(matrix, columns[options.label], encoding, options, workers)
        model = cls(definition, types, "", size, encoding, examples, columns.get(options.id or ""), metric)
        return model.ready(workers)

    def ready(self, workers: Workers) -> "Model":
        if self._predictor is None and len(self.labelled):
            self._predictor = Predictor(self.encoding, self.options, self.labelled, self.metric, workers)
        if self._predictor is None or not len(self._predictor.examples):
            cause = f"each of its {self.table_size:,} rows lacks a label or a number"
            if self.options.metric == "cosine":
                cause += ", or is a zero vector"
            raise Error(
                f"Model {self.definition.name!r} has no usable examples: in {self.definition.table.name!r}, "
                + (f"{cause}. Exclude the columns with gaps, or use missing := 'impute'." if self.table_size else "")
                + ("" if self.table_size else "there are no rows. Add some examples.")
            )
        return self

    def with_options(self, options: Options, workers: Workers) -> "Model":
        """The same examples under other options. The features, the label, `metric` and `missing` must not change."""
        old = self.options
        same_space = (options.significance, options.p) == (old.significance, old.p)
        predictor = self.predictor.with_vote(options) if same_space else None
        return replace(self, definition=replace(self.definition, options=options), _predictor=predictor).ready(workers)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_predictor": None}

    @property
    def options(self) -> Options:
        return self.definition.options

    @property
    def predictor(self) -> Predictor:
        return self._predictor or self.ready(Workers()).predictor

    @property
    def examples(self) -> Examples:
        return self.predictor.examples

    @property
    def label_type(self) -> str:
        return self.types[self.options.label]

    def ids_of(self, examples: np.ndarray) -> pa.Array:
        rows = self.examples.table_rows(examples)
        return from_numpy(rows.astype(np.int64) + 1) if self.ids is None else self.ids.take(from_numpy(rows))

    def label_texts(self, examples: np.ndarray) -> pa.Array:
        if self.options.task == "classify":  # codes lie closer together in memory than texts
            return self.examples.class_texts.take(from_numpy(self.examples.codes.take(examples)))
        return self.examples.label.take(from_numpy(examples)).cast(pa.string())

    def matrix(self, table: pa.Table | pa.RecordBatch, where: str = "the row") -> np.ndarray:
        """The features of a table's rows, matched by name."""
        return self.encoding.matrix(
            [table[name] for name in match_features(self.definition, table.schema.names, where)]
        )

    def ks(self, k: pa.Array | float | None = None) -> np.ndarray:
        """A checked k for each row, or one for all. It is the model's own if none is given, and 0 for a NULL."""
        if not isinstance(k, pa.Array):
            return np.array([self._checked(self.options.k if k is None else k)])
        if k.null_count == len(k):
            return np.zeros(1, np.int64)
        values = numbers(k, Feature("k", "number"))
        raw = values.tobytes()
        if not k.null_count and raw[values.itemsize :] == raw[: -values.itemsize]:  # all equal, and no GIL to win back
            return np.array([self._checked(float(values[0]))])
        given = flags(k.is_valid())
        for value in np.unique(values[given])[: MAX_K + 1]:
            self._checked(float(value))
        return np.where(given, values, 0).astype(np.int64)

    def _checked(self, value: float) -> int:
        k, usable = checked_k("k", value), len(self.examples)
        if k > usable:
            raise Error(
                f"k is {k:,}, but model {self.definition.name!r} has {usable:,} usable example{'s' * (usable > 1)}. "
                f"Choose k from 1 to {usable:,}, or add examples to {self.definition.table.name!r}."
            )
        return k
