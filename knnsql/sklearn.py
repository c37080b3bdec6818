"""scikit-learn estimators. They fit as knn_fit does, in a database that lasts only that long, and keep the model."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import duckdb
import numpy as np
import pyarrow as pa
lazy from joblib import effective_n_jobs
lazy from scipy.sparse import csr_array, issparse
lazy from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
lazy from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
lazy from sklearn.utils.multiclass import check_classification_targets
lazy from sklearn.utils.validation import check_is_fitted, validate_data

from knnsql.errors import Error, counted, listed, require
from knnsql.fitting import fit as fitting
from knnsql.model import results
from knnsql.model.predictors import Batch
from knnsql.names import find, folded
from knnsql.neighbors.arrays import from_numpy, table_in_plain_layout, view
from knnsql.notices import Notices, warn
from knnsql.options import METRICS, Options, one_of
from knnsql.parallel import Workers
from knnsql.search.neighbors import ALL
from knnsql.store import frames
from knnsql.store.quoting import sql

require("sklearn", "sklearn")

__all__ = ["KNNClassifier", "KNNRegressor"]

MOST_COPIES = 10_000_000
"""How many rows sample_weight may add by repeating them."""

type Names = list[str] | tuple[str, ...] | str | None


class InputError(Error, ValueError):
    """scikit-learn's convention is that bad input raises a ValueError."""


@contextlib.contextmanager
def _one_call() -> Iterator[Notices]:
    """Like a statement, a call gives each warning once."""
    try:
        with Notices().collecting() as notices:
            yield notices
    except (Error, duckdb.Error, pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise InputError(str(error)) from None


def _unused(name: str, table: pa.Table) -> str:
    return name if find(name, table.column_names) is None else _unused(f"{name}_", table)


def _maps(X: Any) -> pa.Array:
    """Each row as a map from its columns' positions to its values."""
    rows = csr_array(X, copy=True)
    rows.sum_duplicates()
    offsets, keys = rows.indptr.astype(np.int32), rows.indices.astype(np.int64)
    return pa.MapArray.from_arrays(*map(from_numpy, (offsets, keys, rows.data)))


def _checked_weights(sample_weight: Any, table: pa.Table) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (len(table),):
        raise Error(f"sample_weight has the shape {weights.shape}, but it must have one number for each row of X.")
    if not weights.any():
        raise Error("Every sample weight is zero, which leaves no examples. Give some rows a weight above 0.")
    return weights


def _repeated_rows(weights: np.ndarray) -> np.ndarray | None:
    """Each row's position, as often as its weight says, or None if the weights are not all counts."""
    if (weights < 0).any() or (weights % 1).any():
        return None
    if weights.sum() > len(weights) + MOST_COPIES:
        raise Error(
            f"sample_weight holds integers, which repeat their rows, and would make {weights.sum():,.0f} of them. "
            "To weigh the votes instead, divide the weights by their sum."
        )
    return np.repeat(np.arange(len(weights)), weights.astype(np.int64))


# The parameters are the fields of Options. None is an option that is not given, as NULL is in knn_fit: some defaults
# depend on that, such as the k of a learned distance.
@dataclass(repr=False, eq=False, kw_only=True)
class _Estimator(BaseEstimator):
    _task: ClassVar[str]
    _is_sparse = False  # whether the X that was fitted was

    k: int | str | None = None
    weights: str | None = None
    metric: Any = None
    p: float | None = None
    scale: str | None = None
    significance: dict[str, float] | str | None = None
    features: Names = None
    exclude: Names = None
    categorical: Names = None
    id: str | None = None
    ties: str | None = None
    missing: str | None = None
    missing_values: Any = None
    objective: str | None = None
    same: Names = None
    before: str | None = None
    within: float | None = None
    row_weights: str | None = None
    text: Names = None
    sets: Names = None
    order_by: str | None = None
    horizon: Any = None
    n_jobs: int | None = -1

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    @property
    def _workers(self) -> Workers:
        return Workers(effective_n_jobs(self.n_jobs))

    def _table(self, X: Any, reset: bool) -> pa.Table:
        """X with the column names that fit saw. A frame's columns keep their types; an array holds numbers.

        A sparse matrix is one feature, x, which is a sparse vector.
        """
        if issparse(X) if reset else self._is_sparse:
            X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=np.float64, ensure_all_finite=False)
            return pa.table({"x": _maps(X)})
        X = X.toarray() if issparse(X) else X
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            X = frames.with_readable_types(X)
            table = pa.Table.from_pandas(X, preserve_index=False) if hasattr(X, "iloc") else pa.table(X)
            columns = table_in_plain_layout(table).columns
        else:
            X = validate_data(self, X, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite=False)
            columns = [from_numpy(column) for column in X.T]
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(len(columns))])
        if reset and len(set(map(folded, names))) < len(names):
            counts = Counter(map(folded, names))
            alike = listed(name for name in names if counts[folded(name)] > 1)
            raise Error(f"X has the columns {alike}, but names must differ in more than letter case. Rename them.")
        return pa.table(columns, names=list(names))

    def _given(self, table: pa.Table) -> dict[str, Any]:
        """The options for knn_fit, all but the label."""
        given = self.get_params(deep=False) | {"task": self._task}
        del given["n_jobs"]
        if callable(self.metric):
            given["metric"] = "your function"
        elif self.metric is not None:
            one_of(*METRICS)("metric", self.metric)
        if self.features is None and not hasattr(self, "feature_names_in_"):
            # Fit would take a column of unique integers for an identifier, but an array has no such thing.
            options = Options.checked(given)
            roles = [options.id, options.before, options.row_weights, *options.same]
            given["features"] = [name for name in table.column_names if not find(name, filter(None, roles))]
        return given

    def _labels(self, y: np.ndarray) -> pa.Array:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Copy the examples. A fit that fails leaves the estimator as it was.

        A `sample_weight` of integers repeats each row that often. Any other is a factor on its vote, like row_weights.
        """
        fitted = copy.copy(self)
        fitted._fit(X, y, sample_weight)
        self.__dict__ = dict(vars(fitted))
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        with _one_call() as notices:
            if y is None:
                raise Error(
                    f"{type(self).__name__} requires y to be passed, but the target y is None. Give the labels."
                )
            table, self._is_sparse = self._table(X, reset=True), issparse(X)
            y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
            check_consistent_length(table, y)
            given = self._given(table) | {"label": _unused("y", table)}
            table = table.append_column(given["label"], self._labels(y))
            weights = None if sample_weight is None else _checked_weights(sample_weight, table)
            # Where rows are repeated: the position in X of each of the model's rows, and X itself for kneighbors.
            self._origins = None if weights is None else _repeated_rows(weights)
            self._unrepeated = None if self._origins is None else copy.deepcopy(table)
            if self._origins is not None:
                table = table.take(self._origins)
            elif weights is not None:
                if self.row_weights is not None:
                    raise Error(f"Both sample_weight and row_weights={self.row_weights!r} are given. Leave one out.")
                given["row_weights"] = _unused("sample_weight", table)
                table = table.append_column(given["row_weights"], from_numpy(weights))
            request = fitting.Request("memory", type(self).__name__, given, replace=False)
            source = fitting.Copied(sql(t"FROM examples"), frames.declared_categories(table))
            function, workers = self.metric if callable(self.metric) else None, self._workers
            with duckdb.connect(config={"threads": workers.threads}) as con:
                con.register("examples", table)
                self._model, findings = fitting.fit(con, request, source, function, workers)
            if ignored := findings["ignored_columns"]:
                warn(f"These columns of X are no features: {listed(ignored)}. To use one, name it in features.")
        self.findings_ = findings | {"warnings": notices.messages}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "findings_")

    def _batch(self, X: Any, k: int | None = None) -> Batch:
        return Batch(self._model.matrix(self._table(X, reset=False), "X"), self._model.ks(k))

    def _predicted(self, X: Any, all_probabilities: bool = False) -> dict[str, pa.Array]:
        check_is_fitted(self)
        with _one_call():
            return results.predict(self._model, self._batch(X), self._workers, all_probabilities=all_probabilities)

    def _fitted_batch(self, k: int | None) -> Batch:
        """The rows of the X that was fitted, each without itself. A repeated row keeps its other copies."""
        model = self._model
        if self._origins is None or self._unrepeated is None:
            return Batch(model.rows.matrix, model.ks(k), model.example_at(np.arange(len(model.rows))))
        own = np.full(len(self._unrepeated), -1)
        own[self._origins] = model.example_at(np.arange(len(model.rows)))
        return Batch(model.matrix(self._unrepeated, "X"), model.ks(k), own)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances of each row's nearest examples, and their positions in the X that was fitted.

        Without X, the neighbours of each of those rows among the others. A row with too few ends in inf and -1.
        """
        check_is_fitted(self)
        model = self._model
        with _one_call():
            batch = self._fitted_batch(n_neighbors) if X is None else self._batch(X, n_neighbors)
            found = results.neighbors(model, batch, self._workers)
        counts = view(found.value_lengths().fill_null(0))
        width = counts.max(initial=0) if batch.ks[0] == ALL else batch.ks[0]
        is_found = np.arange(width) < counts[:, None]
        _, distance, example = found.flatten().flatten()
        distances, positions = np.full(is_found.shape, np.inf), np.full(is_found.shape, -1)
        rows = model.examples.table_rows(view(example))
        distances[is_found] = view(distance)
        positions[is_found] = rows if self._origins is None else self._origins[rows]
        return (distances, positions) if return_distance else positions


@dataclass(repr=False, eq=False, kw_only=True)
class KNNClassifier(ClassifierMixin, _Estimator):
    """Exact k-nearest-neighbour classification. The parameters are the options of knn_fit, and n_jobs.

    `findings_` holds what knn_fit returns, such as the features and the k that were chosen.
    """

    _task = "classify"

    class_weights: dict[Any, float] | str | None = None
    positive: Any = None
    threshold: float | None = None

    def _labels(self, y: np.ndarray) -> pa.Array:
        check_classification_targets(y)
        labels = pa.array(y)
        self.classes_ = np.unique(np.array(labels.unique(), y.dtype))  # NumPy would sort every Python string
        return labels

    def _positions(self) -> np.ndarray:
        """Where each of the model's classes is in classes_, which also has those whose rows were all left out."""
        return np.searchsorted(self.classes_, np.array(self._model.labels.classes.to_pylist(), self.classes_.dtype))

    def predict(self, X: Any) -> np.ndarray:
        """Each row's class. An array of classes has no NULL, so a row with no answer is an error."""
        codes = self._predicted(X)["prediction"]
        if codes.null_count:
            cause = "a number is missing, or no example may be its neighbour. "
            if self._model.options.metric == "cosine":
                cause = f"it is a zero vector, which has no cosine, or {cause}For zero vectors use metric='euclidean'. "
            raise InputError(
                f"X has {counted(codes.null_count, 'row')} with no answer, the first at position "
                f"{codes.is_null().index(True).as_py():,}: {cause}"
                "For missing numbers use missing='impute'. predict_proba gives NaN for such rows."
            )
        return self.classes_[self._positions()][view(codes)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probability of each of classes_, or NaN where it has no answer."""
        columns = self._predicted(X, all_probabilities=True)
        shares = np.zeros((len(columns["prediction"]), len(self.classes_)))
        for code, position in enumerate(self._positions()):
            shares[:, position] = view(columns[str(code)])
        shares[np.asarray(columns["prediction"].is_null())] = np.nan
        return shares


@dataclass(repr=False, eq=False, kw_only=True)
class KNNRegressor(RegressorMixin, _Estimator):
    """Exact k-nearest-neighbour regression. The parameters are the options of knn_fit, and n_jobs.

    `findings_` holds what knn_fit returns, such as the features and the k that were chosen.
    """

    _task = "regress"

    average: str | None = None

    def _labels(self, y: np.ndarray) -> pa.Array:
        return from_numpy(check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"))

    def predict(self, X: Any) -> np.ndarray:
        """Each row's value, or NaN where it has no answer."""
        values: np.ndarray = self._predicted(X)["prediction"].to_numpy(zero_copy_only=False, writable=True)
        return values
