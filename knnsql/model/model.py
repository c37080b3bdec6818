"""One version of a model: a definition with the examples that its table held at one moment. It needs no database."""

import json
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, counted, listed, unknown
from knnsql.model import missing_warnings
from knnsql.model.definition import Definition, metric_class
from knnsql.model.examples import Examples, Rows
from knnsql.model.labels import Labels
from knnsql.model.predictors import Batch, Classifier, Predictor, Regressor
from knnsql.names import find
from knnsql.neighbors.arrays import Column, flags, from_numpy
from knnsql.neighbors.columns import is_dated, is_number, is_text, numbers, without_marks
from knnsql.neighbors.encoding import Encoding
from knnsql.neighbors.features import Feature
from knnsql.neighbors.ids import Ids
from knnsql.neighbors.index import NeighborIndex
from knnsql.neighbors.metrics import Distance, Metric
from knnsql.options import MAX_K, Options, checked_k
from knnsql.parallel import Workers
from knnsql.search.neighbors import ALL
from knnsql.search.space import MetricFunction
lazy from knnsql.neighbors.sparse_metric import SparseMetric

# The k of a call: one for each row, or one for all, or 'all', or the model's own.
type K = pa.Array | float | str | None
_K = Feature("k", "number")


def match_inputs(definition: Definition, names: Iterable[str], where: str = "the row") -> list[str]:
    """For each feature and then each condition, the one of `names` that holds it."""
    names = list(names)
    exact, matched = set(names), []
    for wanted in definition.input_names:
        name = wanted if wanted in exact else find(wanted, names)
        if name is None:
            needs = f"Model {definition.name!r} needs the columns {listed(dict.fromkeys(definition.input_names))}."
            raise Error(f"{needs} {unknown('column', wanted, names, where)}")
        matched.append(name)
    return matched


def check_label(definition: Definition) -> None:
    if not definition.options.label:
        raise Error(
            f"Model {definition.name!r} has no label, so it can only find neighbours, as knn_neighbors and "
            "knn_outliers do. To predict, fit it with label := '…'."
        )


@dataclass(eq=False)
class Model:
    """Build one with `of`. It can be pickled: the copy builds its own index."""

    definition: Definition
    rows: Rows
    usable: Examples  # what the metric was fitted to
    metric: Metric
    examples: Examples  # the usable ones, less any zero vectors under cosine
    _built: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _lock: Any = field(default_factory=threading.RLock, init=False, repr=False)

    @classmethod
    def of(
        cls,
        definition: Definition,
        rows: Rows,
        function: MetricFunction | None,
        workers: Workers,
        usable: Examples | None = None,
        same_classes: bool = False,
    ) -> Model:
        """`function` is that of a registered metric. With `usable`, only those rows are examples."""
        examples = usable = rows.usable(definition) if usable is None else usable
        if len(usable):
            learned = definition.learned and json.loads(definition.learned)
            distance = Distance(definition.features, definition.options, rows.encoding, function, learned)
            matrix = usable.matrix[:, : distance.width]
            kind = metric_class(definition.options.metric, definition.registered_metric)
            metric = (SparseMetric if rows.encoding.documents else kind)(distance, matrix, workers)
            if metric.may_be_undefined and (undefined := metric.undefined(metric.points(matrix))) is not None:
                examples = usable.take(np.flatnonzero(~undefined), same_classes)
        if not len(examples):
            raise missing_warnings.no_examples(definition, rows)
        return cls(definition, rows, usable, metric, examples)

    def redefined(self, definition: Definition, workers: Workers) -> Model:
        """The same usable examples under another definition. If the distance is the same, so is the index."""
        old, new = ((d.features, d.options.significance, d.learned) for d in (self.definition, definition))
        if old != new:
            return Model.of(definition, self.rows, self.function, workers, self.usable)
        other = replace(self, definition=definition)
        other._built = {key: built for key, built in self._built.items() if key == "index"}
        return other

    def with_options(self, workers: Workers, **changes: Any) -> Model:
        """The features, the label, `metric` and `missing` must not change."""
        return self.redefined(self.definition.with_options(**changes), workers)

    def trained_on(self, rows: np.ndarray, workers: Workers) -> Model:
        """A model of some of the examples, with their own scaling and class weights. Class codes stay as they are."""
        part = self.examples.take(rows, self.has_classes)
        return Model.of(self.definition, self.rows, self.function, workers, part, self.has_classes)

    def subset(self, rows: np.ndarray) -> Model:
        """A model of some of the examples, with the scaling and class weights of all."""
        part = replace(self, examples=self.examples.take(rows, self.has_classes))
        if self.has_classes:
            part._built["class weights"] = self.class_weights
        return part

    def cached[Built](self, key: Hashable, build: Callable[[], Built]) -> Built:
        """Something that follows from this version of the model. The first thread to ask builds it."""
        if key not in self._built:
            with self._lock:
                if key not in self._built:
                    self._built[key] = build()
        built: Built = self._built[key]
        return built

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.definition, self.rows, self.usable, self.metric, self.examples)

    @property
    def options(self) -> Options:
        return self.definition.options

    @property
    def encoding(self) -> Encoding:
        return self.rows.encoding

    @property
    def function(self) -> MetricFunction | None:
        return self.metric.distance.function

    @property
    def has_classes(self) -> bool:
        return self.definition.has_classes

    @property
    def labels(self) -> Labels:
        check_label(self.definition)
        assert self.examples.labels
        return self.examples.labels

    @property
    def outcomes(self) -> np.ndarray:
        """Each example's class code or value."""
        return self.labels.codes if self.has_classes else self.labels.values

    @property
    def class_weights(self) -> np.ndarray:
        return self.cached("class weights", lambda: self.labels.class_weights(self.options.class_weights))

    def index(self, workers: Workers) -> NeighborIndex:
        return self.cached("index", lambda: NeighborIndex(self.metric, self.examples.matrix, workers))

    def predictor(self, workers: Workers, has_classes: bool | None = None, by_example: bool = False) -> Predictor:
        """For the model's own task, unless `has_classes` says which."""
        has_classes = self.has_classes if has_classes is None else has_classes

        def build() -> Predictor:
            check_label(self.definition)
            if has_classes:
                return Classifier(self.index(workers), self.examples, self.options, self.class_weights, by_example)
            return Regressor(self.index(workers), self.examples, self.options, by_example)

        return self.cached(("predictor", has_classes, by_example), build)

    def column(self, name: str) -> pa.Array:
        """The examples' values in the id column, or in another that was read with them."""
        column, kept = self.rows.columns[name], self.examples.kept
        return column if kept is None else self.cached(("column", name), lambda: column.take(from_numpy(kept)))

    def times(self, name: str) -> np.ndarray:
        """The examples' values in a column of dates or numbers, with NaN for a gap. Dates are in microseconds."""
        if name == self.options.before:
            return self.examples.matrix[:, -1]
        column = self.column(name)
        is_date = is_dated(column.type)
        if not (is_date or is_number(column.type)):
            raise Error(f"order_by is {name!r}, which is neither a date nor a number. Cast it, or name another column.")
        column = without_marks(column, self.options.missing_values)
        return numbers(column, Feature(name, "date" if is_date else "number"), getattr(column.type, "tz", None))

    @property
    def example_ids(self) -> pa.Array:
        """Each example's value in the id column, or else its row number."""

        def build() -> pa.Array:
            if self.options.id:
                return self.column(self.options.id)
            return from_numpy(self.examples.table_rows(np.arange(len(self.examples))) + 1)

        return self.cached("example ids", build)

    @property
    def example_labels(self) -> pa.Array:
        """Each example's label, as its class is spelled."""
        if not self.has_classes:
            return self.labels.array
        return self.cached("labels", lambda: self.labels.classes.take(from_numpy(self.labels.codes)))

    @property
    def ids(self) -> Ids:
        """The examples, grouped by their ids."""
        return self.cached("ids", lambda: Ids(self.column(self.options.id or "")))

    def example_at(self, rows: np.ndarray) -> np.ndarray:
        """The example in each of these rows of the table, or -1."""
        if (kept := self.examples.kept) is None:
            return rows
        found = np.minimum(np.searchsorted(kept, rows), len(kept) - 1)
        return np.where(kept[found] == rows, found, -1)

    def encode(self, columns: Sequence[Column]) -> np.ndarray:
        """Queries as a matrix, from a column for each input. It warns of values that are missing or unseen."""
        matrix = self.encoding.transform(columns)
        missing_warnings.warn_of_queries(self.definition, self.encoding.gaps(matrix))
        missing_warnings.warn_of_unrelated(self.definition, self.encoding, matrix)
        return matrix

    def asked(
        self, columns: Sequence[Column], k: K, workers: Workers, for_classes: bool = False
    ) -> tuple[Model, Batch]:
        """Queries as a batch, and the model to put it to. `for_classes` says that they ask for a class."""
        return self, Batch(self.encode(columns), self.ks(k))

    def whole(self, workers: Workers) -> Model:
        """Itself. Only an `Appended` has work to do here."""
        return self

    def matrix(self, table: pa.Table | pa.RecordBatch, where: str = "the row") -> np.ndarray:
        """Like `encode`, with a table's columns matched by name."""
        return self.encode([table[name] for name in match_inputs(self.definition, table.schema.names, where)])

    def ks(self, k: K = None) -> np.ndarray:
        """A checked k for each row, or one for all. It is the model's own if none is given, and 0 for a NULL."""
        if not isinstance(k, pa.Array):
            return self.cached(("ks", str(k)), lambda: np.array([self._checked(self.options.k if k is None else k)]))
        if k.null_count == len(k):
            return np.zeros(1, np.int64)
        if is_text(k.type) and k.unique().to_pylist() == ["all"]:
            return self.ks("all")
        values = numbers(k, _K)
        raw = values.tobytes()  # Comparing bytes keeps the GIL; NumPy would release it and wait to get it back.
        if not k.null_count and raw[values.itemsize :] == raw[: -values.itemsize]:
            return self.ks(float(values[0]))
        given = flags(k.is_valid())
        for value in np.unique(values[given])[: MAX_K + 1]:
            self._checked(float(value))
        return np.where(given, values, 0).astype(np.int64)

    def _checked(self, value: float | str) -> int:
        if str(value).lower() == "all":
            Options.checked({"k": "all", "within": self.options.within})
            return ALL
        k, usable = checked_k("k", value), len(self.examples)
        if k > usable and not self.definition.has_conditions:
            raise Error(
                f"k is {k:,}, but model {self.definition.name!r} has {counted(usable, 'usable example')}. "
                f"Choose k from 1 to {usable:,}, or add examples to {self.definition.table.name!r}."
            )
        return k
