"""The table functions that add columns to a source's rows: knn_predict, knn_neighbors and knn_outliers."""

from collections.abc import Collection, Mapping
from string.templatelib import Template
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from duckdb.sqltypes import BIGINT

from knnsql.errors import Error
from knnsql.functions import binding
from knnsql.functions.arguments import comparable_type
from knnsql.functions.binding import ANSWER, Binder, Deferred, Kinds, positions, rows_of, with_columns
from knnsql.functions.snapshot import Snapshot, snapshot_of
from knnsql.functions.statement import Statement
from knnsql.model import results
from knnsql.model.conformal import Calibration
from knnsql.model.definition import Definition
from knnsql.model.model import Model, check_label, match_inputs
from knnsql.model.predictors import Batch
from knnsql.names import find
from knnsql.neighbors.arrays import from_numpy, struct
from knnsql.options import checked_call_k, checked_coverage, checked_k, flag
from knnsql.store.checksums import NUMBER
from knnsql.store.loading import arrow_type
from knnsql.store.quoting import Sql, identifier, sql
lazy from knnsql.evaluation.calibration import calibrate
lazy from knnsql.unsupervised.outliers import OutlierFactor, Scores

# Lists of up to this many neighbours include their ids and labels. Those of longer ones are looked up later, at the
# cost of a call for 2,048 neighbours.
MOST_INLINE_K = 100


def check_names(source: Collection[str], added: Collection[str]) -> None:
    for name in added:
        if clash := find(name, source):
            raise Error(
                f"The source already has a column {clash!r}, which the result would add. "
                f"Rename it or leave it out, as in SELECT * EXCLUDE ({identifier(clash)})."
            )


def inputs_of(definition: Definition, rows: pa.Array) -> list[pa.Array]:
    """From a struct for each row, a column for each of a model's inputs."""
    return [rows.field(name) for name in match_inputs(definition, rows.type.names)]


def batch_of(model: Model, k: Any, rows: pa.Array, exclude_self: bool, numbers: pa.Array | None = None) -> Batch:
    """`rows` is a struct with the model's inputs. To exclude itself, a row has its id there, or else its number."""
    batch = Batch(model.encode(inputs_of(model.definition, rows)), model.ks(k) if not isinstance(k, np.ndarray) else k)
    if not exclude_self:
        return batch
    if model.options.id and (name := find(model.options.id, rows.type.names)):
        return batch._replace(excluded=model.ids.find(rows.field(name)), groups=model.ids.groups)
    if numbers is None:
        raise no_id(model.options.id)
    return batch._replace(excluded=model.example_at(positions(numbers)))


def no_id(id_column: str | None) -> Error:
    lack = f"the source has no column {id_column!r}" if id_column else "the examples have no id column"
    return Error(
        f"exclude_self tells a row from its duplicates by its id, but {lack}. Give both sides one and name it with "
        "id := '…', or make the examples' own table the source."
    )


class _Queries(NamedTuple):
    """A source whose rows are put to a model."""

    source: Sql
    arguments: list[Sql]  # the row, and perhaps its number
    loading: Deferred[Any]  # of a Model or, where a function can take one, any Version
    exclude_self: bool

    def sql(self, answer: Sql, columns: Mapping[str, Sql | Template]) -> Sql:
        return with_columns(self.source, answer, columns, is_kept=len(self.arguments) > 1)


def _queries(
    snapshot: Snapshot, given: Mapping[str, Any], added: Collection[str], whole: bool = True
) -> Binder[_Queries]:
    statement, definition = snapshot.statement, snapshot.definition
    exclude_self = flag("exclude_self", given.get("exclude_self") or False)
    id_column = definition.options.id if exclude_self else None
    source = statement.source_sql(given["source"], given["reading"], snapshot.wanted(id_column))

    def choose(kinds: Kinds) -> dict[str, Sql]:
        check_names(kinds, added)
        types = {name: comparable_type(kinds[name]) for name in match_inputs(definition, kinds, "the source")}
        if id_column and not (found := find(id_column, kinds)):
            raise no_id(id_column)
        return {found: arrow_type(kinds[found], False)} | types if id_column and found else types

    if not exclude_self or id_column:
        loading = yield from snapshot.loading() if whole or exclude_self else snapshot.loading_version()
        return _Queries(source, [statement.source_row(choose)], loading, exclude_self)
    if statement.table_named(given["source"]) != definition.table and source != snapshot.loader.source:
        raise no_id(None)
    source, of_kept = snapshot.kept_rows()
    return _Queries(source, [statement.source_row(choose), NUMBER], of_kept, exclude_self)


def _answer_fields(names: Collection[str]) -> dict[str, Template]:
    return {name: t"{ANSWER}.{name:id}" for name in names}


def prediction_sql(snapshot: Snapshot, fields: Collection[str]) -> dict[str, Template]:
    """The SQL for each field of an answer, with labels in their own type."""
    label, columns = snapshot.label_type, _answer_fields(fields)
    types = {"prediction": label, "plausible": t"{label}[]"} if snapshot.definition.has_classes else {}
    return {name: t"CAST({column} AS {types[name]})" if name in types else column for name, column in columns.items()}


def prediction_struct(model: Model, columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    return results.with_labels(columns, model.labels.texts) if model.has_classes else columns


def bind_predict(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    snapshot, workers = snapshot_of(statement, given["model"]), statement.workers
    definition, k, coverage = snapshot.definition, checked_call_k(given["k"]), checked_coverage(given["coverage"])
    check_label(definition)
    fields = results.prediction_fields(definition, coverage is not None)
    queries = yield from _queries(snapshot, given, fields, whole=coverage is not None)

    def prepare(version: Any) -> tuple[Any, Calibration | None]:
        ks = version.ks(k)
        if coverage is None:
            return version, None
        return version, calibrate(version, None if k is None else int(ks[0]), coverage, workers)

    def answer(rows: pa.Array, *numbers: pa.Array) -> pa.Array:
        version, calibration = prepared.result()
        if queries.exclude_self:
            model, batch = version, batch_of(version, k, rows, True, *numbers)
        else:
            model, batch = version.asked(inputs_of(definition, rows), k, workers)
        return struct(**prediction_struct(model, results.predict(model, batch, workers, calibration)))

    prepared = queries.loading.then(prepare)
    call = statement.per_row("class" if definition.has_classes else "value", answer, *queries.arguments, after=prepared)
    return queries.sql(call, prediction_sql(snapshot, fields))


def neighbor_sql(listed: Sql) -> tuple[Sql, dict[str, Sql | Template], Sql]:
    """From SQL for a list of neighbours: the answer, its first columns, and SQL for the example."""
    answer = sql(t"unnest(coalesce({listed}, [NULL]))")  # a row with no neighbour keeps one row of NULLs
    return answer, {**_answer_fields(["rank", "distance"])}, sql(t"{ANSWER}.example")


def bind_neighbors(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    snapshot, with_ties = snapshot_of(statement, given["model"]), flag("with_ties", given["with_ties"] or False)
    options, kinds, k = snapshot.definition.options, snapshot.loader.kinds, checked_call_k(given["k"])
    types = {"id": kinds[options.id] if options.id else BIGINT}
    types |= {"label": kinds[options.label]} if options.label else {}
    queries = yield from _queries(snapshot, given, ["rank", "distance", *(f"neighbor_{name}" for name in types)])
    loading = queries.loading
    values = {"id": lambda: loading.result().example_ids, "label": lambda: loading.result().example_labels}
    is_short = not with_ties and str(k or options.k).isdigit() and int(k or options.k) <= MOST_INLINE_K
    returns = "_".join(["neighbors", *map(binding.return_type_for, types.values())])
    is_inline = is_short and returns in binding.RETURN_TYPES

    def answer(rows: pa.Array, *numbers: pa.Array) -> pa.Array:
        model, inline = loading.result(), {name: values[name]() for name in types if is_inline}
        batch = batch_of(model, k, rows, queries.exclude_self, *numbers)
        return results.neighbors(model, batch, statement.workers, with_ties, inline)

    listed = statement.per_row(returns if is_inline else "neighbors", answer, *queries.arguments, after=loading)
    call, columns, example = neighbor_sql(listed)
    for name, kind in types.items():
        own = t"CAST({ANSWER}.{name:id} AS {kind})"
        columns[f"neighbor_{name}"] = own if is_inline else statement.value_at(example, kind, values[name])
    return queries.sql(call, columns)


def bind_outliers(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    snapshot, workers = snapshot_of(statement, given["model"]), statement.workers
    k = None if given["k"] is None else checked_k("k", given["k"])
    columns = _answer_fields(Scores._fields)

    def factor_of(model: Model) -> OutlierFactor:
        if (k or 1) >= len(model.examples) and not model.definition.has_conditions:
            raise Error(
                f"k is {k or 1:,}, but each example of model {model.definition.name!r} has only "
                f"{len(model.examples) - 1:,} others. Choose a smaller k, or add examples."
            )
        radius = np.inf if model.options.within is None else model.options.within
        return model.cached(
            ("outliers", k), lambda: OutlierFactor(model.index(workers), model.examples.matrix, k, radius, workers)
        )

    def arrow(scores: Scores) -> dict[str, pa.Array]:
        return {name: from_numpy(values, ~np.isnan(values)) for name, values in scores._asdict().items()}

    if given["source"] is not None:
        queries = yield from _queries(snapshot, given, columns)
        ready = queries.loading.then(lambda model: (model, factor_of(model)))

        def answer(rows: pa.Array) -> pa.Array:
            model, factor = ready.result()
            return struct(**arrow(factor.of(model.encode(inputs_of(model.definition, rows)), workers)))

        return queries.sql(statement.per_row("outlier", answer, *queries.arguments, after=ready), columns)

    def of_table(model: Model) -> dict[str, pa.Array]:
        """A row that is no example, for lack of a label, is judged by all the examples."""
        factor, example = factor_of(model), model.example_at(np.arange(len(model.rows)))
        scores = np.array(factor.of_examples)[:, example]
        scores[:, example < 0] = factor.of(model.rows.matrix[example < 0], workers)
        return arrow(Scores(*scores))

    check_names(snapshot.loader.present, columns)
    source, loading = snapshot.kept_rows()
    scored = loading.then(of_table)
    call = statement.per_row("outlier", rows_of(scored), NUMBER, after=scored)
    return with_columns(source, call, columns, is_kept=True)
